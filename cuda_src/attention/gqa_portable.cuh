// tree_attention for sm_80 and later, on mma.sync and cp.async, in under 99 KB of shared memory.
//
//   in      q [B, nodes, heads, kWidth]; keys and values [pages, page size, KV heads, kWidth]
//   out     o, shaped like q, and lse, for whole units; partial results for merge_splits otherwise
//   launch  (band, parts) blocks of 256 threads, one an SM
//   bad     a token beyond the table is hidden, and one on a page outside the cache reads as zeros
//   PDL     touches no global memory before its wait
//
// A segment is a stream of tiles: its queries, and then keys and values in turn. While one is used, the next two are
// copied. A warp with no row in use only helps to copy.
#pragma once

#include <rtkernels/pdl.cuh>

#include "gqa.cuh"

namespace rtkernels::attention {

template <class T, int kWidth>
struct PortableGqa {
  static constexpr int kThreads = 256, kStages = 3;
  // Of the products with the values, only so many get their weights beforehand. The other weights overlap them.
  static constexpr int kEarlySteps = 2;
  using Head = Tile<Grouped, kWidth>;
  using Rows = GqaRows<T, kWidth>;

  Head tiles[kStages];
  SharedWalk<Grouped> walk;

  __device__ void attend(const Batch<Grouped>& batch, const GqaInputs<T>& in, const Outputs<Grouped, T>& out) {
    const Segment<Grouped>& segment = walk.current;
    Rows rows;
    if (!segment.empty()) {
      int page = in.page_of(segment, token(segment.first_tile)), slot = 0;
      const auto copy = [&](int to, const Array<const T>& from, int tile) {
        if (tile < segment.end_tile) in.template copy_tokens<16>(tiles[to], from, segment.kv_head, token(tile), page);
        end_copy_group();
      };
      // Waits for a tile's keys or values, and starts the copy of the next tile's.
      const auto take = [&](const Array<const T>& from, int tile) -> const Head& {
        wait_for_copy_groups<1>();
        __syncthreads();
        copy(slot, from, tile + 1);
        slot = slot == kStages - 1 ? 0 : slot + 1;
        return tiles[slot];
      };

#pragma unroll
      for (int first = 0; first < Grouped::kRows; first += kThreads / 8) {
        in.copy_query(tiles[0], batch, segment, first + unhoisted(threadIdx.x) / 8);
      }
      end_copy_group();
      copy(1, in.cache, segment.first_tile);
      copy(2, in.values, segment.first_tile);
      page = in.page_of(segment, token(segment.first_tile + 1));
      wait_for_copy_groups<2>();
      __syncthreads();
      rows.take_queries(tiles[0]);

      const bool live = __ballot_sync(kAllLanes, 16 * warp_id() < segment.live_rows);  // a vote is known to be uniform
#pragma unroll 1
      for (int tile = segment.first_tile; tile < segment.end_tile; ++tile) {
        const Head& keys = take(in.cache, tile);
        if (live) {
          score(keys, rows);
          if (tile >= segment.first_masked_tile()) hide_unseen(batch, in, tile, rows);
          rows.weigh(in.scale_log2, kEarlySteps);
        }
        const Head& values = take(in.values, tile);
        page = in.page_of(segment, token(tile + 2));
        if (live) {
          rows.weigh_rest(in.scale_log2, kEarlySteps);
          add_values(values, rows);
        }
      }
    }
    rows.store(batch, out, segment);
  }

 private:
  // The one whose page this lane looks up. A warp copies 16 tokens of each tile.
  __device__ static int token(int tile) {
    const u32 thread = unhoisted(threadIdx.x);
    return tile * Grouped::kTokens + thread / kWarp * 16 + thread % 16;
  }

  __device__ static void score(const Head& keys, Rows& rows) {
    const u32 lane = unhoisted(lane_id()), row = keys.address(lane % 8, lane / 8);
#pragma unroll
    for (float& value : rows.scores) value = 0;
#pragma unroll
    for (int j = 0; j < Head::kGroups; j += 2) {  // two at a time, so that no product waits for the one before
#pragma unroll
      for (int k = 0; k < Rows::kQuerySteps; k += 2) {
        u32 b[4], c[4];
        load_matrices(b, Head::along(row, 2 * k) + j * Head::kGroupBytes);
        load_matrices(c, Head::along(row, 2 * k) + (j + 1) * Head::kGroupBytes);
        mma(T{}, rows.scores + 4 * j, rows.queries[k], b[0], b[1]);
        mma(T{}, rows.scores + 4 * j + 4, rows.queries[k], c[0], c[1]);
        mma(T{}, rows.scores + 4 * j, rows.queries[k + 1], b[2], b[3]);
        mma(T{}, rows.scores + 4 * j + 4, rows.queries[k + 1], c[2], c[3]);
      }
    }
  }

  // Each of a row's four lanes looks up one window, and they share them.
  __device__ void hide_unseen(const Batch<Grouped>& batch, const GqaInputs<T>& in, int tile, Rows& rows) const {
    static_assert(GqaInputs<T>::kWindows == 4);
    const int window = 4 * tile + lane_id() % 4;
    const u32 mine[2] = {in.sees(batch, walk.current, rows.row(0), window),
                         in.sees(batch, walk.current, rows.row(1), window)};
#pragma unroll
    for (int i = 0; i < 8; ++i) rows.hide(i / 4, i % 4, __shfl_sync(kAllLanes, mine[i / 4], i % 4, 4));
  }

  __device__ static void add_values(const Head& values, Rows& rows) {
    const u32 lane = unhoisted(lane_id()), row = values.address(lane % 16, lane / 16);
#pragma unroll
    for (int k = 0; k < Rows::kValueSteps; ++k) {
#pragma unroll
      for (int j = 0; j < kWidth / 8; j += 2) {
        u32 b[4];
        load_matrices_transposed(b, Head::along(row, j) + 2 * k * Head::kGroupBytes);
        mma(T{}, rows.sum + 4 * j, rows.weights[k], b[0], b[1]);
        mma(T{}, rows.sum + 4 * j + 4, rows.weights[k], b[2], b[3]);
      }
    }
  }
};

template <class T, int kWidth, int kSharedBytes>
__global__ void __launch_bounds__(PortableGqa<T, kWidth>::kThreads, 1)
    gqa_portable(const __grid_constant__ Batch<Grouped> batch, const __grid_constant__ GqaInputs<T> in,
                 const __grid_constant__ Outputs<Grouped, T> out, Indices plan) {
  auto& block = shared_memory<PortableGqa<T, kWidth>, kSharedBytes>();
  pdl_wait();
  pdl_trigger();
  block.walk.start(batch, plan, out.cuts.data);
  while (block.walk.advance(batch)) block.attend(batch, in, out);
}

}  // namespace rtkernels::attention
