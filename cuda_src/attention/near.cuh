// Exact attention: a row's bits depend only on its query and the text that it sees, however that text is stored.
//
//   in      as gqa_portable.cuh or wide_portable.cuh, and the partial results that one of those left of the far tokens
//   out     o and lse
//   launch  (row groups x spans x ranks, KV heads, requests) blocks. A row group is `group_rows` rows of a KV head, 16
//           at most. On Hopper, a cluster of 2^rank_bits blocks may share its warps' work, which changes no bit
//   order   fixed by positions alone, for nodes up to kMaxDepth deep
//   bad     as theirs, but that a near token changes no bit of a row that doesn't see it, whatever it holds
//   PDL     before its wait it reads the prefix's length and its pages, only to have L2 fetch those tokens
//
// Each warp has its own copies and its own softmax, and the warps meet only to merge. passes.cuh says which tokens each
// takes. Only 16 rows share a token here, so the kernel is given just the *near* ones: mask.cuh says where they begin.
#pragma once

#include <rtkernels/pdl.cuh>

#include "../common/sm90.cuh"
#include "../kv/streaming.cuh"
#include "merged.cuh"
#include "passes.cuh"

namespace rtkernels::attention {

template <class C>
struct Near {
  using Tokens = Tile<C, C::kTileTokens>;
  using Math = typename C::Math;
  using Cache = typename C::Cache;
  using Rows = RowGroup<C>;
  using Scores = float[C::kTileTokens / 2];
  using Weights = u32[C::kTileTokens / 16][4];

  static constexpr int kWarps = C::kThreads / kWarp, kRows = 16;
  static constexpr int kColumns = C::kWidth < kSpan ? C::kWidth : kSpan, kPieces = kColumns / 8;
  static constexpr int kValues = C::kStages - 1;   // which of a warp's tiles has them. MLA's are its keys
  static constexpr int kMostHeadsToPrefetch = 32;  // more would push each other out of L2
  static_assert(C::kTileTokens <= kWarp && kValues == C::Tiling::kGrouped);

  struct Result {
    uint4 fractions[kRows][kPieces + 4];  // so that two rows' pieces lie in different banks
    PartialRow totals[kRows];
  };

  union Warp {
    Tokens tiles[C::kStages];
    Result result;  // of its old tiles
  };

  Warp warps[kWarps];
  Tile<C, kRows> queries;
  uint4 recent[Rows::kRecent ? Rows::kRecent * sizeof(Result) / 16 : 1];  // Results: of each row's last tile, and back
  float fp8_units[kRows];

  // What it reads may be stale, so that bypasses L1, and is trusted no further than a prefetch.
  __device__ static void prefetch_tokens(const Problem<C>& problem, const Rows& rows) {
    if (gridDim.y * gridDim.z > kMostHeadsToPrefetch) return;
    const auto& batch = problem.batch;
    const int prefix = clamp(batch.prefix_lens.peek(rows.request, 0), 0, batch.capacity);  // lint: allow
    const int first = max(batch.mask.window_start(prefix), batch.mask.far_end(prefix, 0));
#pragma unroll 1
    for (int token = first + threadIdx.x * gridDim.x + blockIdx.x; token < prefix; token += C::kThreads * gridDim.x) {
      const u32 page = problem.block_table.peek(rows.request, token >> problem.page_shift);  // lint: allow
#pragma unroll
      for (int column = 0; page < problem.pages && column < C::kWidth; column += 128 / sizeof(Cache)) {
        kv::prefetch_to_l2(problem.keys.at(page, problem.offset_in_page(token), rows.kv_head) + column);
        if (kValues) kv::prefetch_to_l2(problem.values.at(page, problem.offset_in_page(token), rows.kv_head) + column);
      }
    }
  }

