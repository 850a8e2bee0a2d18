// tree_mla_attention for Hopper, on wgmma and TMA. Its contract is mla_portable.cuh's, but for the launch:
//
//   launch  (band, parts) blocks of 512 threads, one an SM. `pages` describes the cache as
//           [page][chunk of 64 columns][token][64], in boxes of one page, all chunks and 8 tokens.
//
// Four warpgroups form a pipeline, joined by two rings in shared memory:
//
//   loader --- 5 tiles --->  scorer --- 2 sets of weights --->  two adders
//   TMA, cp.async, masks     q k^T and softmax                  weights x values, 256 columns each
//
// The scorer keeps 448 of the queries' 576 columns in registers. That leaves shared memory to the tiles, and halves
// what q k^T reads from it. It holds a tile's weights back until it has issued most of the next tile's q k^T, so that
// the adders use the tensor cores just while it runs the next softmax.
#pragma once

#include <rtkernels/pdl.cuh>

#include "../common/sm90.cuh"
#include "outputs.cuh"
#include "tiles.cuh"

namespace rtkernels::attention {

template <class T>
struct HopperMla {
  static constexpr int kThreads = 4 * kWarpgroup, kStages = 5;
  static constexpr int kSteps = 576 / 16, kHeldSteps = 448 / 16;  // wgmmas in one q k^T; those with q in registers
  static constexpr int kReleaseStep = 28;  // where the weights of the tile before are handed over
  using Latents = Tile<Latent, 576>;
  static constexpr int kOtherBytes = 2 * Latents::kChunkBytes;

  // 64 x 32, as 8 x 8 matrices of 128 bytes, four to a row.
  struct Weights {
    u8 bytes[Latent::kRows * Latent::kTokens * 2];
  };

  Latents tiles[kStages];
  uint4 other_queries[Latent::kRows / 8][kOtherBytes / 16];  // the last two chunks of each group
  Weights weights[2];
  u32 visible[kStages][Latent::kRows];   // only for tiles that reach past the prefix
  float2 rescale[2][Latent::kRows / 2];  // a lane's two rows
  float2 inverse[2][Latent::kRows / 2];  // the same, with a segment's last tile
  Barrier tile_full[kStages], tile_free[kStages], weights_full[2], weights_free[2];
  Part part;

  __device__ void init() {
    // Each loader thread arrives twice at a tile: once itself, and once through its copies.
    if (threadIdx.x < kStages) tile_full[threadIdx.x].init(2 * kWarpgroup), tile_free[threadIdx.x].init(2 * kWarpgroup);
    if (threadIdx.x < 2) weights_full[threadIdx.x].init(kWarpgroup), weights_free[threadIdx.x].init(2 * kWarpgroup);
    fence_async_proxy();
  }

  // Each warp loads 8 rows of every tile. A segment's queries go first, as two tiles.
  __device__ void load(const Batch<Latent>& batch, const Inputs<Latent, T>& in, const TensorMap& pages) {
    RingPosition<kStages> ring;
    const int row = 8 * (warp_id() % 4) + lane_id() / 8;  // and the one 4 below
    part.for_each_segment(batch, [&](const Segment<Latent>& segment) {
      if (segment.empty()) return;
      int token = segment.first_tile * Latent::kTokens + row;
      int page[2] = {in.page_of(segment, token), in.page_of(segment, token + 4)};
#pragma unroll 1
      for (int first = 0; first < Latent::kRows; first += Latent::kTokens, ring.advance()) {
        tile_free[ring.slot].wait(ring.lap ^ 1);
#pragma unroll 1
        for (int below = 0; below < 8; below += 4) in.copy_query(tiles[ring.slot], batch, segment, first + row + below);
        tile_full[ring.slot].arrive_after_copies();
        tile_full[ring.slot].arrive();
      }
#pragma unroll 1
      for (int tile = segment.first_tile; tile < segment.end_tile; ++tile, token += Latent::kTokens, ring.advance()) {
        Barrier& full = tile_full[ring.slot];
        const bool masked = tile >= segment.first_masked_tile();
        const int mask_row = threadIdx.x % kWarpgroup / 2;
        const u32 sees = masked ? in.visible(batch, segment, mask_row, tile) : 0;
        tile_free[ring.slot].wait(ring.lap ^ 1);
        if (masked && lane_id() % 2 == 0) visible[ring.slot][mask_row] = sees;
        const u64 policy = l2_policy(batch.units_a_request == 1);
        if (by_tma(in, masked)) {
          if (lane_id() == 0) {
            full.arrive_and_expect(Latents::kGroupBytes);
            pages.load(tiles[ring.slot].address(row, 0), 0, in.offset_in_page(token), 0, page[0], full, policy);
            full.arrive(2 * kWarp - 1);  // the rest of this warp's arrivals
          }
        } else {
          in.copy_token(tiles[ring.slot], token, page[0], policy);
          in.copy_token(tiles[ring.slot], token + 4, page[1], policy);
          full.arrive_after_copies();
          full.arrive();
        }
        page[0] = in.page_of(segment, token + Latent::kTokens),
        page[1] = in.page_of(segment, token + Latent::kTokens + 4);
      }
    });
    wait_for_copies();
  }

