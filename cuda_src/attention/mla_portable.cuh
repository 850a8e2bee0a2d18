// tree_mla_attention for sm_80 and later, on mma.sync and cp.async, in under 99 KB of shared memory.
//
//   in      q [B, nodes, heads, 576], cache [pages, page size, 576] whose first 512 columns are the values too
//   out     o [B, nodes, heads, 512] and lse, for whole units; partial results for merge_splits otherwise
//   launch  (band, parts) blocks of 256 threads, one an SM
//   bad     a token beyond the table is hidden, and one on a page outside the cache reads as zeros
//   PDL     touches no global memory before its wait
//
// Eight warps share a row tile: four *teams* of 16 rows, by two *sides*. A side holds 256 columns of the output and
// half of the queries' 576, both in registers. So each side finds half of every score, the two add their halves through
// shared memory, and both run the same softmax. The next tile is copied while this one is used.
#pragma once

#include <rtkernels/pdl.cuh>

#include "outputs.cuh"
#include "tiles.cuh"

namespace rtkernels::attention {

template <class T>
struct PortableMla {
  static constexpr int kThreads = 256, kWarps = kThreads / kWarp;
  // In 16-byte pieces: a side's columns, and where RoPE's begin.
  static constexpr int kSidePieces = 32, kRopePiece = 64;
  using Latents = Tile<Latent, 576>;

  Latents tiles[2];
  uint4 rope_queries[kWarps][2][kWarp];  // a side's last 32 columns, for which registers don't suffice
  float4 half_scores[kWarps][4][kWarp];
  u32 visible[Latent::kRows];
  SharedWalk<Latent> walk;

  __device__ void attend(const Batch<Latent>& batch, const Inputs<Latent, T>& in, const Outputs<Latent, T>& out) {
    const Segment<Latent>& segment = walk.current;
    float sum[128] = {};
    OnlineSoftmax softmax;
    if (!segment.empty()) {
      const auto token = [](int tile) { return tile * Latent::kTokens + int(threadIdx.x / 8); };
      int page = in.page_of(segment, token(segment.first_tile));
      u32 queries[16][4];
      load_queries(batch, in, queries);
      in.copy_token(tiles[segment.first_tile % 2], token(segment.first_tile), page);
      page = in.page_of(segment, token(segment.first_tile + 1));

#pragma unroll 1
      for (int tile = segment.first_tile; tile < segment.end_tile; ++tile) {
        wait_for_copies();
        __syncthreads();
        // Each scheduler has two warps. One starts its copies before the scores and one after, so they overlap.
        const auto copy_next = [&] {
          if (tile + 1 < segment.end_tile) in.copy_token(tiles[~tile & 1], token(tile + 1), page);
        };
        if (team() < 2) copy_next();
        const bool masked = tile >= segment.first_masked_tile();
        if (const u32 thread = unhoisted(threadIdx.x); masked && thread % 4 == 0) {
          visible[thread / 4] = in.visible(batch, segment, thread / 4, tile);  // its team syncs in score()
        }

        Scores<Latent> scores = {};
        score(tiles[tile & 1], queries, scores);
        if (team() >= 2) copy_next();
        if (masked) {
#pragma unroll
          for (int half = 0; half < 2; ++half)
            hide_scores(scores, half, visible[16 * team() + unhoisted(fragment_row(half))]);
        }
        u32 weights[2][4];
        float rescale[2];
        softmax.raise_peaks(scores, in.scale_log2, rescale);
        softmax.weigh<T>(scores, in.scale_log2, weights);
        rescale_rows(sum, rescale);
        page = in.page_of(segment, token(tile + 2));
        add_values(tiles[tile & 1], weights, sum);
      }
    }
    store(batch, out, softmax, sum);
  }

 private:
  __device__ static int team() { return warp_id() / 2; }
  __device__ static int side() { return warp_id() % 2; }