  __device__ void attend(const Problem<C>& problem, Rows& rows) {
    // 1. Start the copies of the queries and of each warp's first pass.
    if (this_warp() == kWarps - 1) {
      const int row = min(lane_id() % kRows, rows.count - 1);
      const auto* query = problem.q.at(rows.request, rows.node(problem.batch, row), rows.head(problem.batch, row));
      queries.template copy_rows<kRows>(0, query, true, problem.columns());
    }
    end_copy_group();
    rows.look(problem.batch);
    Pass<C> pass(problem, rows);
#pragma unroll
    for (int stage = 0; stage < C::kStages; ++stage) fetch(problem, rows, pass, stage);
    wait_for_copy_groups<C::kStages>();
    if (C::kFp8 && this_warp() == kWarps - 1) {
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float unit = queries.query_to_fp16(typename C::T{}, fragment_row(half));
        if (lane_id() % 4 == 0) fp8_units[fragment_row(half)] = unit;
      }
    }
    __syncthreads();

    // 2. As soon as a pass is done with its keys, or its values, the next one's take their place.
    OnlineSoftmax<Math> softmax;
    float sum[kColumns / 2] = {};
#pragma unroll 1
    while (pass.nodes) {
      const u32 nodes = pass.nodes, visible = pass.visible;
      const int recent_tile = pass.is_recent() ? pass.tile : -1;
      pass.advance(problem, rows);

      Scores scores = {};
      score(take(0), scores);
      if (kValues) fetch(problem, rows, pass, 0);
      problem.transform.cap(scores, scales(problem));
      const auto takes_part = [&](int half) -> bool { return nodes >> rows.owner(problem.batch, own_row(half)) & 1; };
      if (nodes != rows.in_use() || visible != pass.kWholeTile) {
#pragma unroll
        for (int half = 0; half < 2; ++half) hide_scores<C::kTileTokens>(scores, half, takes_part(half) ? visible : 0);
      }
      Weights weights;
      const RowPair gain = softmax.raise_peaks(scores, to_logits(problem), [&](RowPair by) { rescale_rows(sum, by); });
      softmax.weigh(scores, gain, weights);

      Tokens& values = kValues ? take(kValues) : mine().tiles[0];
      if (recent_tile < 0 && nodes != rows.in_use() && clear_unless_finite(values)) {
#pragma unroll
        for (int half = 0; half < 2; ++half) softmax.spoil(half, takes_part(half));
      }
      add_values(values, weights, rows.span(), sum);
      fetch(problem, rows, pass, kValues);

      // 3. A recent tile's result is put away at once.
      if (recent_tile < 0) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int end_tile = __shfl_sync(kAllLanes, rows.end_tile(), rows.owner(problem.batch, own_row(half)));
        const bool stores = takes_part(half);
        store(problem, reinterpret_cast<Result*>(recent)[stores ? end_tile - 1 - recent_tile : 0], softmax, sum, half,
              stores);
      }
      softmax = {};
#pragma unroll
      for (float& value : sum) value = 0;
    }

