// Best-first search, one node a step, with the frontier in registers.
//
// Every node offers one candidate: its best child that isn't in the tree yet. A step takes the best offer with three
// min-reductions: the cost's high word, its low word, and the offer's place in lexicographic order. That place is a
// small integer, since taking an offer puts two in its stead (its first child, then its next sibling) and moves all
// later ones back by one.
//
// It is slow, but its time depends on the budget alone, so it takes the drafts that cutoff_search gives up on.
#pragma once

#include "draft.cuh"

namespace rtkernels::tree {

template <int kThreads, int kNodes>
struct BestFirst {
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr int kSlots = (kNodes + kThreads - 1) / kThreads;  // thread t holds nodes t, t + kThreads, ...

  u32 partial[3][kWarps];
  u16 rank[kNodes];

  // Returns the tree's size.
  __device__ int run(const Draft& draft, int budget, Links<kNodes>& links, const NodeWriter& write) {
    Node mine[kSlots];
    if (threadIdx.x == 0) mine[0].offer = draft.cost_or_infinity(0, 0);

    int size = 1;
    for (; size <= budget; ++size) {
      const Offer best = best_offer(mine);
      if (!(best.cost < infinity())) break;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        Node& node = mine[slot];
        const int index = threadIdx.x + slot * kThreads;
        const bool is_new = index == size, is_parent = index == best.parent();
        if (is_parent) {
          links.parent[size] = index;
          (node.children == 0 ? links.first_child[index] : links.next_sibling[node.youngest]) = size;
          rank[size] = node.children;
          node.youngest = size;
        }
        node.children += is_parent;
        node.place = is_new ? best.place() : node.place + (node.place >= best.place());
        if (is_new) node.cost = best.cost, node.depth = best.depth() + 1;
        if (is_new || is_parent) node.offer = node.cost + draft.cost_or_infinity(node.depth, node.children);
      }
    }

    __syncthreads();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int index = threadIdx.x + slot * kThreads;
      if (index < size) write(index, mine[slot].depth, index > 0 ? rank[index] : 0, mine[slot].cost);
    }
    return size;
  }

 private:
  struct Node {
    double cost = 0, offer = infinity();
    int depth = 0, children = 0, youngest = 0, place = 0;
  };

  struct Offer {
    double cost;
    u32 tag;  // place, then the node that offers and its depth

    __device__ int place() const { return tag >> 19; }
    __device__ int parent() const { return tag >> 7 & 0xfff; }
    __device__ int depth() const { return tag & 0x7f; }
  };

  __device__ Offer best_offer(const Node (&mine)[kSlots]) {
    Offer best;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const Node& node = mine[slot];
      const Offer offer = {node.offer, u32(node.place << 19 | (threadIdx.x + slot * kThreads) << 7 | node.depth)};
      if (slot == 0 || offer.cost < best.cost || (offer.cost == best.cost && offer.tag < best.tag)) best = offer;
    }
    const u32 high = __double2hiint(best.cost), low = __double2loint(best.cost);
    const u32 least_high = block_min<kWarps>(high, partial[0]);
    const u32 least_low = block_min<kWarps>(high == least_high ? low : ~0u, partial[1]);
    const u32 tag = block_min<kWarps>(high == least_high && low == least_low ? best.tag : ~0u, partial[2]);
    return {__hiloint2double(least_high, least_low), tag};
  }
};

}  // namespace rtkernels::tree
