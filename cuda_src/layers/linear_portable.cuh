// linear: x W^T for any number of tokens, on any GPU from sm_80 on.
//
//   in      `x` is [tokens, depth], and `weights` has the arrays of W as [rows, depth]. See linear.cuh
//   out     see linear.cuh
//   launch  a block of Shape::kThreads threads for each tile
//   order   k goes in slices of 16. The even slices are summed from zero, in order, and so are the odd ones. The two
//           shares are added, and then the bias. No size of a tile or of the grid comes into that
//   PDL     reads W before its wait if that is `constant`, and else only has L2 fetch it
//
// The weights are the tensor cores' 16-row operand, and the tokens their columns. All threads copy, through a ring of
// slots, and all warps multiply. Half of the warps take each share. So even a tile of few rows, as it takes to give
// every SM one, has work for four warps, in patches large enough that shared memory keeps up with them.
#pragma once

#include <rtkernels/pdl.cuh>

#include "../common/mma.cuh"
#include "quantized.cuh"

namespace rtkernels::layers {

constexpr int kShares = 2, kSlice = 16;
constexpr int kLeadDepth = 256;  // of k: about as long as the next kernel takes to start

template <class T>
struct Factors {
  Array<const T> x, weights[kParts];  // the latter's outer axes are (rows, experts)
};

// Pieces are swizzled, so that those of 8 neighbouring rows lie in different banks.
template <int kPitch>
__device__ u32 swizzled(u32 row, u32 piece) {
  return row * kPitch + (piece ^ (kPitch < 128 ? row / 2 % 4 : row % 8)) * 16;
}

// A tile, the depth of a step, a warp's patch of the tile, and the bits of a weight.
template <int kTileRows, int kTileTokens, int kStepDepth, int kRingSlots, int kWarpRows, int kWarpTokens,
          int kWeightBits>
struct LinearShape {
  static constexpr int kRows = kTileRows, kTokens = kTileTokens, kDepth = kStepDepth, kSlots = kRingSlots;
  static constexpr int kPatchRows = kWarpRows, kPatchTokens = kWarpTokens, kBits = kWeightBits;
  static constexpr int kPatches = kRows / kPatchRows * (kTokens / kPatchTokens), kThreads = kShares * kPatches * kWarp;

  // A slot is the tile's rows of W and then of x, each kDepth deep.
  static constexpr int kPitch = 2 * kDepth, kWeightPitch = kDepth * kBits / 8;
  static constexpr int kXOffset = kRows * kWeightPitch, kSlotBytes = kXOffset + kTokens * kPitch;
  static_assert(kDepth % (kBits < 16 ? 128 : 64) == 0 && kRows % kPatchRows == 0 && kTokens % kPatchTokens == 0);
};

// A thread's part in copying kCount rows into slots: one piece of every kPass'th row. What doesn't exist is zeros.
template <class T, class Shape, int kCount, int kBits>
class RowCopier {
  static constexpr int kPacking = 16 / kBits, kPitch = 2 * Shape::kDepth / kPacking, kPieces = kPitch / 16;
  static constexpr int kPass = Shape::kThreads / kPieces, kCopies = kCount / kPass;
  static_assert(kCount % kPass == 0 && kPass % 8 == 0);

  const T* from[kCopies];
  bool exists[kCopies];
  u32 to;
  int end;  // of k, for this thread's piece

 public:
  // `find(row, start)` sets the start of a row, and says whether it exists.
  template <class Find>
  __device__ RowCopier(u32 rows, int depth, Find find) {
    const int row = threadIdx.x / kPieces, piece = threadIdx.x % kPieces;
    to = rows + swizzled<kPitch>(row, piece), end = depth - piece * kPiece * kPacking;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      exists[i] = find(row + i * kPass, from[i]);
      from[i] = pinned(from[i] + piece * kPiece);
    }
  }

