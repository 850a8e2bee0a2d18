// tree_from_mask: the Tree that another engine's dense mask describes.
//
//   in      mask [B, nodes, nodes] of bytes, in which each node in use sees itself and its ancestors; tokens [B, nodes]
//   out     Tree; scores are 0. A node's parent is the last earlier node that it sees. The root is always in use.
//   launch  a block of kThreads for each request, kSharedBytes of shared memory, nodes <= kNodes
//   bad     a node with no parent, or deeper than max_depth, sets status, and the tree ends before the first such node
//   PDL     touches no global memory before its wait. It writes metadata, so it doesn't trigger
#pragma once

#include "../tree/given_shape.cuh"

namespace rtkernels::formats {

template <int kThreads, int kNodes, int kSharedBytes>
__global__ void __launch_bounds__(kThreads)
    tree_from_mask(Array<const u8> mask, Indices tokens, const __grid_constant__ tree::Tree out, int nodes,
                   int max_depth) {
  const int request = blockIdx.x;
  const auto count_nodes = [&] {  // every warp for itself, which saves a barrier
    int count = 0;
    for (int i = 1 + lane_id(); i < nodes; i += kWarp) count += mask.at(request, i)[i] != 0;
    return 1 + __reduce_add_sync(kAllLanes, count);
  };
  const auto last_seen = [&](int i) {
    int j = i - 1;
    while (j >= 0 && !mask.at(request, i)[j]) --j;
    return j;
  };
  tree::write_given_shape<kThreads, kNodes, kSharedBytes>(
      out, nodes, max_depth, count_nodes, last_seen, [&](int i) { return tree::GivenNode{tokens(blockIdx.x, i), 0}; });
}

}  // namespace rtkernels::formats
