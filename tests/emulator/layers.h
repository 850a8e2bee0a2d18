// cuda_src/layers/pairs.cuh without PTX. A float has bits enough that rounding through it changes no result.
#pragma once
#define RTKERNELS_PAIRS_CUH

namespace rtkernels::layers {

template <class T>
unsigned add_pairs(unsigned a, unsigned b) {
  return T::pack(T::low(a) + T::low(b), T::high(a) + T::high(b));
}

template <class T>
unsigned multiply_pairs(unsigned a, unsigned b) {
  return T::pack(T::low(a) * T::low(b), T::high(a) * T::high(b));
}

template <class T>
unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
  return T::pack(fmaf(T::low(a), T::low(b), T::low(c)), fmaf(T::high(a), T::high(b), T::high(c)));
}

}  // namespace rtkernels::layers