  // The 64 queries pass through the two tiles on their way into registers.
  __device__ void load_queries(const Batch<Latent>& batch, const Inputs<Latent, T>& in, u32 (&queries)[16][4]) {
    const u32 thread = unhoisted(threadIdx.x);
#pragma unroll
    for (int i = 0; i < 2; ++i) in.copy_query(tiles[i], batch, walk.current, i * Latent::kTokens + thread / 8);
    wait_for_copies();
    __syncthreads();
    const u32 row = tiles[team() / 2].address(team() % 2 * 16 + thread % 16, thread / 16 % 2);
#pragma unroll
    for (int k = 0; k < 16; ++k)
      load_matrices(queries[k], Latents::along(Latents::along(row, side() * kSidePieces), 2 * k));
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      u32 rope[4];
      load_matrices(rope, Latents::along(row, kRopePiece + 4 * side() + 2 * k));
      rope_queries[warp_id()][k][lane_id()] = {rope[0], rope[1], rope[2], rope[3]};
    }
    __syncthreads();
  }

  __device__ void score(const Latents& keys, const u32 (&queries)[16][4], Scores<Latent>& scores) {
    const u32 lane = unhoisted(lane_id()), row = keys.address(lane % 8, lane / 8);
    const auto add_32_columns = [&](u32 at, const u32(&first)[4], const u32(&second)[4]) {
#pragma unroll
      for (int j = 0; j < 4; j += 2) {  // two at a time, so that no product waits for the one before
        u32 b[4], c[4];
        load_matrices(b, at + j * Latents::kGroupBytes);
        load_matrices(c, at + (j + 1) * Latents::kGroupBytes);
        mma(T{}, scores + 4 * j, first, b[0], b[1]);
        mma(T{}, scores + 4 * j + 4, first, c[0], c[1]);
        mma(T{}, scores + 4 * j, second, b[2], b[3]);
        mma(T{}, scores + 4 * j + 4, second, c[2], c[3]);
      }
    };
    const uint4 r0 = rope_queries[warp_id()][0][lane_id()], r1 = rope_queries[warp_id()][1][lane_id()];
    add_32_columns(Latents::along(row, kRopePiece + 4 * side()), {r0.x, r0.y, r0.z, r0.w}, {r1.x, r1.y, r1.z, r1.w});
#pragma unroll
    for (int k = 0; k < 16; k += 2) {
      add_32_columns(Latents::along(Latents::along(row, side() * kSidePieces), 2 * k), queries[k], queries[k + 1]);
    }

#pragma unroll
    for (int j = 0; j < 4; ++j) {
      half_scores[warp_id()][j][lane_id()] = {scores[4 * j], scores[4 * j + 1], scores[4 * j + 2], scores[4 * j + 3]};
    }
    sync_some<2 * kWarp>(1 + team());
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float4 other = half_scores[warp_id() ^ 1][j][lane_id()];
      scores[4 * j] += other.x, scores[4 * j + 1] += other.y, scores[4 * j + 2] += other.z,
          scores[4 * j + 3] += other.w;
    }
  }

  __device__ static void add_values(const Latents& values, const u32 (&weights)[2][4], float (&sum)[128]) {
    const u32 lane = unhoisted(lane_id());
    const u32 row = Latents::along(values.address(lane % 16, lane / 16), side() * kSidePieces);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
#pragma unroll
      for (int j = 0; j < 32; j += 2) {
        u32 b[4];
        load_matrices_transposed(b, Latents::along(row, j) + 2 * k * Latents::kGroupBytes);
        mma(T{}, sum + 4 * j, weights[k], b[0], b[1]);
        mma(T{}, sum + 4 * j + 4, weights[k], b[2], b[3]);
      }
    }
  }

  __device__ void store(const Batch<Latent>& batch, const Outputs<Latent, T>& out, const OnlineSoftmax& softmax,
                        const float (&sum)[128]) {
    const Segment<Latent>& segment = walk.current;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * team() + unhoisted(fragment_row(half));
      const auto [inverse, log2_sum] = softmax.total(half, row < segment.live_rows);
      if (side() == 0) out.store_log2_sum(batch, segment, row, log2_sum);
      out.store_rows(batch, segment, row, side(), sum, half, inverse);
    }
  }
};

template <class T, int kSharedBytes>
__global__ void __launch_bounds__(PortableMla<T>::kThreads, 1)
    mla_portable(const __grid_constant__ Batch<Latent> batch, const __grid_constant__ Inputs<Latent, T> in,
                 const __grid_constant__ Outputs<Latent, T> out, Indices plan) {
  auto& block = shared_memory<PortableMla<T>, kSharedBytes>();
  pdl_wait();
  pdl_trigger();
  block.walk.start(batch, plan, out.cuts.data);
  while (block.walk.advance(batch)) block.attend(batch, in, out);
}

}  // namespace rtkernels::attention
