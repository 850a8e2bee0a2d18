// x in the order of quantized.cuh, for a wgmma, which reads it from shared memory as it lies.
//
//   in      x [tokens, 8 pieces]
//   out     [tokens, whole steps], ending in zeros
//   launch  (tokens, any) blocks, with a thread for each piece of the output
//   PDL     triggers before its wait. Only sm90_linear follows it, which lets nothing else start before its own wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "quantized.cuh"

namespace rtkernels::layers {

template <int kBits, int kThreads>
__global__ void __launch_bounds__(kThreads) sm90_reorder(Array<const u16> x, Array<u16> out, int pieces) {
  constexpr int kPieces = Format<kBits>::kStep / kPiece;  // in a step
  const int index = blockIdx.y * kThreads + threadIdx.x, step = index / kPieces * kPieces;
  const int lane = index % 4, octet = index % kPieces / 4, piece = step + lane * kPieces / 4 + octet;
  pdl_trigger();  // lint: allow
  pdl_wait();
  if (step >= pieces) return;

  const uint4 pairs =
      as_octet<kBits>(piece < pieces ? reinterpret_cast<const uint4*>(x.at(blockIdx.x))[piece] : uint4{});
  u32* to = reinterpret_cast<u32*>(out.at(blockIdx.x)) + 4 * (step + 4 * octet) + lane;
  to[0] = pairs.x, to[4] = pairs.y, to[8] = pairs.z, to[12] = pairs.w;
}

}  // namespace rtkernels::layers
