// linear: x W^T for any number of tokens, on any GPU from sm_80 on.
//
//   in      `x` is [tokens, depth], and `weights` has the arrays of W as [rows, depth]. See linear.cuh
//   out     see linear.cuh
//   launch  a block of Shape::kThreads threads for each tile
//   order   patches.cuh deals k into two shares. Each is summed from zero, in order. They are added, and then the
//           bias. No size of a tile or of the grid comes into that
//   PDL     reads W before its wait if that is `constant`, and else only has L2 fetch it
//
// The weights are the tensor cores' 16-row operand, and the tokens their columns. All threads copy, through a ring of
// slots, and all warps multiply. Half of the warps take each share. So even a tile of few rows, as it takes to give
// every SM one, has work for four warps, in patches large enough that shared memory keeps up with them.
#pragma once

#include <rtkernels/pdl.cuh>

#include "patches.cuh"

namespace rtkernels::layers {

constexpr int kLeadDepth = 256;  // of k: about as long as the next kernel takes to start

template <class T>
struct Factors {
  Array<const T> x, weights[kParts];  // the latter's outer axes are (rows, experts)
};

// A thread's part in copying kCount rows into slots: one piece of every kPass'th row. What doesn't exist is zeros.
template <class T, class Shape, int kCount, int kBits>
class RowCopier {
  static constexpr int kPacking = 16 / kBits, kPitch = 2 * Shape::kDepth / kPacking, kPieces = kPitch / 16;
  static constexpr int kPass = Shape::kThreads / kPieces, kCopies = kCount / kPass;
  static constexpr bool kByOctets = kBits != Shape::kBits;
  static_assert(kCount % kPass == 0 && kPass % (kByOctets ? 2 : 8) == 0);

  const T* from[kCopies];
  bool exists[kCopies];
  u32 to;
  int depth, end;  // of k, and the same for this thread's piece

 public:
  // `find(row, start)` sets the start of a row, and says whether it exists.
  template <class Find>
  __device__ RowCopier(u32 rows, int depth, Find find) : depth(depth) {
    const int row = threadIdx.x / kPieces, piece = threadIdx.x % kPieces;
    to = rows + swizzled<kPitch, kByOctets>(row, piece), end = depth - piece * kPiece * kPacking;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      exists[i] = find(row + i * kPass, from[i]);
      from[i] = pinned(from[i] + piece * kPiece);
    }
  }

  // `slot` is in bytes from the first.
  __device__ void copy(u32 k, u32 slot) const {
    // Where instructions are dear, only one slot past the end is filled: it is loaded, and so searched for NaNs.
    if (Shape::kBits < 16 && k >= depth + Shape::kDepth) return;
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      copy_async(to + slot + i * kPass * kPitch, from[i] + k / kPacking, exists[i] && int(k) < end);
  }

  // Two pieces make a sector.
  __device__ void prefetch(u32 k) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      if (exists[i] && int(k) < end && threadIdx.x % 2 == 0) prefetch_to_l2(from[i] + k / kPacking);
  }
};

// A block's whole work. `row_of(token)` is that token's row of x.
template <class T, class Shape, int kSharedBytes, class RowOf>
__device__ void multiply_tile(const Linear<T>& args, const Factors<T>& factors, const Quantization& format, Tile tile,
                              int expert, RowOf row_of) {
  constexpr int kDepth = Shape::kDepth, kSlots = Shape::kSlots, kSlotBytes = Shape::kSlotBytes;
  union Memory {
    u8 ring[kSlots * kSlotBytes];
    Sums<Shape::kTokens, Shape::kRows> sums;
  };
  Memory& memory = shared_memory<Memory, kSharedBytes>();
  const u32 ring = shared_address(memory.ring);

  // 1. Find this thread's rows of W and x.
  const RowCopier<T, Shape, Shape::kRows, Shape::kBits> weights(ring, args.depth, [&](int row, const T*& start) {
    const WeightRow found = tile.row(args, row);
    start = factors.weights[found.array].at(found.index, expert);
    return found.exists;
  });
  const RowCopier<T, Shape, Shape::kTokens, 16> x(ring + Shape::kXOffset, args.depth, [&](int row, const T*& start) {
    start = factors.x.at(row_of(min(tile.token + row, tile.end - 1)));
    return tile.token + row < tile.end;
  });
  using Warp = Patch<T, Shape>;
  Warp patch(args, format, tile, expert);

  // 2. Fill the ring: with W while the kernel before this one ends, and then with x.
  if (!args.constant) {
#pragma unroll 1
    for (int step = 0; step < kSlots; ++step) weights.prefetch(step * kDepth);
    pdl_wait();
  }
#pragma unroll 1
  for (int step = 0; step < kSlots; ++step) weights.copy(step * kDepth, step * kSlotBytes);  // lint: allow
  pdl_wait();
#pragma unroll 1
  for (int step = 0; step < kSlots; ++step) x.copy(step * kDepth, step * kSlotBytes), end_copy_group();

  // 3. Multiply each slice while the next is on its way to the registers. So a slot is free before its last slice is
  //    multiplied, and one barrier says both that and that the next slot has landed.
  typename Warp::Slice slices[2];
  patch.start();
  wait_for_copy_groups<kSlots - 1>();
  __syncthreads();
  patch.load(slices[0], memory.ring, 0, 0);
  u32 slot = 0;
#pragma unroll 1
  for (int k = 0; k < args.depth; k += kDepth) {
    if (args.depth - k <= kSlots * kDepth + kLeadDepth) pdl_trigger();
#pragma unroll
    for (int slice = 1; slice < Warp::kSlices; ++slice) {
      patch.load(slices[slice % 2], memory.ring + slot, k, slice);
      patch.multiply(slices[1 - slice % 2]);
    }
    wait_for_copy_groups<kSlots - 2>();
    __syncthreads();
    const u32 freed = slot;
    slot = slot == (kSlots - 1) * kSlotBytes ? 0 : slot + kSlotBytes;
    patch.load(slices[0], memory.ring + slot, k + kDepth, 0);
    weights.copy(k + kSlots * kDepth, freed), x.copy(k + kSlots * kDepth, freed), end_copy_group();
    patch.multiply(slices[1]);
  }

  // 4. The sums take the ring's place, and the second share is added to the first.
  patch.end();
  wait_for_copies();
  __syncthreads();
  if (patch.share == 0) patch.template publish<false>(memory.sums);
  __syncthreads();
  if (patch.share == 1) patch.template publish<true>(memory.sums);
  __syncthreads();

  // 5. Add the bias, round, gate and store.
  const auto read = [](int, const float4& four) { return four; };
  args.gated() ? memory.sums.template finish<Shape::kThreads, 1, 2>(args, tile, 0, read)
               : memory.sums.template finish<Shape::kThreads, 1, 1>(args, tile, 0, read);
}

template <class T, class Shape, int kSharedBytes>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    linear_portable(const __grid_constant__ Linear<T> args, const __grid_constant__ Factors<T> factors,
                    const __grid_constant__ Quantization format) {
  const Tile tile = Tile::numbered<Shape::kTokens>(args, blockIdx.x, ceil_div(args.tokens, Shape::kTokens));
  multiply_tile<T, Shape, kSharedBytes>(args, factors, format, tile, 0, [](int token) { return token; });
}

}  // namespace rtkernels::layers
