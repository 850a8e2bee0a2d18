// The search through a draft of pairs that takes any scores, for when pair_histogram_search.cuh gives up.
//
// Best-first search takes a dependent step for every node. This takes one for every position: it offers all children of
// the deepest nodes at once, and keeps the best of the tree and the offers. A path never comes before its parent, so
// the tree is the same. Nothing needs the rows sorted, and no tie is a special case.
//
// Sorting is done by counting what comes before each node, which is quadratic in the budget.
// Atomics hand out slots, but the order is total, so the result doesn't depend on timing.
#pragma once

#include "pair_draft.cuh"

namespace rtkernels::tree {

// A path. Paths of equal cost go in lexicographic order of their candidates, which `key` stands for: from the top, it
// holds a label, a bit for "new", the last candidate and the depth. A label is a node's place in that order. A new node
// has none yet and bears its parent's, so it sorts right after its parent, and by candidate among its siblings.
template <int kAlignment>
struct alignas(kAlignment) PairNode {
  u32 cost_low, cost_high, key;

  __device__ static PairNode root() { return {0, 0, 0}; }
  __device__ static PairNode unreachable() { return {0, 0x7ff00000, 0}; }  // an infinite cost

  __device__ double cost() const { return __hiloint2double(cost_high, cost_low); }
  __device__ int label() const { return key >> 14; }
  __device__ int candidate() const { return key >> 7 & 63; }
  __device__ int depth() const { return key & 127; }

  __device__ PairNode child(int candidate, float step) const {
    const double sum = cost() + step;
    return {u32(__double2loint(sum)), u32(__double2hiint(sum)),
            u32(label() << 14 | 1 << 13 | candidate << 7 | (depth() + 1))};
  }
  __device__ PairNode labelled(int label) const { return {cost_low, cost_high, u32(label) << 14 | (key & 0x1fff)}; }

  // 1 if this comes before `other`, and else 0: the sign of a 96-bit difference, as no cost has its top bit set. That
  // is half the instructions of comparing the words in turn.
  __device__ u32 before(const PairNode& other) const {
#ifdef __CUDA_ARCH__
    u32 top;
    asm("{ .reg .u32 word; sub.cc.u32 word, %1, %2; subc.cc.u32 word, %3, %4; subc.u32 %0, %5, %6; }"
        : "=r"(top)
        : "r"(key), "r"(other.key), "r"(cost_low), "r"(other.cost_low), "r"(cost_high), "r"(other.cost_high));
    return top >> 31;
#else
    return (__double_as_longlong(cost()) - __double_as_longlong(other.cost()) - (key < other.key)) < 0;
#endif
  }
};

template <int kThreads, int kNodes>
struct PairMergeSearch {
  using Node = PairNode<kNodes <= 513 ? 16 : 4>;  // one load a node, where there is room for the padding
  static constexpr int kTeam = 4;                 // lanes that share the counting for one node

  // One buffer has the tree so far, in order, and then the offers, in any order. Each sort moves it to the other.
  // for_share reads a little past the end.
  Node buffers[2][kNodes + kThreads + 4 * kTeam];
  Node frontier[kNodes];  // the deepest nodes
  int offered, listed;    // offers and frontier nodes so far. They only grow, which saves clearing them.

  // Returns the tree's size. On return the parents are visible to all threads, and the other links are after a barrier.
  __device__ int run(const PairDraft& draft, int budget, Links<kNodes>& links, const NodeWriter& write) {
    if (threadIdx.x == 0) buffers[0][0] = frontier[0] = Node::root(), offered = listed = 0;
    __syncthreads();
    int size = 1, parents = 1, side = 0, offered_before = 0, listed_before = 0;
#pragma unroll 1
    for (int level = 0; level < draft.levels; ++level) {
      // 1. Offer the frontier's children, one for each thread at a time, and merge the good ones into the tree.
      const int offered_above = offered_before;
#pragma unroll 1
      for (int first = 0; first < parents << draft.width_bits; first += kThreads) {
        const int pair = first + threadIdx.x, parent = pair >> draft.width_bits, candidate = draft.low_index(pair);
        if (parent < parents && candidate < draft.width) {
          const Node from = frontier[parent], last = size > budget ? buffers[side][budget] : Node::unreachable();
          const Node offer = from.child(candidate, cost_of(draft.at(level, from.candidate(), candidate)));
          if (offer.before(last)) buffers[side][size + atomicAdd(&offered, 1) - offered_before] = offer;
        }
        __syncthreads();
        if (const int offers = offered - offered_before; offers > 0) {
          merge(buffers[side], size, size + offers, buffers[side ^ 1], budget);
          size = min(size + offers, budget + 1), side ^= 1, offered_before += offers;
        }
        __syncthreads();
      }
      if (offered_before == offered_above) break;

      // 2. Label the tree afresh. Its new nodes are the next frontier.
      relabel(buffers[side], size, buffers[side ^ 1], level + 1, listed_before);
      __syncthreads();
      parents = listed - listed_before, side ^= 1, listed_before += parents;
    }

    // 3. Work out the links from the labels, and write the tree.
    const Node* nodes = buffers[side];
    block_for_from_last<kThreads>(size,
                                  [&](int i) { write(i, nodes[i].depth(), nodes[i].candidate(), nodes[i].cost()); });
    find_parents(nodes, size, links);
    __syncthreads();
    find_elder_siblings(size, links);
    return size;
  }