  __device__ void score(const Batch<Latent>& batch, const Inputs<Latent, T>& in, const Outputs<Latent, T>& out) {
    RingPosition<kStages> ring;
    RingPosition<2> sets;
    const int row = 16 * (warp_id() % 4);
    part.for_each_segment(batch, [&](const Segment<Latent>& segment) {
      OnlineSoftmax softmax;
      if (!segment.empty()) {
        u32 queries[kHeldSteps][4];
        take_queries(ring, queries);
#pragma unroll 1
        for (int tile = segment.first_tile; tile < segment.end_tile; ++tile, ring.advance(), sets.advance()) {
          const bool masked = tile >= segment.first_masked_tile(), holds_back = tile > segment.first_tile;
          tile_full[ring.slot].wait(ring.lap);
          if (!by_tma(in, masked)) fence_async_proxy();

          Scores<Latent> scores;
          const Operand keys(tiles[ring.slot].address(0, 0), 16, Latents::kGroupBytes, true);
          const Operand others(shared_address(other_queries), 16, kOtherBytes, true);
          wgmma_begin(scores);
#pragma unroll
          for (int k = 0; k < kSteps; ++k) {
            if (k == kReleaseStep) weights_full[sets.slot ^ 1].arrive_if(holds_back);
            if (k < kHeldSteps) {
              wgmma_a_bt(T{}, scores, queries[k], keys.at(step_offset(k)), k > 0);
            } else {
              wgmma_a_bt(T{}, scores, others.at(step_offset(k - kHeldSteps)), keys.at(step_offset(k)));
            }
          }
          wgmma_commit();
          weights_free[sets.slot].wait(sets.lap ^ 1);
          wgmma_wait(scores);

          if (masked) {
#pragma unroll
            for (int half = 0; half < 2; ++half)
              hide_scores(scores, half, visible[ring.slot][row + fragment_row(half)]);
          }
          u32 packed[2][4];
          float factors[2];
          softmax.raise_peaks(scores, in.scale_log2, factors);
          softmax.weigh<T>(scores, in.scale_log2, packed);
          const u32 to = shared_address(&weights[sets.slot]) + (row + lane_id() % 16) / 8 * 512 + lane_id() % 8 * 16;
#pragma unroll
          for (int k = 0; k < 2; ++k) store_matrices(to + (2 * k + lane_id() / 16) * 128, packed[k]);
          if (lane_id() % 4 == 0) rescale[sets.slot][row_pair()] = {factors[0], factors[1]};
          __syncwarp();
        }
      }

      const auto upper = softmax.total(0, row + fragment_row(0) < segment.live_rows);
      const auto lower = softmax.total(1, row + fragment_row(1) < segment.live_rows);
      if (!segment.empty()) {
        if (lane_id() % 4 == 0) inverse[sets.slot ^ 1][row_pair()] = {upper.inverse, lower.inverse};
        weights_full[sets.slot ^ 1].arrive();
      }
      out.store_log2_sum(batch, segment, row + fragment_row(0), upper.log2_sum);
      out.store_log2_sum(batch, segment, row + fragment_row(1), lower.log2_sum);
    });
  }

