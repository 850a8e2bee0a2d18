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
//
// It runs pair_histogram_search with a pool of kPool paths, or failing that pair_merge_search.
#pragma once

#include <rtkernels/pdl.cuh>

#include "pair_histogram_search.cuh"
#include "pair_merge_search.cuh"

namespace rtkernels::tree {

template <int kThreads, int kNodes, int kPool, int kEach, int kSharedBytes>
__global__ void __launch_bounds__(kThreads, 1)
    build_tree_from_pairs(const __grid_constant__ Array<const float> log_probs,
                          const __grid_constant__ Indices token_ids, Indices root_tokens, Indices budgets,
                          const __grid_constant__ Tree tree, int levels, int width, int max_budget) {
  struct Shared {
    union {
      PairHistogramSearch<kThreads, kNodes, kPool, kEach> usual;
      PairMergeSearch<kThreads, kNodes> fallback;
      u32 mask_tile[sizeof(PairMergeSearch<kThreads, kNodes>) / sizeof(u32)];
    };
    Links<kNodes> links;
    i64 root_token;
    int levels, status;
  };
  auto& shared = shared_memory<Shared, kSharedBytes>();
  const int request = blockIdx.x;
  PairDraft draft = {log_probs, request, levels, width, 32 - __clz(width - 1)};
  shared.usual.clear();
  shared.links.template clear<kThreads>(max_budget + 1);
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

  // Search the positions before the first bad one. Either search writes the nodes, and leaves their links.
  draft.levels = shared.levels;
  const int budget = clamp(asked, 0, max_budget);
  const TreeWriter writer = {tree, request, max_budget + 1, shared.status};
  const NodeWriter write = {writer, token_ids, shared.root_token};
  int size = shared.usual.run(draft, budget, shared.links, write);
  if (size == 0) {
    __syncthreads();
    size = shared.fallback.run(draft, budget, shared.links, write);
  }

  // Write the links and the mask.
  writer.small_mask<kThreads>(shared.links, size);
  __syncthreads();
  writer.finish<kThreads>(shared.links, size, shared.mask_tile);
}

}  // namespace rtkernels::tree
