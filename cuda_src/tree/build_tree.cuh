// build_tree: the `budget` best paths through a draft, as a tree (DDTree).
//
//   in      log_probs, token_ids [B, levels, width], descending along the last axis; root_tokens, budgets [B]
//   out     Tree of budget + 1 nodes
//   launch  a block of kThreads for each request, kSharedBytes of shared memory, budget < kNodes
//   order   by the path's log-probs summed in double, root first; equal sums by ranks, a prefix before its extensions
//   bad     a NaN, positive or unsorted value sets status, and the tree ends before the first position that has one
//   PDL     touches no global memory before its wait. It writes metadata, so it doesn't trigger
//
// With kPool == 0 it runs warp_search. Otherwise it runs cutoff_search with a pool of kPool paths, and best_first for
// any nodes that are left.
#pragma once

#include <rtkernels/pdl.cuh>

#include "best_first.cuh"
#include "cutoff_search.cuh"
#include "warp_search.cuh"

namespace rtkernels::tree {

// A search sees each position once, from the warp that checks it, and then runs and writes the tree.
template <int kThreads, int kNodes, int kPool>
struct Search {
  union {
    CutoffSearch<kThreads, kNodes, kPool> parallel;
    BestFirst<kThreads, kNodes> serial;
    u32 mask_tile[sizeof(CutoffSearch<kThreads, kNodes, kPool>) / sizeof(u32)];
  };
  Links<kNodes> links;

  __device__ void see_level(const Draft& draft, int level) {
    parallel.estimator.template add_level<kNodes - 1>(draft, level);
  }

  __device__ void run(const Draft& draft, int budget, const NodeWriter& write) {
    links.template clear<kThreads>(write.writer.nodes);
    int size = draft.levels > 0 && budget > 0 ? parallel.run(draft, budget, links, write) : 0;
    if (size == 0) {
      if (threadIdx.x == 0) write(0, 0, 0, 0);
      size = 1;
      __syncthreads();
    } else if (size <= budget) {
      __syncthreads();
      size = serial.run(draft, budget, size, [&](int node) { return parallel.path(node); }, links, write);
    }
    write.writer.small_mask<kThreads>(links, size);
    __syncthreads();
    write.writer.finish<kThreads>(links, size, mask_tile);
  }
};

template <int kThreads>
struct Search<kThreads, kWarp, 0> : WarpSearch<kThreads> {};

template <int kThreads, int kNodes, int kPool, int kSharedBytes>
__global__ void __launch_bounds__(kThreads, 1)
    build_tree(Array<const float> log_probs, const __grid_constant__ Indices token_ids, Indices root_tokens,
               Indices budgets, const __grid_constant__ Tree tree, int levels, int width, int max_budget) {
  struct Shared {
    Search<kThreads, kNodes, kPool> search;
    i64 root_token;
    int budget, levels, status;
  };
  auto& shared = shared_memory<Shared, kSharedBytes>();
  const int request = blockIdx.x;
  if (threadIdx.x == 0) shared.levels = levels, shared.status = 0;
  __syncthreads();
  pdl_wait();

  if (threadIdx.x == kThreads - 1) {
    const i64 asked = budgets(request);
    shared.root_token = root_tokens(request);
    shared.budget = clamp(asked, 0, max_budget);
    if (asked < 0) atomicOr(&shared.status, kBadCount);
  }
  const Draft whole = {log_probs.at(request), log_probs.stride[1], levels, width};
  Draft draft = {whole.log_probs, whole.stride, levels, min(max(max_budget, 1), width)};
#pragma unroll 1
  for (int level = warp_id(); level < levels; level += kThreads / kWarp) {
    check_level<kNodes <= 32 ? 1 : kNodes <= 129 ? 2 : 8>(whole, level, shared.levels, shared.status);
    shared.search.see_level(draft, level);
  }
  __syncthreads();

  draft.levels = shared.levels;
  const TreeWriter writer = {tree, request, max_budget + 1, shared.status};
  shared.search.run(draft, shared.budget, {writer, token_ids, shared.root_token});
}

}  // namespace rtkernels::tree
