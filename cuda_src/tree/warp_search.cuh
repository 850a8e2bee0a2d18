// Best-first search in one warp, for trees of up to 32 nodes: lane i is node i.
//
// Every node offers its best child that isn't in the tree yet. A step takes the best offer with three min-reductions:
// the cost's two words, and the offer's place in the order of ranks. That place is a small integer, since taking an
// offer puts two in its stead (its first child, then its next sibling) and moves all later ones back by one.
//
// A step is one chain of dependent instructions, so the chain is kept
// short: the loop has no branch but its own, and each lane loads what it would need before it knows who won.
#pragma once

#include "draft.cuh"

namespace rtkernels::tree {

template <int kThreads>
struct WarpSearch {
  double costs[kWarp + 1][kWarp + 1];  // all that such a tree can reach, ready to add

  struct Node {
    double cost;  // infinite if the node is unused
    u32 origin;   // the tag of the offer that became this node
  } nodes[kWarp];

  __device__ void see_level(const Draft& draft, int level) {
    if (level <= kWarp) costs[level][lane_id()] = draft.cost_or_infinity(level, lane_id());
  }

  __device__ void run(const Draft& draft, int budget, const NodeWriter& write) {
    if (warp_id() == 0) {
      search(draft, budget);
    } else {
      write.prefetch_tokens<kThreads>(draft, 1);
    }
    __syncthreads();
    if (warp_id() < 3) finish(write);
  }

 private:
  __device__ void search(const Draft& draft, int budget) {
    const int lane = lane_id();
    if (draft.levels <= kWarp) costs[draft.levels][lane] = infinity();
    __syncwarp();

    double cost = lane == 0 ? 0.0 : infinity(), offer = cost + costs[0][0];
    int depth = 0, children = 0, place = 0;
    u32 origin = 0;
#pragma unroll 2
    for (int size = 1; size <= budget; ++size) {
      const double next_offer = cost + costs[depth][children + 1];
      const u32 high = __double2hiint(offer), low = __double2loint(offer);
      const u32 least_high = __reduce_min_sync(kAllLanes, high);
      const u32 least_low = __reduce_min_sync(kAllLanes, high == least_high ? low : ~0u);
      const u32 my_tag = place << 15 | children << 10 | lane << 5 | depth;
      const u32 tag = __reduce_min_sync(kAllLanes, high == least_high && low == least_low ? my_tag : ~0u);
      const double taken = __hiloint2double(least_high, least_low), first_offer = taken + costs[tag % 32 + 1][0];

      const bool is_new = lane == size, is_parent = tag == my_tag;
      offer = is_new ? first_offer : is_parent ? next_offer : offer;
      cost = is_new ? taken : cost;
      depth = is_new ? tag % 32 + 1 : depth;
      origin = is_new ? tag : origin;
      children = is_new ? 0 : children + is_parent;
      place = is_new ? tag >> 15 : place + (place >= int(tag >> 15));
    }
    nodes[lane] = {cost, origin};  // once the offers have run out, the loop takes infinite ones
  }

  // Three warps write a third of the tree each.
  __device__ void finish(const NodeWriter& write) const {
    const TreeWriter& writer = write.writer;
    const int lane = lane_id();
    const auto [cost, origin] = nodes[lane];
    const bool used = cost < infinity(), is_child = used && lane > 0, exists = lane < writer.nodes;
    const int parent = is_child ? origin >> 5 & 31 : -1;

    if (warp_id() == 0) {
      const int depth = is_child ? origin % 32 + 1 : 0, size = __popc(__ballot_sync(kAllLanes, used));
      if (exists) writer.node(lane, used ? write.token(lane, depth, origin >> 10 & 31) : 0, depth, float(0.0 - cost));
      __syncwarp();
      if (lane == 0) writer.totals(size);
    } else if (warp_id() == 1) {  // five votes on the bits of `parent` tell each lane its children and its siblings
      u32 children = __ballot_sync(kAllLanes, is_child), younger = is_child ? children & ~1u << lane : 0;
#pragma unroll
      for (int bit = 0; bit < 5; ++bit) {
        const u32 votes = __ballot_sync(kAllLanes, parent >> bit & 1);
        children &= lane >> bit & 1 ? votes : ~votes;
        younger &= parent >> bit & 1 ? votes : ~votes;
      }
      if (exists) writer.links(lane, parent, __ffs(children) - 1, __ffs(younger) - 1);
    } else {  // ancestors, by pointer doubling
      u32 mask = u32(used) << lane;
      int above = is_child ? parent : lane;
#pragma unroll
      for (int round = 0; round < 5; ++round) {
        mask |= __shfl_sync(kAllLanes, mask, above);
        above = __shfl_sync(kAllLanes, above, above);
      }
      if (exists) *writer.tree.mask.at(writer.request, lane) = mask;
    }
  }
};

}  // namespace rtkernels::tree
