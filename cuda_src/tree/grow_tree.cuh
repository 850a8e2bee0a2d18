// grow_tree: the likeliest of a tree's nodes, and of the children that those of one depth offer.
//
//   in      a tree's tokens, parents, depths, scores and sizes; log_probs and token_ids [B, nodes, k]
//   out     Tree, which may be the input; sources [B, nodes]
//   launch  a block of kThreads for each request, kSharedBytes of shared memory, nodes <= kNodes
//   ties    go to the old nodes, and then to the earlier parent and child. So a parent stays if its child does
//   bad     a NaN is no node. A node that stays without its parent sets status, and the tree ends before it
//   PDL     touches no global memory before its wait. It writes metadata, so it doesn't trigger
//
// The *candidates* are the old nodes, and then each one's k offers.
#pragma once

#include "../logits/radix_select.cuh"
#include "given_shape.cuh"

namespace rtkernels::tree {

struct Growth {
  Array<const int> tokens, parents, depths;
  Array<const float> scores, log_probs;
  Indices sizes, token_ids;
  Array<u32> keys;  // [B, the candidates in whole packs]
  Array<int> sources;
  int nodes, k, depth, max_depth;

  // The old node that a candidate is or comes from, and which of its offers it is, or -1.
  struct Origin {
    int node, offer;
  };

  __device__ Origin origin(u32 candidate) const {
    return candidate < nodes ? Origin{int(candidate), -1}
                             : Origin{int(candidate - nodes) / k, int(candidate - nodes) % k};
  }

  __device__ float score(int request, Origin from) const {
    const float own = scores.at(request)[from.node];
    const float step = from.offer < 0 ? 0 : log_probs.at(request, from.node)[from.offer];
    const bool exists = (from.node < sizes(request)) & (from.offer < 0 | depths.at(request)[from.node] == depth);
    return exists ? own + (step > 0 ? 0 : step) : -infinity();
  }
};

template <int kThreads, int kNodes, int kShapeBytes, int kSharedBytes>
__global__ void __launch_bounds__(kThreads)
    grow_tree(const __grid_constant__ Growth args, const __grid_constant__ Tree tree) {
  struct Memory {
    alignas(16) u8 shape[kShapeBytes];  // write_given_shape's
    logits::RadixSelect<float, kThreads> select;
    GivenNode kept[kNodes];
    int picks[kNodes], size;
    i16 old_parents[kNodes], places[kNodes];  // by new node, and by old
  };
  Memory& memory = shared_memory<Memory, kSharedBytes>();
  const int request = blockIdx.x, candidates = args.nodes * (args.k + 1), packs = ceil_div(candidates, logits::kPack);
  memory.select.clear();
  block_for<kThreads>(0, args.nodes, [&](int i) { memory.places[i] = -1; });
  if (threadIdx.x == 0) memory.size = 0;

  const auto choose = [&] {
    u32* keys = args.keys.at(request);
    int real = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < packs * logits::kPack; i += kThreads) {
      const float score = i < candidates ? args.score(request, args.origin(i)) : -infinity();
      real += (keys[i] = i == 0 ? ~0u : score > -infinity() ? logits::key_of<float>(__float_as_uint(score)) : 0) != 0;
    }
    if (real = __reduce_add_sync(kAllLanes, real); lane_id() == 0) atomicAdd(&memory.size, real);
    __syncthreads();

    const int size = min(memory.size, args.nodes);
    memory.select.run(reinterpret_cast<const logits::Pack<float>*>(keys), packs, size, [&](int i, int candidate) {
      memory.picks[i] = candidate;
      if (candidate < args.nodes) memory.places[candidate] = i;
    });
    __syncthreads();
    block_for<kThreads>(0, args.nodes, [&](int i) {
      const Growth::Origin from = args.origin(i < size ? memory.picks[i] : 0);
      const bool is_old = from.offer < 0;
      const i64 token = is_old ? args.tokens.at(request)[from.node] : args.token_ids(request, from.node, from.offer);
      memory.kept[i] = {token, args.score(request, from)};
      memory.old_parents[i] = is_old ? clamp(args.parents.at(request)[from.node], -1, args.nodes - 1) : from.node;
      args.sources.at(request)[i] = is_old ? from.node : args.nodes + from.node;
    });
    __syncthreads();
    return size;
  };
  write_given_shape<kThreads, kNodes, kShapeBytes>(
      tree, args.nodes, args.max_depth, choose,
      [&](int i) { return memory.old_parents[i] < 0 ? -1 : memory.places[memory.old_parents[i]]; },
      [&](int i) { return memory.kept[i]; });
}

}  // namespace rtkernels::tree