    // 4. That of the warp's old tiles takes their place.
#pragma unroll
    for (int half = 0; half < 2; ++half) store(problem, mine().result, softmax, sum, half, true);
  }

  // Each warp of a cluster's first block fetches the result of its counterpart, in the block that had those tiles.
  __device__ void collect(const Rows& rows) {
    sync_cluster();
    if (const int rank = this_warp() & rows.last_rank(); rank && rows.rank() == 0) {
      const auto fetch = [&](void* pieces, int count) {
#pragma unroll 4
        for (int i = lane_id(); i < count; i += kWarp) {
          float4* piece = static_cast<float4*>(pieces) + i;
          *piece = load_from_block(rank, shared_address(piece));
        }
      };
      fetch(mine().result.totals, rows.count), fetch(mine().result.fractions, rows.count * (kPieces + 4));
    }
    leave_cluster();
  }

  // A thread takes 8 columns of a row. It adds the far tokens' strands, the warps' results, and the recent tiles'.
  __device__ void merge(const Problem<C>& problem, const Rows& rows) const {
    const auto& batch = problem.batch;
    const auto& out = problem.out;
    const u32 see_far = __ballot_sync(kAllLanes, rows.sees_far(batch));
    const u32 in_use = rows.in_use();
    const int piece = threadIdx.x % kPieces, strands = see_far ? 1 << batch.strand_bits() : 0;
#pragma unroll 1
    for (int first = this_warp() * kWarp / kPieces; first < rows.count; first += C::kThreads / kPieces) {
      const int row = first + lane_id() / kPieces, owner = rows.owner(batch, row);
      Merged merged;
      const auto add = [&](int count, const Result& from, int bytes_apart) {
        merged.add(count, 0, from.totals + row, bytes_apart / 16, from.fractions[row] + piece, bytes_apart / 16);
      };
#pragma unroll 1
      for (int strand = 0; strand < strands; strand += Merged::kAtOnce) {
        const RowTarget from = out.strand_target(batch, rows, strand, row);
        merged.add(see_far >> owner & 1 ? strands - strand : 0, rows.span(), reinterpret_cast<PartialRow*>(from.totals),
                   out.partial_rows.stride[0] / 4, static_cast<uint4*>(from.values) + rows.span() * kPieces + piece,
                   out.fractions.stride[0] / 8);
      }
#pragma unroll
      for (int warp = 0; warp < kWarps; warp += Merged::kAtOnce) add(kWarps - warp, warps[warp].result, sizeof(Warp));
      if constexpr (Rows::kRecent > 0) {
        const int count = min(__shfl_sync(kAllLanes, rows.tiles(), owner), Rows::kRecent);
        add(count, *reinterpret_cast<const Result*>(recent), sizeof(Result));
      }

      RowTotal total = {{-infinity(), 0}, 0};
      if (in_use >> owner & 1 && merged.denominator.sum != 0)
        total = {merged.denominator, __fdividef(1, merged.denominator.sum)};
      if (C::Tiling::kGrouped && problem.sinks.data && in_use >> owner & 1)
        total.add_sink(*problem.sinks.at(rows.head(batch, row)) * kLog2E);
      const RowTarget to = row < rows.count ? out.final_target(batch, rows, row) : RowTarget{};
      const uint4 adjacent = in_order<typename C::T>(merged.sum, total.inverse);
      if (to.values && 8 * piece < out.columns)
        static_cast<uint4*>(to.values)[rows.span() * kPieces + piece] = adjacent;
      if (to.totals && piece == 0 && rows.span() == 0) *to.totals = total.denominator.log();
    }
  }

 private:
  __device__ Warp& mine() { return warps[warp_id()]; }
  __device__ static int own_row(int half) { return unhoisted(fragment_row(half)); }

  __device__ RowPair scales(const Problem<C>& problem) const {
    if constexpr (!C::kFp8) return {{problem.transform.scale, problem.transform.scale}};
    return problem.transform.scales({{fp8_units[own_row(0)], fp8_units[own_row(1)]}});
  }

  __device__ RowPair to_logits(const Problem<C>& problem) const { return problem.transform.to_logits(scales(problem)); }

  __device__ void store(const Problem<C>& problem, Result& to, const OnlineSoftmax<Math>& softmax,
                        const float (&sum)[kColumns / 2], int half, bool stores) {
    const int row = own_row(half);
    const RowTotal total = softmax.template total<typename C::T>(half, to_logits(problem), true);
    const float largest = store_fractions<kColumns / 2>(to.fractions[row] + lane_id() % 4, sum + 2 * half, stores);
    if (stores && lane_id() % 4 == 0) to.totals[row] = {total.denominator, {largest * problem.value_factor(total)}};
  }

  // A token that the pass doesn't see arrives as zeros.
  __device__ void fetch(const Problem<C>& problem, const Rows& rows, const Pass<C>& pass, int stage) {
    __syncwarp();
    if (pass.nodes) {
      const bool present = u32(pass.page) < problem.pages;
      const Cache* from = (stage ? problem.values : problem.keys)
                              .at(present ? u32(pass.page) : 0, u32(problem.offset_in_page(pass.token)), rows.kv_head);
      mine().tiles[stage].template copy_rows<C::kTileTokens>(0, from, present, problem.columns());
    }
    end_copy_group();
  }

  __device__ Tokens& take(int stage) {
    wait_for_copy_groups<kValues>();
    if constexpr (C::kFp8) mine().tiles[stage].template widen_rows<C::kTileTokens, 2>(0);
    __syncwarp();
    return mine().tiles[stage];
  }

  __device__ void score(const Tokens& keys, Scores& scores) const {
    const u32 lane = unhoisted(lane_id()), query = queries.address(lane % 16, lane / 16);
    const u32 key = keys.address(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int k = 0; k < C::kWidth / 16; ++k) {
      u32 a[4], b[4];
      load_matrices(a, queries.along(query, 2 * k));
#pragma unroll
      for (int j = 0; j < Tokens::kGroups; j += 2) {
        load_matrices(b, Tokens::along(key, 2 * k) + j * Tokens::kGroupBytes);
        mma(Math{}, scores + 4 * j, a, b[0], b[1]), mma(Math{}, scores + 4 * j + 4, a, b[2], b[3]);
      }
    }
  }

  // The rows that take no part in a pass have weights of 0, but 0 x NaN is NaN. Returns whether it cleared the tile.
  __device__ static bool clear_unless_finite(Tokens& tile) {
    uint4* pieces = reinterpret_cast<uint4*>(tile.bytes) + lane_id();
    float zero = 0;
#pragma unroll 4
    for (int i = 0; i < sizeof(Tokens) / 16; i += kWarp) {
      const u32 pairs[4] = {pieces[i].x, pieces[i].y, pieces[i].z, pieces[i].w};
#pragma unroll
      for (const u32 pair : pairs) zero += 0 * Math::low(pair) + 0 * Math::high(pair);
    }
    if (!__any_sync(kAllLanes, zero != 0)) return false;
#pragma unroll 1
    for (int i = 0; i < sizeof(Tokens) / 16; i += kWarp) pieces[i] = {};
    __syncwarp();
    return true;
  }

  __device__ static void add_values(const Tokens& values, const Weights& weights, int span,
                                    float (&sum)[kColumns / 2]) {
    const u32 lane = unhoisted(lane_id());
    const u32 row = Tokens::along(values.address(lane % 16, lane / 16), span * kPieces);
#pragma unroll
    for (int k = 0; k < C::kTileTokens / 16; ++k) {
#pragma unroll
      for (int j = 0; j < kPieces; j += 2) {
        u32 b[4];
        load_matrices_transposed(b, Tokens::along(row, j) + 2 * k * Tokens::kGroupBytes);
        mma(Math{}, sum + 4 * j, weights[k], b[0], b[1]), mma(Math{}, sum + 4 * j + 4, weights[k], b[2], b[3]);
      }
    }
  }
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kWidth <= 128 && C::kSharedBytes < 100 << 10 ? 2 : 1)
    near(const __grid_constant__ Problem<C> problem, int group_rows, int rank_bits) {
  auto& block = shared_memory<Near<C>, C::kSharedBytes>();
  RowGroup<C> rows(problem.batch, group_rows, rank_bits);
  block.prefetch_tokens(problem, rows);
  pdl_wait();
  pdl_trigger();
  block.attend(problem, rows);
  if constexpr (RowGroup<C>::kOnHopper) {
    if (rank_bits) block.collect(rows);
    if (rows.rank()) return;
  }
  __syncthreads();
  block.merge(problem, rows);
}

}  // namespace rtkernels::attention
