// A piece is 16 bytes of a row: what one thread loads or stores at once, and the unit of work in every layer kernel.
#pragma once

#include "../common/warp.cuh"
#include "../kv/packed.cuh"
#include "../kv/streaming.cuh"
#include "pairs.cuh"

namespace rtkernels::layers {

using kv::Packed, kv::prefetch_to_l2;

constexpr int kPiece = 8;

template <class T>
using Piece = Packed<T, kPiece>;

template <class T>
__device__ Piece<T> operator+(Piece<T> a, Piece<T> b) {
#pragma unroll
  for (int i = 0; i < kPiece / 2; ++i) a.words[i] = add_pairs<T>(a.words[i], b.words[i]);
  return a;
}

template <class T>
__device__ Piece<T> operator*(Piece<T> a, Piece<T> b) {
#pragma unroll
  for (int i = 0; i < kPiece / 2; ++i) a.words[i] = multiply_pairs<T>(a.words[i], b.words[i]);
  return a;
}

template <class T>
__device__ float sum_of_squares(Piece<T> piece) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < kPiece; i += 2) even += piece[i] * piece[i], odd += piece[i + 1] * piece[i + 1];
  return even + odd;
}

// The end of RMSNorm. As in transformers, the normalised value is rounded before the weight multiplies it.
template <class T>
__device__ Piece<T> normalize(Piece<T> piece, float inverse_rms, Piece<T> weight) {
  float values[kPiece];
#pragma unroll
  for (int i = 0; i < kPiece; ++i) values[i] = piece[i] * inverse_rms;
  return Piece<T>::round(values) * weight;
}

}  // namespace rtkernels::layers
