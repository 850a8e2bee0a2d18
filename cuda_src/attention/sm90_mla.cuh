// tree_mla_attention for Hopper, on wgmma and TMA. The contract is wide_portable.cuh's, but for:
//
//   launch  (unit_blocks, splits) blocks of four warpgroups, one an SM. `pages` describes a 16-bit cache as
//           [page][chunk of 64 columns][token][64], in boxes of one page, all chunks and kBoxTokens tokens.
//
// A producer and three consumer warpgroups form a pipeline, joined by two rings in shared memory:
//
//   producer --- tiles --->  score warpgroup --- 2 sets of weights --->  two value warpgroups
//   TMA, cp.async, masks     q k^T and softmax                           weights x values, 256 columns each
//
// The score warpgroup keeps 448 of the queries' 576 columns in registers. That leaves shared memory to the tiles, and
// halves what q k^T reads from it. It holds a tile's weights back until it has issued most of the next tile's q k^T, so
// that the value warpgroups use the tensor cores just while it runs the next softmax.
#pragma once

#include <rtkernels/pdl.cuh>

#include "repair.cuh"
#include "sm90_ring.cuh"

namespace rtkernels::attention {

template <class C>
struct HopperMla {
  using Tiling = typename C::Tiling;
  using Cache = typename C::Cache;
  using Math = typename C::Math;
  using Latents = Tile<C, C::kTileTokens>;
  using Position = RingPosition<C::kStages>;
  using Feed = Producer<C, /*kLag=*/1, /*kWidenSteps=*/2>;

  static constexpr int kSteps = C::kWidth / 16, kHeldSteps = 448 / 16;  // wgmmas in q k^T; those with q in registers
  // Where the weights of the tile before are handed over. With fp8 the producer sets the pace, and needs that slot.
  static constexpr int kReleaseStep = C::kFp8 ? 16 : 28;
  static constexpr int kOtherBytes = 2 * Latents::kChunkBytes;
  static_assert(C::kThreads == 4 * kWarpgroup && C::kRows == 64 && C::kTileTokens == 32 && C::kWidth == 576);
  static_assert(C::kBoxTokens == Feed::kWarpTokens);

  // 64 x 32, as 8 x 8 matrices of 128 bytes, four to a row.
  struct Weights {
    u8 bytes[C::kRows * C::kTileTokens * 2];
  };

  Latents tiles[C::kStages];
  uint4 other_queries[C::kRows / 8][kOtherBytes / 16];  // the last two chunks of each group
  Weights weights[2];
  u32 visible[C::kStages][C::kRows];  // only for tiles that reach past the prefix
  float2 rescale[2][C::kRows / 2];    // a lane's two rows
  float2 inverse[2][C::kRows / 2];    // the same, with a segment's last tile
  float2 fp8_scales[kWarpgroup];      // the score warpgroup has no registers for them
  RingBarriers<C> barriers;
  Barrier weights_full[2], weights_free[2];
  Split split;
  Repairs<C> repairs;

  // By one thread.
  __device__ void init() {
#pragma unroll
    for (int set = 0; set < 2; ++set) weights_full[set].init(kWarpgroup), weights_free[set].init(2 * kWarpgroup);
    barriers.init();
  }

  // Each warp fetches 8 rows of every tile. A segment's queries go first, as two tiles.
  __device__ void produce(const Problem<C>& problem, const TensorMap& pages) {
    Feed feed{tiles, barriers};
    const auto first_row = [] { return 8 * (unhoisted(threadIdx.x) / kWarp % 4); };
    split.for_each_segment(problem.batch, [&](const Segment<Tiling>& segment) {
      if (segment.empty()) return;
      const TileRange<C> range(segment);
      int token = range.first * C::kTileTokens + first_row() + lane_id() % 8, page = problem.page_of(segment, token);
#pragma unroll 1
      for (int first = 0; first < C::kRows; first += C::kTileTokens) {
        Latents& to = feed.acquire();
#pragma unroll 1
        for (int below = 0; below < 8; below += 4)
          problem.copy_query(to, segment, first + first_row() + lane_id() / 8 + below);
        feed.template commit_gathered<typename C::T>();
      }
#pragma unroll 1
      for (int tile = range.first; tile < range.end; tile = problem.tile_after(tile)) {
        const bool masked = is_masked(segment, tile);
        const int mask_row = unhoisted(threadIdx.x) % kWarpgroup / 2;
        const u32 sees = masked ? segment.visible(problem.batch, mask_row, tile * C::kTileTokens).word[0] : 0;
        const int next_page = problem.page_of(
            segment, token + (C::kTileTokens << problem.batch.strand_bits()));  // not queued behind the copies
        Latents& to = feed.acquire();
        if (masked && lane_id() % 2 == 0) visible[feed.ring.slot][mask_row] = sees;
        const u64 policy = l2_policy(problem.batch.units_per_request.value == 1 << problem.batch.strand_bits());
        if (by_tma(problem, masked)) {
          if (lane_id() == 0) {
            feed.full().arrive_and_expect(Latents::kGroupBytes);
            pages.load(to.address(first_row(), 0), 0, problem.offset_in_page(token), 0, page, feed.full(), policy);
            feed.full().arrive(2 * kWarp - 1);  // the rest of this warp's arrivals
          }
          feed.advance();
        } else {
          problem.template copy_tokens<8>(to, problem.keys, 0, token, page, policy);
          feed.template commit_gathered<Cache>();
        }
        token += C::kTileTokens << problem.batch.strand_bits(), page = next_page;
      }
    });
    feed.finish();
  }

