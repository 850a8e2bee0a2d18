// merge_attention: the attention over two sets of tokens, from that over each.
//
//   in      o [gridDim.z, gridDim.x, heads, 8 pieces] and lse [gridDim.z, gridDim.x, heads] of each set
//   out     like o, either of which it may be
//   launch  a thread for each piece: gridDim.y blocks of kThreads a token
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "../layers/piece.cuh"

namespace rtkernels::attention {

template <class T>
struct TwoResults {
  Array<const T> o, other_o;
  Array<const float> lse, other_lse;
  Array<T> out;
  u32 heads, pieces;
};

template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads) merge_attention(const __grid_constant__ TwoResults<T> args) {
  using Piece = layers::Piece<T>;
  const u32 outer = blockIdx.z, token = blockIdx.x, thread = blockIdx.y * kThreads + threadIdx.x;
  const u32 head = thread / args.pieces, piece = thread % args.pieces;
  pdl_wait();
  pdl_trigger();
  if (head >= args.heads) return;

  const Piece first = Piece::load(args.o.at(outer, token, head), piece);
  const Piece second = Piece::load(args.other_o.at(outer, token, head), piece);
  const float lse = args.lse.at(outer, token)[head], other = args.other_lse.at(outer, token)[head];
  const float lead = other == lse ? 0 : other - lse;  // both may be -inf
  const float first_share = 1 / (1 + expf(lead)), second_share = 1 / (1 + expf(-lead));
  float values[layers::kPiece];
#pragma unroll
  for (int i = 0; i < layers::kPiece; ++i) values[i] = fmaf(first_share, first[i], second_share * second[i]);
  Piece::round(values).store(args.out.at(outer, token, head), piece);
}

}  // namespace rtkernels::attention
