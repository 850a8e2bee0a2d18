// tree_attention for Hopper, on wgmma and TMA. Its contract is gqa_portable.cuh's, but for the launch:
//
//   launch  (band, parts) blocks of 384 threads, one an SM. `keys` and `values` describe the caches as
//           [page][KV head][token][column], in boxes of 64 columns by a page's tokens, but at most 32.
//
// A loader warpgroup streams each segment's queries, and then its keys and values in turn, through a ring of six tiles.
// Two more warpgroups, the *sides*, hold 64 rows each. They take turns at the tensor cores:
//
//   side 0  | q k^T 1, values 0 | softmax 1         | q k^T 2, values 1 | softmax 2         |
//   side 1  | softmax 0         | q k^T 1, values 0 | softmax 1         | q k^T 2, values 1 |
#pragma once

#include <rtkernels/pdl.cuh>

#include "../common/sm90.cuh"
#include "gqa.cuh"

namespace rtkernels::attention {

constexpr int kLeastTmaShift = 4;  // pages under 16 tokens are gathered faster than TMA takes their boxes

template <class T, int kWidth>
struct HopperGqa {
  static constexpr int kThreads = 3 * kWarpgroup, kStages = 6, kSideRows = 64, kWindows = GqaInputs<T>::kWindows;
  using Head = Tile<Grouped, kWidth>;
  using Rows = GqaRows<T, kWidth>;
  using Ring = RingPosition<kStages>;

  Head tiles[kStages];
  u32 visible[kStages][kWindows][Grouped::kRows];  // with the keys of a tile that reaches past the prefix
  Barrier tile_full[kStages], tile_free[kStages];
  Part part;

  __device__ void init() {
    // Each loader thread arrives twice at a tile: once itself, and once through its copies.
    if (threadIdx.x < kStages) tile_full[threadIdx.x].init(2 * kWarpgroup), tile_free[threadIdx.x].init(2 * kWarpgroup);
    fence_async_proxy();
  }

  // For each tile, a thread looks up one token's page and one row's mask, and a warp loads its own 32 tokens.
  __device__ void load(const Batch<Grouped>& batch, const GqaInputs<T>& in, const TensorMap& keys,
                       const TensorMap& values) {
    Ring ring;
    const int thread = threadIdx.x % kWarpgroup;
    part.for_each_segment(batch, [&](const Segment<Grouped>& segment) {
      if (segment.empty()) return;
      int token = segment.first_tile * Grouped::kTokens + thread, page = in.page_of(segment, token);
      tile_free[ring.slot].wait(ring.lap ^ 1);
#pragma unroll 2
      for (int first = 0; first < Grouped::kRows; first += kWarpgroup / 8) {
        in.copy_query(tiles[ring.slot], batch, segment, first + thread / 8);
      }
      tile_full[ring.slot].arrive_after_copies();
      hand_over(ring);

#pragma unroll 1
      for (int tile = segment.first_tile; tile < segment.end_tile; ++tile, token += Grouped::kTokens) {
        const int next_page = in.page_of(segment, token + Grouped::kTokens);
        const u64 policy = l2_policy(batch.row_tiles(segment.size) == 1);
        const auto fill = [&](const Array<const T>& cache, const TensorMap& map) {
          tile_free[ring.slot].wait(ring.lap ^ 1);
          if (by_tma(in, segment, tile)) return load_boxes(ring.slot, in, map, segment.kv_head, token, page, policy);
          in.template copy_tokens<kWarp>(tiles[ring.slot], cache, segment.kv_head, token, page, policy);
          tile_full[ring.slot].arrive_after_copies();
        };
        fill(in.cache, keys);
#pragma unroll 1
        for (int i = 0; i < kWindows && tile >= segment.first_masked_tile(); ++i) {
          visible[ring.slot][i][thread] = in.sees(batch, segment, thread, kWindows * tile + i);
        }
        hand_over(ring);
        fill(in.values, values);
        hand_over(ring);
        page = next_page;
      }
    });
    wait_for_copies();
  }

  __device__ void attend(const Batch<Grouped>& batch, const GqaInputs<T>& in, const Outputs<Grouped, T>& out,
                         int side) {
    Ring ring;
    if (side == 1) pass_turn(side);
    part.for_each_segment(batch, [&](const Segment<Grouped>& segment) {
      Rows rows;
      // Beside other row tiles of its head, side 1 works even with no row in use. Otherwise this block would run ahead
      // of theirs by more than L2 holds, and the tokens would come from DRAM twice.
      const bool alone = segment.first_row == 0 && segment.live_rows <= kSideRows;
      if (!segment.empty() && alone && side == 1) {
        let_pass(ring, 1 + 2 * (segment.end_tile - segment.first_tile));
      } else if (!segment.empty()) {
        const u32 queries = take(ring);
        rows.take_queries(tiles[queries]);
        fence_async_proxy();
        tile_free[queries].arrive();

        int tile = segment.first_tile;
        u32 keys = multiply<false, true>(ring, rows, side, alone, !by_tma(in, segment, tile));
#pragma unroll 1
        while (true) {
          if (tile >= segment.first_masked_tile()) hide_unseen(keys, rows);
          tile_free[keys].arrive();
          rows.weigh(in.scale_log2);
          if (++tile == segment.end_tile) break;
          keys = multiply<true, true>(ring, rows, side, alone, !by_tma(in, segment, tile));
        }
        multiply<true, false>(ring, rows, side, alone, !by_tma(in, segment, tile - 1));
      }
      rows.store(batch, out, segment);
    });
    if (side == 0) take_turn(side);  // the last one that side 1 passed on
  }