  __device__ void score(const Problem<C>& problem) {
    Position ring;
    RingPosition<2> sets;
    const int row = 16 * (warp_id() % 4);
    split.for_each_segment(problem.batch, [&](const Segment<Tiling>& segment) {
      OnlineSoftmax<Math> softmax;
      if (!segment.empty()) {
        u32 queries[kHeldSteps][4];
        take_queries(problem, ring, queries);
        const TileRange<C> range(segment);
#pragma unroll 1
        for (int tile = range.first; tile < range.end;
             tile = problem.tile_after(tile), ring.advance(), sets.advance()) {
          const bool masked = is_masked(segment, tile), holds_back = tile > range.first;
          barriers.full[ring.slot].wait(ring.lap);
          if (!by_tma(problem, masked)) fence_async_proxy();

          // 1. q k^T, during which the last tile's weights are handed over.
          float scores[C::kTileTokens / 2];
          const Operand keys(tiles[ring.slot].address(0, 0), 16, Latents::kGroupBytes, true);
          const Operand others(shared_address(other_queries), 16, kOtherBytes, true);
          wgmma_begin(scores);
#pragma unroll
          for (int k = 0; k < kSteps; ++k) {
            if (k == kReleaseStep) weights_full[sets.slot ^ 1].arrive_if(holds_back);
            const u64 b = keys.at(Latents::step_offset(k));
            if (k < kHeldSteps) {
              wgmma<Math, C::kTileTokens, false>(scores, queries[k], b, k > 0);
            } else {
              wgmma<Math, C::kTileTokens, false>(scores, others.at(Latents::step_offset(k - kHeldSteps)), b);
            }
          }
          wgmma_commit();
          weights_free[sets.slot].wait(sets.lap ^ 1);
          const RowPair scale = scales(problem);
          wgmma_wait(scores);

          // 2. The mask and the softmax.
          if (masked) {
#pragma unroll
            for (int half = 0; half < 2; ++half)
              hide_scores(scores, half, visible[ring.slot][row + fragment_row(half)]);
          }
          u32 packed[2][4];
          RowPair factors = {{1, 1}};
          softmax.weigh(scores, softmax.raise_peaks(scores, scale, [&](RowPair by) { factors = by; }), packed);

          // 3. The weights, and the factors for what has been summed, go to shared memory.
          const u32 to = shared_address(&weights[sets.slot]) + (row + lane_id() % 16) / 8 * 512 + lane_id() % 8 * 16;
#pragma unroll
          for (int k = 0; k < 2; ++k) store_matrices(to + (2 * k + lane_id() / 16) * 128, packed[k]);
          if (lane_id() % 4 == 0) rescale[sets.slot][row_pair()] = {factors[0], factors[1]};
          __syncwarp();
        }
      }

      const float upper = problem.finish_row(problem.row_end(segment, row + fragment_row(0)), segment.whole(), softmax,
                                             scales(problem), 0);
      const float lower = problem.finish_row(problem.row_end(segment, row + fragment_row(1)), segment.whole(), softmax,
                                             scales(problem), 1);
      if (!segment.empty()) {
        if (lane_id() % 4 == 0) inverse[sets.slot ^ 1][row_pair()] = {upper, lower};
        weights_full[sets.slot ^ 1].arrive();
      }
    });
  }

