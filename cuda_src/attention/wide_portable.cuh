// Attention whose values are 512 wide, for sm_80 and later, on mma.sync and cp.async, in under 99 KB of shared memory.
//
//   in      for MLA, q [B, nodes, heads, 576], and keys [pages, page size, 576] whose first 512 columns are the values
//           too. Else as gqa_portable.cuh, with heads of 512
//   out     o [B, nodes, heads, 512] and lse, for whole units; partial results for merge_splits otherwise
//   launch  (unit_blocks, splits) blocks of eight warps, one an SM
//   bad     a token beyond the table is hidden, and one on a page outside the cache reads as zeros. An infinity or a
//           NaN reaches just the rows that see it. In the first 512 columns it is slow: see repair.cuh
//   PDL     touches no global memory before its wait
//
// Each 16 rows of the row tile have a pair of warps. Each of the two holds one span of the output, 256 columns, and
// half of the queries' columns, both in registers. So each finds half of every score, the two add their halves through
// shared memory, and both run the same softmax. One of two tiles is copied while the other is used: MLA's latents take
// them in turn, and otherwise one has the keys and one the values.
#pragma once

#include <rtkernels/pdl.cuh>

#include "repair.cuh"

namespace rtkernels::attention {

template <class C>
struct PortableWide {
  using Tiling = typename C::Tiling;
  using Math = typename C::Math;
  using Tokens = Tile<C, C::kTileTokens>;
  using Scores = float[C::kTileTokens / 2];

  static constexpr bool kGrouped = Tiling::kGrouped;
  static constexpr int kWarps = C::kThreads / kWarp, kSpanPieces = kSpan / 8;
  // Of a warp's half of the queries, in steps of 16 columns: those in registers, and those for which none are left.
  static constexpr int kHeld = kGrouped ? 14 : 16, kParked = C::kWidth / 32 - kHeld;
  static_assert(kWarps == 8 && C::kRows == 64 && C::kTileTokens == 32 && C::kStages == 2 && kParked == 2);

  Tokens tiles[C::kStages];
  uint4 parked_queries[kWarps][kParked][kWarp];
  float4 half_scores[kWarps][4][kWarp];
  u32 visible[C::kRows];
  float fp8_units[C::kRows];
  SharedWalk<Tiling> walk;
  Repairs<C> repairs;

