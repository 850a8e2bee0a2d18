// Best-first search, with the frontier in registers. It completes the trees that cutoff_search can only begin.
//
// Every node offers one candidate: its best child that isn't in the tree yet. A step takes the best offer, and with it
// its whole *run*: the next siblings and all descendants that cost the same. Which ranks tie depends only on the level,
// so a run is a regular forest, in preorder. Ties by the thousand, as masked candidates make, thus take a few steps.
// Only distinct costs of wild scale take a step for each node.
#pragma once

#include "draft.cuh"
#include "path_code.cuh"

namespace rtkernels::tree {

template <int kThreads, int kNodes>
struct BestFirst {
  // The tree has `size` nodes so far, which are written and linked, and path(i) gives node i. Returns its final size.
  // Calls of `path` have ended before this search's own memory is used.
  template <class Paths>
  __device__ int run(const Draft& draft, int budget, int size, Paths path, Links<kNodes>& links,
                     const NodeWriter& write) {
    Node mine[kSlots];
    const int given = size;
    for_mine(mine, [&](Node& node, int index) { node.become(path(min(index, size - 1))); });
    __syncthreads();
    for_mine(mine, [&](Node& node, int index) {
      if (0 < index && index < size && links.next_sibling[index] < 0)
        families[links.parent[index]] = {u16(node.rank + 1), i16(index)};
      if (index < size && links.first_child[index] < 0) families[index] = {0, -1};
    });
    __syncthreads();
    for_mine(mine, [&](Node& node, int index) {
      if (index < size) node.make_offer(draft, families[index]);
    });

#pragma unroll 1
    for (int turn = 0; size <= budget; turn ^= 1) {
      const Offer& best = best_offer(mine, size, offers[turn]);
      if (!(best.cost < infinity())) break;
      const int count = measure_run(draft, best, budget + 1 - size);
      for_mine(mine, [&](Node& node, int index) {
        if (index == best.parent) {
          node.make_offer(draft, family_of(best.elder.children, size, count, count > 1 ? subtree[best.depth] : 1));
        } else if (size <= index && index < size + count) {
          join_run(draft, best, size, count, index, node, links);
        }
      });
      size += count;
    }

    for_mine(mine, [&](const Node& node, int index) {
      if (index >= given && index < size) write(index, node.depth, node.rank, node.cost);
    });
    __syncthreads();
    return size;
  }

 private:
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr int kSlots = (kNodes + kThreads - 1) / kThreads;  // thread t holds nodes t, t + kThreads, ...

  struct alignas(4) Family {
    u16 children;
    i16 youngest;
  };

  struct Node {
    double cost, offer;
    PathCode code;
    Family family;
    u16 depth, rank;

    __device__ void become(Path path) { cost = path.cost, code = path.code, depth = path.depth, rank = path.rank; }

    __device__ void make_offer(const Draft& draft, Family now) {
      family = now;
      offer = now.children < code.rank_limit() ? cost + draft.cost_or_infinity(depth, now.children) : infinity();
    }
  };

  struct Offer {
    double cost, parents_cost;
    PathCode code, parents_code;
    Family elder;       // the parent's children so far
    i16 parent, depth;  // the parent's
  };

  Offer offers[2][kWarps];
  int tying[kMaxDepth];        // in a run: how many ranks tie at each level
  int subtree[kMaxDepth + 1];  // and the size of the subtree of one of those, but at most kNodes
  Family families[kNodes];