 private:
  __device__ static void take_turn(int side) { sync_some<2 * kWarpgroup>(1 + side); }
  __device__ static void pass_turn(int side) { arrive_some<2 * kWarpgroup>(2 - side); }

  // TMA can't leave rows out. A tile that it doesn't take is gathered row by row, and so are all that follow one.
  __device__ static bool by_tma(const GqaInputs<T>& in, const Segment<Grouped>& segment, int tile) {
    return (tile + 1) * Grouped::kTokens <= segment.tokens && in.page_shift >= kLeastTmaShift;
  }

  // A loader thread's own arrival, after it has started its copies and written any mask.
  __device__ void hand_over(Ring& ring) {
    tile_full[ring.slot].arrive();
    ring.advance();
  }

  __device__ void load_boxes(u32 slot, const GqaInputs<T>& in, const TensorMap& map, int kv_head, int token, int page,
                             u64 policy) {
    Barrier& full = tile_full[slot];
    if (lane_id() == 0) full.arrive_and_expect(kWarp * kWidth * sizeof(T));
#pragma unroll 1
    for (int first = 0; first < kWarp; first += 1 << in.page_shift) {
      const int its_page = __shfl_sync(kAllLanes, page, first);
      if (lane_id() != 0) continue;
      const u32 to = tiles[slot].address((token + first) % Grouped::kTokens, 0);
#pragma unroll
      for (int chunk = 0; chunk < Head::kChunks; ++chunk) {
        map.load(to + chunk * Head::kChunkBytes, 64 * chunk, in.offset_in_page(token + first), kv_head, its_page, full,
                 policy);
      }
    }
    full.arrive_if(lane_id() != 0);
  }

  // The next tile's slot, once it is full.
  __device__ u32 take(Ring& ring) {
    const u32 slot = ring.slot;
    tile_full[slot].wait(ring.lap);
    ring.advance();
    return slot;
  }

  // For side 1, while side 0 is alone.
  __device__ void let_pass(Ring& ring, int count) {
#pragma unroll 1
    for (; count > 0; --count) tile_free[take(ring)].arrive();
  }

  // One turn: adds the values of the tile that was last weighed, and scores the next. A side that is `alone` needn't
  // wait for its turn. `gathered` says whether the later of the two tiles came by cp.async. Returns the keys' slot,
  // still held.
  template <bool kAdds, bool kScores>
  __device__ u32 multiply(Ring& ring, Rows& rows, int side, bool alone, bool gathered) {
    const u32 value_slot = kAdds ? take(ring) : 0, key_slot = kScores ? take(ring) : 0;
    if (gathered) fence_async_proxy();
    const Operand keys(tiles[key_slot].address(0, 0), 16, Head::kGroupBytes, true);
    const Operand values(tiles[value_slot].address(0, 0), Head::kChunkBytes, Head::kGroupBytes, true);
    if (!alone) take_turn(side);
    if constexpr (kAdds) pin(rows.sum);
    if constexpr (kScores) pin(rows.scores);
    wgmma_begin();
#pragma unroll
    for (int k = 0; kScores && k < Rows::kQuerySteps; ++k) {
      wgmma_a_bt(T{}, rows.scores, rows.queries[k], keys.at(k / 4 * Head::kChunkBytes + k % 4 * 32), k > 0);
    }
#pragma unroll
    for (int k = 0; kAdds && k < Rows::kValueSteps; ++k) {
      wgmma_a_b(T{}, rows.sum, rows.weights[k], values.at(2 * k * Head::kGroupBytes));
    }
    wgmma_commit();
    if (!alone) pass_turn(side);
    wgmma_wait();
    if constexpr (kAdds) pin(rows.sum), tile_free[value_slot].arrive();
    if constexpr (kScores) pin(rows.scores);
    return key_slot;
  }

  __device__ void hide_unseen(u32 slot, Rows& rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = rows.row(half);
#pragma unroll
      for (int i = 0; i < kWindows; ++i) rows.hide(half, i, visible[slot][i][row]);
    }
  }
};

template <class T, int kWidth, int kSharedBytes>
__global__ void __launch_bounds__(HopperGqa<T, kWidth>::kThreads, 1)
    sm90_gqa(const __grid_constant__ Batch<Grouped> batch, const __grid_constant__ GqaInputs<T> in,
             const __grid_constant__ Outputs<Grouped, T> out, Indices plan, const __grid_constant__ TensorMap keys,
             const __grid_constant__ TensorMap values) {
  constexpr int kLoaderRegisters = 40, kSideRegisters = 232;  // all that the block starts with, at 168 a thread
  auto& block = shared_memory<HopperGqa<T, kWidth>, kSharedBytes>();
  block.init();
  if (threadIdx.x == 2 * kWarpgroup && in.page_shift >= kLeastTmaShift) keys.prefetch(), values.prefetch();
  pdl_wait();
  pdl_trigger();
  block.part.load(batch, plan, out.cuts.data);

  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 2) {
    shrink_registers<kLoaderRegisters>();
    block.load(batch, in, keys, values);
  } else {
    grow_registers<kSideRegisters>();
    block.attend(batch, in, out, warpgroup);
  }
}

}  // namespace rtkernels::attention
