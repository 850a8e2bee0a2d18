// Pieces of rows in registers, and their conversion to a cache's type.
#pragma once

#include "../common/floats.cuh"
#include "e4m3.cuh"

namespace rtkernels::kv {

// kCount neighbouring elements as they lie in memory, moved by the widest accesses.
template <class T, int kCount>
struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Packed {
  u32 words[kCount * sizeof(T) / 4];

  // The `index`th such group of a row.
  __device__ static Packed load(const void* row, int index) { return static_cast<const Packed*>(row)[index]; }
  __device__ void store(void* row, int index) const { static_cast<Packed*>(row)[index] = *this; }

  __device__ void clear() {
#pragma unroll
    for (u32& word : words) word = 0;
  }

  __device__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      return i % 2 ? T::high(words[i / 2]) : T::low(words[i / 2]);
    }
  }

  __device__ void unpack(float* values) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = (*this)[i];
  }

  __device__ static Packed round(const float* values) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kCount * sizeof(T) / 4; ++i) {
      if constexpr (sizeof(T) == 1) {
        packed.words[i] = T::pack(values + 4 * i);
      } else {
        packed.words[i] = T::pack(values[2 * i], values[2 * i + 1]);
      }
    }
    return packed;
  }
};

// An fp8 cache holds value / scale.
struct Scale {
  float scale, inverse;

  // The quotient that a division would give, without its branches: a product, corrected by its remainder.
  __device__ float divide(float value) const {
    const float estimate = value * inverse, corrected = fmaf(-fmaf(estimate, scale, -value), inverse, estimate);
    return fabsf(estimate) < 2 * e4m3::kMax ? corrected : estimate;  // the remainder of an infinity is NaN
  }
};

// A piece of 16-bit values as a cache of Stored holds it: bit for bit, or in fp8.
template <class Stored, class T, int kCount>
__device__ Packed<Stored, kCount> to_cache(Packed<T, kCount> piece, Scale scale) {
  if constexpr (sizeof(Stored) == sizeof(T)) {
    return piece;
  } else {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = scale.divide(piece[i]);
    return Packed<Stored, kCount>::round(values);
  }
}

}  // namespace rtkernels::kv