  template <class Body>
  __device__ static void for_mine(Node (&mine)[kSlots], Body body) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) body(mine[slot], threadIdx.x + slot * kThreads);
  }

  // The lane whose offer comes first: by cost, and then by ranks.
  __device__ static int first_lane(double cost, PathCode code) {
    const u32 words[4] = {u32(__double2hiint(cost)), u32(__double2loint(cost)), u32(code.bits >> 32), u32(code.bits)};
    bool leads = true;
#pragma unroll
    for (const u32 word : words) leads &= word == __reduce_min_sync(kAllLanes, leads ? word : ~0u);
    return __ffs(__ballot_sync(kAllLanes, leads)) - 1;
  }

  __device__ static const Offer& best_offer(Node (&mine)[kSlots], int size, Offer (&of_warps)[kWarps]) {
    double cost = infinity();
    PathCode code = {};
    int parent = threadIdx.x;
    for_mine(mine, [&](const Node& node, int index) {
      if (index >= size || !(node.offer < infinity() && node.offer <= cost)) return;
      const PathCode its = node.code.child(node.depth, node.family.children);
      if (node.offer < cost || its.bits < code.bits) cost = node.offer, code = its, parent = index;
    });
    const bool wins = lane_id() == first_lane(cost, code);
    for_mine(mine, [&](const Node& node, int index) {
      if (wins && index == parent)
        of_warps[warp_id()] = {cost, node.cost, code, node.code, node.family, i16(index), i16(node.depth)};
    });
    __syncthreads();
    const Offer& theirs = of_warps[lane_id() % kWarps];
    return of_warps[first_lane(theirs.cost, theirs.code)];
  }

  // Returns the nodes that it adds. If that is above 1, `subtree` describes them.
  __device__ int measure_run(const Draft& draft, const Offer& best, int room) {
    const auto ties = [&](int level, int i) {
      const bool top = level == best.depth;
      const float cost = draft.cost_or_infinity(level, top ? best.elder.children + i : i);
      return (top ? best.parents_cost : best.cost) + cost == best.cost;
    };
    if (!ties(best.depth, 1) && !ties(best.depth + 1, 0)) return 1;
#pragma unroll 1
    for (int level = best.depth + warp_id(); level < draft.levels; level += kWarps) {
      int count = 0;
#pragma unroll 1
      for (int stride = kWarp * kWarp; stride > 0; stride /= kWarp)
        count += stride * __popc(__ballot_sync(kAllLanes, ties(level, count + (lane_id() + 1) * stride - 1)));
      if (lane_id() == 0) tying[level] = count;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      int size = subtree[draft.levels - 1] = subtree[draft.levels] = 1;
#pragma unroll 1
      for (int level = draft.levels - 1; level > best.depth; --level)
        size = subtree[level - 1] = min(1 + tying[level] * size, kNodes);
    }
    __syncthreads();
    return min(tying[best.depth] * subtree[best.depth], room);
  }

  // That of a node which had `children`, once the `count` nodes from `first` on have joined it in subtrees of `each`.
  __device__ static Family family_of(int children, int first, int count, int each) {
    const int more = ceil_div(count, each);
    return {u16(children + more), i16(first + (more - 1) * each)};
  }

  // Makes `node` number `index`, of the run that begins at `first`, by walking down to it.
  __device__ void join_run(const Draft& draft, const Offer& best, int first, int count, int index, Node& node,
                           Links<kNodes>& links) const {
    const int end = first + count;
    Path path = {best.cost, best.parents_code, best.depth};
    Family elder = best.elder;
    int parent = best.parent, each;
#pragma unroll 1
    while (true) {
      each = count > 1 ? subtree[path.depth] : 1;
      const int passed = (index - first) / each, at = first + passed * each;
      path.rank = elder.children + passed;
      path.code = path.code.child(path.depth++, path.rank);
      if (passed > 0) elder.youngest = at - each;
      if (at == index) break;
      parent = at, first = at + 1, elder = {0, -1};
    }
    links.parent[index] = parent;
    (path.rank == 0 ? links.first_child[parent] : links.next_sibling[elder.youngest]) = index;
    node.become(path);
    const int below = min(each, end - index) - 1;
    node.make_offer(draft, below > 0 ? family_of(0, index + 1, below, subtree[path.depth]) : Family{0, -1});
  }
};

}  // namespace rtkernels::tree