 private:
  // Calls body(i, part, leads) on each lane of a team for every i below `count`. One lane of each team leads. Spare
  // teams of a warp repeat the last i, and have no leader.
  template <class Body>
  __device__ static void for_teams(int count, Body body) {
#pragma unroll 1
    for (int first = warp_id() * (kWarp / kTeam); first < count; first += kThreads / kTeam) {
      const int i = first + lane_id() / kTeam, part = lane_id() % kTeam;
      body(min(i, count - 1), part, i < count && part == 0);
    }
  }

  // Calls body(other, is_real) for this lane's share of [begin, end), four at a time so that their loads overlap.
  template <class Body>
  __device__ static void for_share(int begin, int end, int part, Body body) {
    int first = begin + part;
#pragma unroll 1
    for (; first + 4 * kTeam < end; first += 4 * kTeam) {
#pragma unroll
      for (int i = 0; i < 4; ++i) body(first + i * kTeam, true);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) body(first + i * kTeam, first + i * kTeam < end);
  }

  __device__ static int team_sum(int value) {
#pragma unroll
    for (int step = 1; step < kTeam; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
    return value;
  }

  __device__ static int team_max(int value) {
#pragma unroll
    for (int step = 1; step < kTeam; step *= 2) value = max(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
  }

  // The first `size` nodes are in order already, so they are compared with the offers alone.
  __device__ static void merge(const Node* nodes, int size, int total, Node* merged, int budget) {
    for_teams(total, [&](int i, int part, bool leads) {
      const Node node = nodes[i];
      int earlier = 0;
      for_share(i < size ? size : 0, total, part,
                [&](int other, bool real) { earlier += real & nodes[other].before(node); });
      const int place = team_sum(earlier) + (i < size ? i : 0);
      if (leads && place <= budget) merged[place] = node;
    });
  }

  __device__ void relabel(const Node* nodes, int size, Node* labelled, int deepest, int listed_before) {
    for_teams(size, [&](int i, int part, bool leads) {
      const Node node = nodes[i];
      const bool lists = leads && node.depth() == deepest;
      const int slot = lists ? atomicAdd(&listed, 1) : 0;
      int earlier = 0;
      for_share(0, size, part, [&](int other, bool real) { earlier += real & ((nodes[other].key - node.key) >> 31); });
      const Node result = node.labelled(team_sum(earlier));
      if (leads) labelled[i] = result;
      if (lists) frontier[slot - listed_before] = result;
    });
  }

  // In lexicographic order, a node's parent is the last node before it that is less deep.
  __device__ static void find_parents(const Node* nodes, int size, Links<kNodes>& links) {
    for_teams(size, [&](int i, int part, bool leads) {
      const Node node = nodes[i];
      int last = 0;  // its label, then its index
      for_share(0, i, part, [&](int other, bool real) {
        const Node above = nodes[other];
        if (real & (above.key < node.key) & (above.depth() < node.depth()))
          last = max(last, above.label() << 12 | other);
      });
      last = team_max(last);
      if (leads && i > 0) links.parent[i] = last & 0xfff;
    });
  }

  __device__ static void find_elder_siblings(int size, Links<kNodes>& links) {
    for_teams(size, [&](int i, int part, bool leads) {
      const int parent = links.parent[i];
      int elder = 0;
      for_share(parent + 1, i, part, [&](int other, bool real) {
        if (real && links.parent[other] == parent) elder = other;
      });
      elder = team_max(elder);
      if (leads && i > 0) (elder > 0 ? links.next_sibling[elder] : links.first_child[parent]) = i;
    });
  }
};

}  // namespace rtkernels::tree
