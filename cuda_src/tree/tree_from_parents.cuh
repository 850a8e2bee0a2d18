// tree_from_parents: the Tree for a shape that the caller chose.
//
//   in      tokens, parents [B, nodes], each parent before its children and -1 at the root; sizes [B]
//   out     Tree; scores are 0. Its tokens and parents may be the inputs themselves.
//   launch  a block of kThreads for each request, kSharedBytes of shared memory, nodes <= kNodes
//   bad     a wrong parent, or a node deeper than max_depth, sets status, and the tree ends before the first such node
//   PDL     touches no global memory before its wait. It writes metadata, so it doesn't trigger
#pragma once

#include "given_shape.cuh"

namespace rtkernels::tree {

template <int kThreads, int kNodes, int kSharedBytes>
__global__ void __launch_bounds__(kThreads)
    tree_from_parents(Indices tokens, Indices parents, Indices sizes, const __grid_constant__ Tree tree, int nodes,
                      int max_depth) {
  const int request = blockIdx.x;
  write_given_shape<kThreads, kNodes, kSharedBytes>(
      tree, nodes, max_depth, [&] { return sizes(request); }, [&](int i) { return parents(request, i); },
      [&](int i) { return GivenNode{tokens(request, i), 0}; });
}

}  // namespace rtkernels::tree
