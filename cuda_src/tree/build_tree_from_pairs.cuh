// build_tree_from_pairs: the `budget` best paths through a draft whose scores depend on the previous candidate.
//
//   in      log_probs [B, levels, width, width], in any order, of whose position 0 only row 0 is read;
//           token_ids [B, levels, width]; root_tokens, budgets [B]; width <= 64
//   out     Tree of budget + 1 nodes
//   launch  a block of kThreads for each request, kSharedBytes of shared memory, budget < kNodes
//   order   by the path's log-probs summed in double, root first; equal sums by the candidates' indices, a prefix
//           before its extensions
//   bad     a NaN or positive value sets status, and the tree ends before the first position that has one
//   PDL     touches no global memory before its wait, and never triggers early, as others may read a Tree at once
#pragma once

#include <rtkernels/pdl.cuh>

#include "pair_search.cuh"

namespace rtkernels::tree {

// The block checks every score. A bad one sets `status` and lowers `levels` to its position; both are in shared memory.
// This also brings the scores into the L1 cache, from where the search reads them.
template <int kThreads>
__device__ void check_pairs(const PairDraft& draft, int& levels, int& status) {
  constexpr int kLoads = 8;  // in flight at once
  const int level_bits = 2 * draft.width_bits;
#pragma unroll 1
  for (int first = threadIdx.x; first < draft.levels << level_bits; first += kLoads * kThreads) {
    float values[kLoads];
#pragma unroll
    for (int i = 0, at = first; i < kLoads; ++i, at += kThreads) {
      const int level = at >> level_bits, row = draft.low_index(at >> draft.width_bits), column = draft.low_index(at);
      const bool exists = (level < draft.levels) & (row < (level > 0 ? draft.width : 1)) & (column < draft.width);
      values[i] = exists ? draft.at(level, row, column) : 0.0f;
    }
    int faults = 0, first_bad = 0;
#pragma unroll
    for (int i = kLoads - 1; i >= 0; --i) {
      faults |= values[i] != values[i] ? kNotANumber : values[i] > kTolerance ? kPositive : 0;
      first_bad = values[i] <= kTolerance ? first_bad : i;
    }
    if (faults != 0) atomicOr(&status, faults), atomicMin(&levels, (first + first_bad * kThreads) >> level_bits);
  }
}

template <int kThreads, int kNodes, int kSharedBytes>
__global__ void __launch_bounds__(kThreads, 1)
    build_tree_from_pairs(const __grid_constant__ Array<const float> log_probs,
                          const __grid_constant__ Indices token_ids, Indices root_tokens, Indices budgets,
                          const __grid_constant__ Tree tree, int levels, int width, int max_budget) {
  struct Shared {
    PairSearch<kThreads, kNodes> search;
    i64 root_token;
    int levels, status;
  };
  auto& shared = shared_memory<Shared, kSharedBytes>();
  const int request = blockIdx.x;
  PairDraft draft = {log_probs, request, levels, width, 32 - __clz(width - 1)};
  shared.search.clear(max_budget + 1);
  if (threadIdx.x == 0) shared.levels = levels, shared.status = 0;
  __syncthreads();
  pdl_wait();

  // Ask for everything that will be read, so that the search never waits for memory.
  const i64 asked = budgets(request), root_token = root_tokens(request);
  block_for<kThreads>(0, levels << draft.width_bits, [&](int at) {
    token_ids.prefetch(request, at >> draft.width_bits, min(draft.low_index(at), width - 1));
  });
  check_pairs<kThreads>(draft, shared.levels, shared.status);
  if (threadIdx.x == 0) {
    shared.root_token = root_token;
    if (asked < 0) atomicOr(&shared.status, kBadCount);
  }
  __syncthreads();

  draft.levels = shared.levels;
  const TreeWriter writer = {tree, request, max_budget + 1, shared.status};
  shared.search.run(draft, clamp(asked, 0, max_budget), {writer, token_ids, shared.root_token});
}

}  // namespace rtkernels::tree
