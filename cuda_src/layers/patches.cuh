// A warp's work in linear_portable.cuh: from a slot of shared memory, through its registers, to its share of the sums.
#pragma once

#include "../common/mma.cuh"
#include "quantized.cuh"

namespace rtkernels::layers {

constexpr int kShares = 2;

// Pieces are swizzled, so that those which 8 neighbouring lanes read lie in different banks. That is one piece of each
// of 8 rows, or for the x of quantised weights, four pieces that are kPitch / 4 apart, of each of two rows.
template <int kPitch, bool kByOctets = false>
__device__ u32 swizzled(u32 row, u32 piece) {
  return row * kPitch + (piece ^ (kByOctets ? piece / 8 * 2 + row % 2 : row % 8)) * 16;
}

// A tile, the depth of a step, a warp's patch of the tile, and the weights' Format.
template <int kTileRows, int kTileTokens, int kStepDepth, int kRingSlots, int kWarpRows, int kWarpTokens,
          int kWeightBits, bool kZeroPoints>
struct LinearShape {
  using Weights = Format<kWeightBits, kZeroPoints>;
  static constexpr int kRows = kTileRows, kTokens = kTileTokens, kDepth = kStepDepth, kSlots = kRingSlots;
  static constexpr int kPatchRows = kWarpRows, kPatchTokens = kWarpTokens, kBits = kWeightBits;
  static constexpr int kPatches = kRows / kPatchRows * (kTokens / kPatchTokens), kThreads = kShares * kPatches * kWarp;

  // A slot is the tile's rows of W and then of x, each kDepth deep.
  static constexpr int kPitch = 2 * kDepth, kWeightPitch = kDepth * kBits / 8;
  static constexpr int kXOffset = kRows * kWeightPitch, kSlotBytes = kXOffset + kTokens * kPitch;
  static_assert(kWeightPitch % 128 == 0 && kRows % kPatchRows == 0 && kTokens % kPatchTokens == 0);
};

template <class Shape>
struct PatchSums {
  static constexpr int kDown = Shape::kPatchRows / 16, kAcross = Shape::kPatchTokens / 8;
  static constexpr int kPatchesDown = Shape::kRows / Shape::kPatchRows;

  const int share = warp_id() / Shape::kPatches, patch = warp_id() % Shape::kPatches;
  const int row = patch % kPatchesDown * Shape::kPatchRows, token = patch / kPatchesDown * Shape::kPatchTokens;
  float sums[kDown][4 * kAcross] = {};

  template <bool kAdds>
  __device__ void publish(Sums<Shape::kTokens, Shape::kRows>& tile) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < 4 * kAcross; ++j) {
        float& place = tile.of_lane(token, row + 16 * i, j);
        place = kAdds ? place + sums[i][j] : sums[i][j];
      }
    }
  }
};

// For quantised weights. A share is one of each lane's two pieces, and a *slice* one of its octets.
template <class T, class Shape, int kBits = Shape::kBits>
class Patch : public PatchSums<Shape> {
  using Base = PatchSums<Shape>;
  using Base::kDown, Base::kAcross, Base::row, Base::token, Base::sums;
  using Weights = Dequantizer<T, typename Shape::Weights, 1>;
  static_assert(Shape::kDepth == Shape::Weights::kStep);

  const Quantization& format;
  Weights dequantizers[kDown];
  Piece<T> pieces[kDown][2][1];
  u32 weights_at, x_at;

 public:
  static constexpr int kSlices = Weights::kOctets;  // that a warp takes of a slot

  struct Slice {
    u32 weights[kDown][2][4];
    uint4 x[kAcross];
  };

  __device__ Patch(const Linear<T>& args, const Quantization& format, Tile tile, int expert) : format(format) {
    const int piece = lane_id() % 4 * 2 + this->share;
    weights_at = swizzled<Shape::kWeightPitch>(row + lane_id() / 4, piece);
    x_at = Shape::kXOffset + swizzled<Shape::kPitch, true>(token + lane_id() / 4, piece * kSlices);
#pragma unroll
    for (int i = 0; i < kDown; ++i) dequantizers[i].aim(args, format, tile, row + 16 * i, expert, this->share);
  }

  // Before the first step, and after the PDL wait.
  __device__ void start() {
#pragma unroll
    for (Weights& one : dequantizers) one.fetch(format, 0);
  }

  __device__ void end() {
#pragma unroll
    for (int i = 0; i < kDown; ++i) dequantizers[i].end(sums[i]);
  }

  // `k` is the step's.
  __device__ void load(Slice& to, const u8* slot, int k, int slice) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      if (slice == 0) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          pieces[i][half][0] = Piece<T>::load(slot + weights_at + (16 * i + 8 * half) * Shape::kWeightPitch, 0);
        dequantizers[i].begin(format, k);
      }
      dequantizers[i].widen(to.weights[i], pieces[i], slice);
    }
#pragma unroll
    for (int j = 0; j < kAcross; ++j)
      to.x[j] = *reinterpret_cast<const uint4*>(slot + (x_at ^ 16 * slice) + 8 * j * Shape::kPitch);
  }

  __device__ void multiply(const Slice& slice) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      const uint4 b = as_octet<kBits>(slice.x[j]);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        mma(T{}, sums[i] + 4 * j, slice.weights[i][0], b.x, b.y);
        mma(T{}, sums[i] + 4 * j, slice.weights[i][1], b.z, b.w);
      }
    }
  }
};

// For weights of T. A slice is 16 of k, and the shares take them in turn.
template <class T, class Shape>
class Patch<T, Shape, 16> : public PatchSums<Shape> {
  using Base = PatchSums<Shape>;
  using Base::kDown, Base::kAcross, Base::row, Base::token, Base::sums;

  u32 weights_at, x_at;  // where this lane points ldmatrix, for the warp's first slice of a slot

 public:
  static constexpr int kSlices = Shape::kDepth / (kShares * 16);

  struct Slice {
    u32 weights[kDown][4], x[kAcross / 2][4];
  };

  __device__ Patch(const Linear<T>&, const Quantization&, Tile, int) {
    const int lane = lane_id(), piece = 2 * this->share;
    weights_at = swizzled<Shape::kPitch>(row + lane % 16, piece + lane / 16);
    x_at = Shape::kXOffset + swizzled<Shape::kPitch>(token + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2);
  }

  __device__ void start() {}
  __device__ void end() {}

  // The warp's slices are 64 bytes apart, which the swizzle exchanges within each 128.
  __device__ void load(Slice& to, const u8* slot, int, int slice) const {
    const auto at = [&](u32 first, int i) {
      return shared_address(slot) + (first ^ slice % 2 * 64) + slice / 2 * 128 + 16 * i * Shape::kPitch;
    };
#pragma unroll
    for (int i = 0; i < kDown; ++i) load_matrices(to.weights[i], at(weights_at, i));
#pragma unroll
    for (int j = 0; j < kAcross / 2; ++j) load_matrices(to.x[j], at(x_at, j));
  }

  __device__ void multiply(const Slice& slice) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j)
        mma(T{}, sums[i] + 4 * j, slice.weights[i], slice.x[j / 2][j % 2 * 2], slice.x[j / 2][j % 2 * 2 + 1]);
    }
  }
};

}  // namespace rtkernels::layers
