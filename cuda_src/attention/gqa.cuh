// What the grouped-query kernels share. In each, warp w holds rows 16 w to 16 w + 15 of the row tile: their scores,
// their weights and their output, all in registers.
#pragma once

#include "problem.cuh"

namespace rtkernels::attention {

// A warp's 16 rows, over one segment.
template <class C>
struct GqaRows {
  static constexpr int kQuerySteps = C::kWidth / 16, kValueSteps = C::kTileTokens / 16;  // products in q k^T; in p v
  static constexpr int kMaskWords = C::kTileTokens / 32;

  using Queries = u32[kQuerySteps][4];

  float scores[C::kTileTokens / 2];
  u32 weights[kValueSteps][4];
  float sum[C::kWidth / 2] = {};
  OnlineSoftmax<typename C::Math> softmax;
  u32 fp8_units = 0;  // of this lane's two rows. They are powers of two, so they fit one register as bf16.

  // This lane's row of the row tile.
  __device__ static int row(int half) { return unhoisted(16 * warp_id() + fragment_row(half)); }

  // Once the queries have landed in `tile`.
  __device__ void prepare_queries(const Problem<C>& problem, Tile<C, C::kRows>& tile) {
    if constexpr (C::kFp8) {
      const typename C::T type = {};
      const float upper = tile.query_to_fp16(type, row(0)), lower = tile.query_to_fp16(type, row(1));
      fp8_units = bf16::pack(upper, lower);
      __syncwarp();
    }
  }

  __device__ static void take_queries(const Tile<C, C::kRows>& tile, Queries& queries) {
    const u32 thread = unhoisted(threadIdx.x), row = tile.address(thread / kWarp * 16 + thread % 16, thread / 16 % 2);
#pragma unroll
    for (int k = 0; k < kQuerySteps; ++k) load_matrices(queries[k], tile.along(row, 2 * k));
  }

  // The steps from a tile's products q k^T to its weights, in their order.
  __device__ void cap(const Problem<C>& problem) { problem.transform.cap(scores, scales(problem)); }

  __device__ void hide(int half, int word, u32 visible) { hide_scores(scores + 16 * word, half, visible); }

  // Gives the weights of the first `steps` products with the values. `sum` must hold all earlier tiles.
  __device__ void weigh(const Problem<C>& problem, int steps = kValueSteps) {
    const RowPair gain = softmax.raise_peaks(scores, to_logits(problem), [&](RowPair by) { rescale_rows(sum, by); });
    softmax.weigh(scores, gain, weights, 0, steps);
  }

  __device__ void weigh_rest(const Problem<C>& problem, int done) {
    softmax.weigh(scores, softmax.gains(to_logits(problem)), weights, done);
  }

  __device__ RowTotal total(const Problem<C>& problem, int half, bool live) const {
    return softmax.template total<typename C::T>(half, to_logits(problem), live);
  }

  __device__ void store(const Problem<C>& problem, int half, const RowEnd& row, bool whole) const {
    problem.out.store_rows(row.target, whole, 0, sum, half,
                           problem.finish_row(row, whole, softmax, to_logits(problem), half));
  }

 private:
  __device__ RowPair scales(const Problem<C>& problem) const {
    if constexpr (!C::kFp8) return {{problem.transform.scale, problem.transform.scale}};
    const u32 units = unhoisted(fp8_units);
    return problem.transform.scales({{bf16::low(units), bf16::high(units)}});
  }

  __device__ RowPair to_logits(const Problem<C>& problem) const { return problem.transform.to_logits(scales(problem)); }
};

}  // namespace rtkernels::attention
