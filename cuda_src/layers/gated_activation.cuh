// gated_activation: the middle of a gated MLP, between its merged gate and up projection and its down projection.
//
//   in      x [gridDim.z, gridDim.x, 2 * 8 pieces]: a token's gate values, then its up values
//   out     [gridDim.z, gridDim.x, 8 pieces]: activation(gate), rounded, times up
//   launch  a thread for each piece of the result: gridDim.y blocks of kThreads for each token
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "activations.cuh"
#include "piece.cuh"

namespace rtkernels::layers {

template <class T>
struct GatedActivation {
  Array<const T> x;
  Array<T> out;
  u32 pieces;
};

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
