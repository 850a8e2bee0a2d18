// One request's candidates. The searches speak of costs, which are negated log-probs: a path's cost never falls as it
// grows, and doubles that aren't negative order like their bits.
#pragma once

#include "tree.cuh"

namespace rtkernels::tree {

__device__ inline float cost_of(float log_prob) { return log_prob < 0 ? -log_prob : 0.0f; }

struct Draft {
  const float* log_probs;
  i64 stride;
  int levels;  // positions that may be used
  int width;   // ranks that may be used

  __device__ const float* row(int level) const { return log_probs + level * stride; }
  __device__ float cost(int level, int rank) const { return cost_of(row(level)[rank]); }

  __device__ float cost_or_infinity(int level, int rank) const {
    return level < levels && rank < width ? cost(level, rank) : infinity();
  }
};

constexpr float kTolerance = 1e-3f;  // a log-prob may be this far above zero

// Whether this lane's share of kLoads * 32 ranks, from `first` on, is sorted and in range.
template <int kLoads>
__device__ bool in_order(const float* row, int first, int width) {
  float value[kLoads], before[kLoads];
#pragma unroll
  for (int i = 0, rank = first + lane_id(); i < kLoads; ++i, rank += kWarp) {
    value[i] = rank < width ? row[rank] : -infinity();
    before[i] = 0 < rank && rank < width ? row[rank - 1] : 0.0f;
  }
  bool clean = true;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) clean &= value[i] <= (before[i] < 0 ? before[i] : kTolerance);
  return clean;
}

// One warp checks one position's values. A bad one sets `status` and lowers `levels` to that position; both are in
// shared memory. This also brings the row into the L1 cache, from where the searches read it. kUsual * 32 ranks are
// checked at once, and any further ones in a loop.
template <int kUsual>
__device__ void check_level(const Draft& draft, int level, int& levels, int& status) {
  const float* row = pinned(draft.row(level));
  bool clean = in_order<kUsual>(row, 0, draft.width);
#pragma unroll 1
  for (int first = kUsual * kWarp; first < draft.width; first += 12 * kWarp)
    clean &= in_order<12>(row, first, draft.width);
  if (clean) return;
#pragma unroll 1
  for (int rank = lane_id(); rank < draft.width; rank += kWarp) {
    const float value = row[rank], before = rank > 0 ? row[rank - 1] : 0.0f;
    atomicOr(&status, value != value                 ? kNotANumber
                      : value > kTolerance           ? kPositive
                      : before < 0 && value > before ? kUnsorted
                                                     : 0);
  }
  atomicMin(&levels, level);
}

// Turns a search's choice, (depth, rank, cost), into a node of the tree.
struct NodeWriter {
  const TreeWriter& writer;
  const Indices& token_ids;
  const i64& root_token;  // in shared memory

  __device__ i64 token(int i, int depth, int rank) const {
    return i == 0 ? root_token : token_ids(writer.request, depth - 1, rank);
  }

  // Idle warps, from `first_warp` on, ask for the likeliest tokens, so that the L1 cache has them when they are needed.
  template <int kThreads>
  __device__ void prefetch_tokens(const Draft& draft, int first_warp) const {
#pragma unroll 1
    for (int level = warp_id() - first_warp; level < draft.levels; level += kThreads / kWarp - first_warp) {
      token_ids.prefetch(writer.request, level, min(2 * lane_id(), draft.width - 1));
    }
  }

  __device__ void operator()(int i, int depth, int rank, double cost) const {
    writer.node(i, token(i, depth, rank), depth, float(0.0 - cost));
  }
};

}  // namespace rtkernels::tree
