// gated_activation: the middle of a gated MLP, between its merged gate and up projection and its down projection.
//
//   in      x [gridDim.z, gridDim.x, 2 * 8 pieces]: a token's gate values, then its up values
//   out     [gridDim.z, gridDim.x, 8 pieces]: activation(gate), rounded, times up
//   launch  a thread for each piece of the result: gridDim.y blocks of kThreads for each token
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "piece.cuh"

namespace rtkernels::layers {

// In the order of ACTIVATIONS in rtkernels/reference/layers.py.
enum Activation : int { kSilu, kGeluTanh, kGelu };

template <class T>
struct GatedActivation {
  Array<const T> x;
  Array<T> out;
  u32 pieces;
};

// x * sigmoid(slope * x), in two special-function instructions.
__device__ inline float times_sigmoid(float x, float slope) {
  constexpr float kLog2E = 1.442695041f;
  return __fdividef(x, 1 + fast_exp2(-kLog2E * slope * x));
}

template <int kActivation>
__device__ float activate(float x) {
  if constexpr (kActivation == kSilu) {
    return times_sigmoid(x, 1);
  } else if constexpr (kActivation == kGeluTanh) {
    constexpr float kTwice = 1.595769122f;  // 2 sqrt(2 / pi), as (1 + tanh u) / 2 is sigmoid(2 u)
    return times_sigmoid(x, kTwice + kTwice * 0.044715f * x * x);
  } else {
    return 0.5f * x * (1 + erff(x * 0.7071067812f));
  }
}

template <class T, int kActivation, int kThreads>
__global__ void __launch_bounds__(kThreads) gated_activation(const __grid_constant__ GatedActivation<T> args) {
  const u32 piece = blockIdx.y * kThreads + threadIdx.x;
  const T* x = pinned(args.x.at(blockIdx.z, blockIdx.x) + piece * kPiece);
  T* out = pinned(args.out.at(blockIdx.z, blockIdx.x) + piece * kPiece);
  pdl_wait();
  pdl_trigger();
  if (piece >= args.pieces) return;

  const auto gate = Piece<T>::load(x, 0), up = Piece<T>::load(x, args.pieces);
  float values[kPiece];
#pragma unroll
  for (int i = 0; i < kPiece; ++i) values[i] = activate<kActivation>(gate[i]);
  (Piece<T>::round(values) * up).store(out, 0);
}

}  // namespace rtkernels::layers