  __device__ void attend(const Problem<C>& problem) {
    const Segment<Tiling>& segment = walk.current;
    float sum[kSpan / 2] = {};
    OnlineSoftmax<Math> softmax;
    if (!segment.empty()) {
      const auto token = [](int tile) { return tile * C::kTileTokens + copied_token(); };
      const int first_tile = TileRange<C>(segment).first;
      int page = problem.page_of(segment, token(first_tile));
      u32 queries[kHeld][4];
      load_queries(problem, queries);
      copy(problem, keys_of(problem, first_tile), problem.keys, token(first_tile), page);
      if (!kGrouped) page = problem.page_of(segment, token(problem.tile_after(first_tile)));

#pragma unroll 1
      for (int tile = first_tile; tile < TileRange<C>(segment).end; tile = problem.tile_after(tile)) {
        // 1. Wait for the tile, and look up its mask. A pair's barrier in score() comes before that is read.
        take(keys_of(problem, tile));
        const auto copy_next = [&] {
          const int next = problem.tile_after(tile);
          if (next < TileRange<C>(segment).end) copy(problem, keys_of(problem, next), problem.keys, token(next), page);
        };
        if constexpr (kGrouped) {
          copy(problem, tiles[1], problem.values, token(tile), page);
          page = problem.page_of(segment, token(problem.tile_after(tile)));
        } else if (pair() < 2) {  // of a scheduler's two warps, one copies before the scores and one after
          copy_next();
        }
        const bool masked = !covers_tile<C>(segment.unmasked, tile);
        if (const u32 thread = unhoisted(threadIdx.x); masked && thread % 4 == 0) {
          const int first = problem.batch.mask.has_window() ? segment.first_token(problem.batch, thread / 4) : 0;
          visible[thread / 4] = segment.visible(problem.batch, thread / 4, tile * C::kTileTokens, first).word[0];
        }

        // 2. Scores, weights, and their products with the values.
        Scores scores = {};
        score(keys_of(problem, tile), queries, scores);
        if (kGrouped) problem.transform.cap(scores, scales(problem));
        if (!kGrouped && pair() >= 2) copy_next();
        if (masked) {
#pragma unroll
          for (int half = 0; half < 2; ++half) hide_scores(scores, half, visible[row(half)]);
        }
        u32 weights[2][4];
        const RowPair gain =
            softmax.raise_peaks(scores, to_logits(problem), [&](RowPair by) { rescale_rows(sum, by); });
        softmax.weigh(scores, gain, weights);
        if constexpr (kGrouped) {
          take(tiles[1]);
          copy_next();
        } else {
          page = problem.page_of(segment, token(problem.tile_after(tile, 2)));
        }
        add_values(kGrouped ? tiles[1] : keys_of(problem, tile), weights, sum);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowEnd end = problem.row_end(segment, row(half));
      problem.out.store_rows(end.target, segment.whole(), span(), sum, half,
                             problem.finish_row(end, segment.whole(), softmax, to_logits(problem), half, span() == 0));
    }
    repairs.inspect(sum);
  }

  __device__ void repair(const Problem<C>& problem) const { repairs.carry_out(problem, walk, 16 * pair(), span()); }

 private:
  __device__ static int pair() { return warp_id() / 2; }
  __device__ static int span() { return warp_id() % 2; }
  __device__ static int row(int half) { return 16 * pair() + unhoisted(fragment_row(half)); }

  // Which of a tile's tokens this thread copies. Each spelling would spill a register on the other's architectures.
  __device__ static int copied_token() {
    if constexpr (kGrouped) return unhoisted(threadIdx.x) / kWarp * 4 + unhoisted(threadIdx.x) % 4;
#if __CUDA_ARCH__ == 900
    return unhoisted(threadIdx.x) / 8;
#else
    return threadIdx.x / 8;
#endif
  }

  __device__ Tokens& keys_of(const Problem<C>& problem, int tile) {
    return tiles[kGrouped ? 0 : tile >> problem.batch.strand_bits() & 1];
  }

  __device__ void copy(const Problem<C>& problem, Tokens& to, const Array<const typename C::Cache>& from, int token,
                       int page) const {
    if constexpr (kGrouped) {
      problem.template copy_tokens<4>(to, from, walk.current.kv_head, token, page);
    } else {
      problem.copy_token(to, token, page);
    }
  }

  // Waits until the tile has landed, and all warps are done with the other.
  __device__ static void take(Tokens& tile) {
    wait_for_copies();
    if constexpr (C::kFp8) tile.template widen_rows<4, kGrouped ? 2 : 3>(4 * warp_id());
    __syncthreads();
  }

  // MLA's warps share RoPE's 64 columns.
  __device__ static u32 parked_at(u32 row) {
    if constexpr (kGrouped) return Tokens::along(Tokens::along(row, span() * kSpanPieces), 2 * kHeld);
    return Tokens::along(row, 2 * kSpanPieces + 4 * span());
  }

  __device__ RowPair scales(const Problem<C>& problem) const {
    if constexpr (!C::kFp8) return {{problem.transform.scale, problem.transform.scale}};
    return problem.transform.scales({{fp8_units[row(0)], fp8_units[row(1)]}});
  }

  __device__ RowPair to_logits(const Problem<C>& problem) const {
    return kGrouped ? problem.transform.to_logits(scales(problem)) : scales(problem);
  }

  // The 64 queries pass through the two tiles on their way into registers.
  __device__ void load_queries(const Problem<C>& problem, u32 (&queries)[kHeld][4]) {
    const u32 thread = unhoisted(threadIdx.x);
#pragma unroll
    for (int i = 0; i < 2; ++i) problem.copy_query(tiles[i], walk.current, i * C::kTileTokens + thread / 8);
    wait_for_copies();
    __syncthreads();
    if constexpr (C::kFp8) {
      const float unit = tiles[pair() / 2].query_to_fp16(typename C::T{}, thread / 4 % C::kTileTokens);
      if (thread % 4 == 0) fp8_units[thread / 4] = unit;
      __syncthreads();
    }
    const u32 row = tiles[pair() / 2].address(pair() % 2 * 16 + thread % 16, thread / 16 % 2);
#pragma unroll
    for (int k = 0; k < kHeld; ++k)
      load_matrices(queries[k], Tokens::along(Tokens::along(row, span() * kSpanPieces), 2 * k));
#pragma unroll
    for (int k = 0; k < kParked; ++k) {
      u32 step[4];
      load_matrices(step, Tokens::along(parked_at(row), 2 * k));
      parked_queries[warp_id()][k][lane_id()] = {step[0], step[1], step[2], step[3]};
    }
    __syncthreads();
  }

  __device__ void score(const Tokens& keys, const u32 (&queries)[kHeld][4], Scores& scores) {
    const u32 lane = unhoisted(lane_id()), row = keys.address(lane % 8, lane / 8);
    const auto add_32_columns = [&](u32 at, const u32(&first)[4], const u32(&second)[4]) {
#pragma unroll
      for (int j = 0; j < 4; j += 2) {  // two at a time, so that no product waits for the one before
        u32 b[4], c[4];
        load_matrices(b, at + j * Tokens::kGroupBytes);
        load_matrices(c, at + (j + 1) * Tokens::kGroupBytes);
        mma(Math{}, scores + 4 * j, first, b[0], b[1]);
        mma(Math{}, scores + 4 * j + 4, first, c[0], c[1]);
        mma(Math{}, scores + 4 * j, second, b[2], b[3]);
        mma(Math{}, scores + 4 * j + 4, second, c[2], c[3]);
      }
    };
    const uint4 r0 = parked_queries[warp_id()][0][lane_id()], r1 = parked_queries[warp_id()][1][lane_id()];
    add_32_columns(parked_at(row), {r0.x, r0.y, r0.z, r0.w}, {r1.x, r1.y, r1.z, r1.w});
#pragma unroll
    for (int k = 0; k < kHeld; k += 2) {
      add_32_columns(Tokens::along(Tokens::along(row, span() * kSpanPieces), 2 * k), queries[k], queries[k + 1]);
    }

    // Add the other warp's half.
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      half_scores[warp_id()][j][lane_id()] = {scores[4 * j], scores[4 * j + 1], scores[4 * j + 2], scores[4 * j + 3]};
    }
    sync_some<2 * kWarp>(1 + pair());
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float4 other = half_scores[warp_id() ^ 1][j][lane_id()];
      scores[4 * j] += other.x, scores[4 * j + 1] += other.y, scores[4 * j + 2] += other.z,
          scores[4 * j + 3] += other.w;
    }
  }

  __device__ static void add_values(const Tokens& values, const u32 (&weights)[2][4], float (&sum)[kSpan / 2]) {
    const u32 lane = unhoisted(lane_id());
    const u32 row = Tokens::along(values.address(lane % 16, lane / 16), span() * kSpanPieces);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
#pragma unroll
      for (int j = 0; j < 32; j += 2) {
        u32 b[4];
        load_matrices_transposed(b, Tokens::along(row, j) + 2 * k * Tokens::kGroupBytes);
        mma(Math{}, sum + 4 * j, weights[k], b[0], b[1]);
        mma(Math{}, sum + 4 * j + 4, weights[k], b[2], b[3]);
      }
    }
  }
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1) wide_portable(const __grid_constant__ Problem<C> problem) {
  auto& block = shared_memory<PortableWide<C>, C::kSharedBytes>();
  block.repairs.init();
  pdl_wait();
  pdl_trigger();
  block.walk.start(problem.batch, problem.plan, problem.out.record);
  while (block.walk.advance(problem.batch)) block.attend(problem);
  block.repair(problem);
}

}  // namespace rtkernels::attention
