// What the two grouped-query kernels share. In both, warp w holds rows 16 w to 16 w + 15 of the row tile: their
// queries, their scores and their output, all in registers. Queries, keys and values pass through one ring of tiles.
#pragma once

#include "outputs.cuh"
#include "tiles.cuh"

namespace rtkernels::attention {

template <class T>
struct GqaInputs : Inputs<Grouped, T> {
  Array<const T> values;  // shaped like the keys

  // Starts the copy of a warp's kCount tokens of one head. Lane l names the token l % kCount of them, and its page.
  template <int kCount, int kWidth, class... Policy>
  __device__ void copy_tokens(Tile<Grouped, kWidth>& tile, const Array<const T>& from, int kv_head, int token, int page,
                              Policy... policy) const {
    const bool present = u32(page) < this->pages;
    const u64 mine = u64(from.at(present ? u32(page) : 0, u32(this->offset_in_page(token)), u32(kv_head)));
    const u32 all_present = __ballot_sync(kAllLanes, present);
#pragma unroll 2
    for (int first = 0; first < kCount; first += 4) {
      const int lane = first + unhoisted(lane_id()) / 8;
      const void* source = reinterpret_cast<const void*>(__shfl_sync(kAllLanes, mine, lane));
      tile.copy_row((token & -kCount) + lane, source, all_present >> lane & 1, policy...);
    }
  }

  // `visible`, for any window. A tile has kWindows.
  static constexpr int kWindows = Grouped::kTokens / 32;

  __device__ u32 sees(const Batch<Grouped>& batch, const Segment<Grouped>& segment, int row, int window) const {
    if (window < segment.prefix / 32) return ~0u;
    return 32 * window < segment.tokens ? this->visible(batch, segment, row, window) : 0;
  }
};

// A warp's 16 rows, over one segment.
template <class T, int kWidth>
struct GqaRows {
  static constexpr int kQuerySteps = kWidth / 16, kValueSteps = Grouped::kTokens / 16;

  u32 queries[kQuerySteps][4];
  Scores<Grouped> scores;
  u32 weights[kValueSteps][4];
  float sum[kWidth / 2] = {};
  OnlineSoftmax softmax;

  __device__ void take_queries(const Tile<Grouped, kWidth>& tile) {
    const u32 thread = unhoisted(threadIdx.x), row = tile.address(thread / kWarp * 16 + thread % 16, thread / 16 % 2);
#pragma unroll
    for (int k = 0; k < kQuerySteps; ++k) load_matrices(queries[k], tile.along(row, 2 * k));
  }

  // This lane's row of the row tile.
  __device__ static int row(int half) { return unhoisted(16 * warp_id() + fragment_row(half)); }

  __device__ void hide(int half, int window, u32 visible) { hide_scores(scores + 16 * window, half, visible); }

  // From a tile's scores to the weights of its first `steps` products. `sum` must hold all earlier tiles.
  __device__ void weigh(float scale_log2, int steps = kValueSteps) {
    float rescale[2];
    softmax.raise_peaks(scores, scale_log2, rescale);
    rescale_rows(sum, rescale);
    softmax.weigh<T>(scores, scale_log2, weights, 0, steps);
  }

  __device__ void weigh_rest(float scale_log2, int done) { softmax.weigh<T>(scores, scale_log2, weights, done); }

  __device__ void store(const Batch<Grouped>& batch, const Outputs<Grouped, T>& out,
                        const Segment<Grouped>& segment) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [inverse, log2_sum] = softmax.total(half, row(half) < segment.live_rows);
      out.store_log2_sum(batch, segment, row(half), log2_sum);
      out.store_rows(batch, segment, row(half), 0, sum, half, inverse);
    }
  }
};

}  // namespace rtkernels::attention