  // For the span of 256 columns that this warpgroup holds.
  __device__ void add_values(const Problem<C>& problem, int span) {
    Position ring;
    RingPosition<2> sets;
    split.for_each_segment(problem.batch, [&](const Segment<Tiling>& segment) {
      float sum[kSpan / 2] = {};
      float2 last = {0, 0};
      const TileRange<C> range(segment);
      int left = segment.empty() ? 0 : range.count(problem.batch);
      if (left > 0) ring.advance(), ring.advance();  // past the queries
#pragma unroll 1
      for (; left > 0; --left, ring.advance(), sets.advance()) {
        const Operand a(shared_address(&weights[sets.slot]), 128, 512, false);
        const Operand values(tiles[ring.slot].address(0, 0) + span * 4 * Latents::kChunkBytes, Latents::kChunkBytes,
                             Latents::kGroupBytes, true);
        weights_full[sets.slot].wait(sets.lap);
        const float2 factors = rescale[sets.slot][row_pair()];
        fence_async_proxy();  // for the weights; here, as the score warpgroup has no time to spare
        if (__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) rescale_rows(sum, {{factors.x, factors.y}});
        wgmma_begin(sum);
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          const int tokens = 2 * k * Latents::kGroupBytes;
          wgmma<Math, 128, true>(sum, a.at(k * 256), values.at(tokens));
          wgmma<Math, 128, true>(sum + 64, a.at(k * 256), values.at(tokens + 2 * Latents::kChunkBytes));
        }
        wgmma_commit();
        wgmma_wait(sum);
        if (left == 1) last = inverse[sets.slot][row_pair()];
        barriers.free[ring.slot].arrive();
        weights_free[sets.slot].arrive();
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const RowTarget to = problem.out.target(problem.batch, segment, 16 * (warp_id() % 4) + fragment_row(half));
        problem.out.store_rows(to, segment.whole(), span, sum, half, half ? last.y : last.x);
      }
      repairs.inspect(sum);
    });
    repairs.carry_out(problem, split, 16 * (warp_id() % 4), span);
  }

 private:
  __device__ static int row_pair() { return threadIdx.x % kWarpgroup / 4; }
  __device__ static bool is_masked(const Segment<Tiling>& segment, int tile) {
    return !covers_tile<C>(segment.unmasked, tile);
  }

  // TMA can't leave rows out, and a box lies on one page. Other tiles are gathered row by row.
  __device__ static bool by_tma(const Problem<C>& problem, bool masked) { return !masked && problem.pages_suit_tma(); }

  __device__ RowPair scales(const Problem<C>& problem) const {
    if constexpr (!C::kFp8) return {{problem.transform.scale, problem.transform.scale}};
    const float2 mine = fp8_scales[unhoisted(threadIdx.x) % kWarpgroup];
    return {{mine.x, mine.y}};
  }

  // The value warpgroups never see these two tiles, so the score warpgroup frees them for both.
  __device__ void take_queries(const Problem<C>& problem, Position& ring, u32 (&queries)[kHeldSteps][4]) {
    const Position first = ring;
    ring.advance();
    barriers.full[first.slot].wait(first.lap);
    barriers.full[ring.slot].wait(ring.lap);
    Latents& mine = tiles[warp_id() % 4 < 2 ? first.slot : ring.slot];
    if constexpr (C::kFp8) {
      const auto unit = [&](int half) {
        return mine.query_to_fp16(typename C::T{}, warp_id() % 2 * 16 + fragment_row(half));
      };
      const RowPair scales = problem.transform.scales({{unit(0), unit(1)}});
      fp8_scales[threadIdx.x % kWarpgroup] = {scales[0], scales[1]};
      __syncwarp();
    }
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
    barriers.free[first.slot].arrive(2);
    barriers.free[ring.slot].arrive(2);
    ring.advance();
  }
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    sm90_mla(const __grid_constant__ Problem<C> problem, const __grid_constant__ TensorMap pages) {
  // All 512 that there are. The assembler keeps 26 in each role clear of wgmma's operands, which caps kHeldSteps.
  constexpr int kProducerRegisters = 32, kConsumerRegisters = 160;
  auto& block = shared_memory<HopperMla<C>, C::kSharedBytes>();
  if (threadIdx.x == kWarpgroup) block.init();
  if (threadIdx.x == 3 * kWarpgroup && problem.pages_suit_tma()) pages.prefetch();
  block.repairs.init();
  pdl_wait();
  pdl_trigger();
  block.split.load(problem.batch, problem.plan, problem.out.record);

  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 3) {
    shrink_registers<kProducerRegisters>();
    block.produce(problem, pages);
  } else if (warpgroup == 2) {
    grow_registers<kConsumerRegisters>();
    block.score(problem);
  } else {
    grow_registers<kConsumerRegisters>();
    block.add_values(problem, warpgroup);
  }
}

}  // namespace rtkernels::attention