  // `slot` is in bytes from the first.
  __device__ void copy(u32 k, u32 slot) const {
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

// A warp's share of the sums for its patch of the tile.
template <class T, class Shape>
class Patch {
  static constexpr int kDown = Shape::kPatchRows / 16, kAcross = Shape::kPatchTokens / 16, kBits = Shape::kBits;

 public:
  using Weights = Dequantizer<T, kBits, kBits == 16 ? 128 : Shape::kDepth>;

 private:
  int row, token;
  u32 weights_at, x_at;  // where this lane points ldmatrix, for the warp's first slice of a slot
  float sums[kDown][8 * kAcross] = {};
  Weights dequantizers[kDown];

 public:
  static constexpr int kSlices = Shape::kDepth / (kShares * kSlice);  // that a warp takes of a slot

  struct Slice {
    u32 weights[kDown][4], x[kAcross][4];
  };

  const int share = warp_id() / Shape::kPatches;

  __device__ Patch() {
    constexpr int kPatchesDown = Shape::kRows / Shape::kPatchRows;
    const int patch = warp_id() % Shape::kPatches, lane = lane_id();
    row = patch % kPatchesDown * Shape::kPatchRows, token = patch / kPatchesDown * Shape::kPatchTokens;
    weights_at = kBits == 16
                     ? swizzled<Shape::kPitch>(row + lane % 16, 2 * share + lane / 16)
                     : swizzled<Shape::kWeightPitch>(row + lane / 4, 0) ^ (2 * kBits * share + Weights::lanes_byte());
    x_at = Shape::kXOffset + swizzled<Shape::kPitch>(token + lane / 16 * 8 + lane % 8, 2 * share + lane / 8 % 2);
  }

  // Calls `work(dequantizer, its first row)`, if there are any.
  template <class Work>
  __device__ void dequantizing(Work work) {
#pragma unroll
    for (int i = 0; kBits < 16 && i < kDown; ++i) work(dequantizers[i], row + 16 * i);
  }

  // The warp's slices are 64 bytes apart, which the swizzle exchanges within each 128.
  __device__ void load(Slice& to, const u8* ring, u32 slot, int slice) const {
    const auto at = [&](u32 first, int i) {
      return shared_address(ring) + slot + (first ^ slice % 2 * 64) + slice / 2 * 128 + 16 * i * Shape::kPitch;
    };
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      if constexpr (kBits == 16) {
        load_matrices(to.weights[i], at(weights_at, i));
      } else {
        const u8* first = ring + slot + (weights_at ^ 4 * kBits * slice) + 16 * i * Shape::kWeightPitch;
        Weights::load(to.weights[i], first, Shape::kWeightPitch, dequantizers[i].factors(slice));
      }
    }
#pragma unroll
    for (int i = 0; i < kAcross; ++i) load_matrices(to.x[i], at(x_at, i));
  }

  __device__ void multiply(const Slice& slice) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kAcross; ++j)
        mma(T{}, sums[i] + 4 * j, slice.weights[i], slice.x[j / 2][j % 2 * 2], slice.x[j / 2][j % 2 * 2 + 1]);
    }
  }

  template <bool kAdds>
  __device__ void publish(Sums<Shape::kTokens, Shape::kRows>& tile) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < 8 * kAcross; ++j) {
        float& place = tile.of_lane(token, row + 16 * i, j);
        place = kAdds ? place + sums[i][j] : sums[i][j];
      }
    }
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
  using Weights = typename Warp::Weights;
  Warp patch;
  patch.dequantizing([&](Weights& one, int row) { one.aim(args, format, tile, row, expert); });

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
  const auto begin_step = [&](int k, u32 slot) {
    patch.dequantizing([&](Weights& one, int) { one.begin(format, k); });
    patch.load(slices[0], memory.ring, slot, 0);
  };
  patch.dequantizing([&](Weights& one, int) { one.fetch(format, 0); });
  wait_for_copy_groups<kSlots - 1>();
  __syncthreads();
  begin_step(0, 0);
  u32 slot = 0;
#pragma unroll 1
  for (int k = 0; k < args.depth; k += kDepth) {
    if (args.depth - k <= kSlots * kDepth + kLeadDepth) pdl_trigger();
#pragma unroll
    for (int slice = 1; slice < Warp::kSlices; ++slice) {
      patch.load(slices[slice % 2], memory.ring, slot, slice);
      patch.multiply(slices[1 - slice % 2]);
    }
    wait_for_copy_groups<kSlots - 2>();
    __syncthreads();
    const u32 freed = slot;
    slot = slot == (kSlots - 1) * kSlotBytes ? 0 : slot + kSlotBytes;
    begin_step(k + kDepth, slot);
    weights.copy(k + kSlots * kDepth, freed), x.copy(k + kSlots * kDepth, freed), end_copy_group();
    patch.multiply(slices[1]);
  }

  // 4. The sums take the ring's place, and the second share is added to the first.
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