  __device__ void add(const Batch<Latent>& batch, const Outputs<Latent, T>& out, int side) {
    RingPosition<kStages> ring;
    RingPosition<2> sets;
    part.for_each_segment(batch, [&](const Segment<Latent>& segment) {
      float sum[128] = {};
      float2 last = {0, 0};
      if (!segment.empty()) ring.advance(), ring.advance();  // past the queries
#pragma unroll 1
      for (int left = segment.end_tile - segment.first_tile; left > 0; --left, ring.advance(), sets.advance()) {
        const Operand a(shared_address(&weights[sets.slot]), 128, 512, false);
        const Operand values(tiles[ring.slot].address(0, 0) + side * 4 * Latents::kChunkBytes, Latents::kChunkBytes,
                             Latents::kGroupBytes, true);
        weights_full[sets.slot].wait(sets.lap);
        const float2 factors = rescale[sets.slot][row_pair()];
        fence_async_proxy();  // for the weights; here, as the scorer has no time to spare
        rescale_rows(sum, {factors.x, factors.y});
        wgmma_begin(sum);
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          wgmma_a_b(T{}, sum, a.at(k * 256), values.at(2 * k * Latents::kGroupBytes));
          wgmma_a_b(T{}, sum + 64, a.at(k * 256), values.at(2 * k * Latents::kGroupBytes + 2 * Latents::kChunkBytes));
        }
        wgmma_commit();
        wgmma_wait(sum);
        if (left == 1) last = inverse[sets.slot][row_pair()];
        tile_free[ring.slot].arrive();
        weights_free[sets.slot].arrive();
      }
      const int row = 16 * (warp_id() % 4);
      out.store_rows(batch, segment, row + fragment_row(0), side, sum, 0, last.x);
      out.store_rows(batch, segment, row + fragment_row(1), side, sum, 1, last.y);
    });
  }

 private:
  __device__ static int step_offset(int k) { return k / 4 * Latents::kChunkBytes + k % 4 * 32; }
  __device__ static int row_pair() { return threadIdx.x % kWarpgroup / 4; }

  // TMA can't leave rows out, and its boxes are 8 tokens of one page. Other tiles are gathered row by row.
  __device__ static bool by_tma(const Inputs<Latent, T>& in, bool masked) { return !masked && in.page_shift >= 3; }

  // The adders never see these two tiles, so the scorer's four warps free them for all eight.
  __device__ void take_queries(RingPosition<kStages>& ring, u32 (&queries)[kHeldSteps][4]) {
    const RingPosition first = ring;
    ring.advance();
    tile_full[first.slot].wait(first.lap);
    tile_full[ring.slot].wait(ring.lap);
    const Latents& mine = tiles[warp_id() % 4 < 2 ? first.slot : ring.slot];
    const u32 row = mine.address(warp_id() % 2 * 16 + lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u8* from = mine.bytes + (warp_id() % 2 * 2 + i + 1) * Latents::kGroupBytes - kOtherBytes;
#pragma unroll
      for (int j = 0; j < kOtherBytes / 16; j += kWarp) {
        other_queries[warp_id() % 4 * 2 + i][j + lane_id()] = reinterpret_cast<const uint4*>(from)[j + lane_id()];
      }
    }
#pragma unroll
    for (int k = 0; k < kHeldSteps; ++k) load_matrices(queries[k], Latents::along(row, 2 * k));
    fence_async_proxy();
    sync_some<kWarpgroup>(1);
    tile_free[first.slot].arrive(2);
    tile_free[ring.slot].arrive(2);
    ring.advance();
  }
};

template <class T, int kSharedBytes>
__global__ void __launch_bounds__(HopperMla<T>::kThreads, 1)
    sm90_mla(const __grid_constant__ Batch<Latent> batch, const __grid_constant__ Inputs<Latent, T> in,
             const __grid_constant__ Outputs<Latent, T> out, Indices plan, const __grid_constant__ TensorMap pages) {
  // All 512 that there are. The assembler keeps 26 in each role clear of wgmma's operands, which caps kHeldSteps.
  constexpr int kLoaderRegisters = 32, kOtherRegisters = 160;
  auto& block = shared_memory<HopperMla<T>, kSharedBytes>();
  block.init();
  if (threadIdx.x == 3 * kWarpgroup && in.page_shift >= 3) pages.prefetch();
  pdl_wait();
  pdl_trigger();
  block.part.load(batch, plan, out.cuts.data);

  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 3) {
    shrink_registers<kLoaderRegisters>();
    block.load(batch, in, pages);
  } else if (warpgroup == 2) {
    grow_registers<kOtherRegisters>();
    block.score(batch, in, out);
  } else {
    grow_registers<kOtherRegisters>();
    block.add(batch, out, warpgroup);
  }
}

}  // namespace rtkernels::attention
