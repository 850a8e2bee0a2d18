// The rest of a Tree, for a shape that the caller chose.
#pragma once

#include <rtkernels/pdl.cuh>

#include "tree.cuh"

namespace rtkernels::tree {

// The node's depth, or max_depth + 1 if it is deeper.
template <int kNodes>
__device__ int depth_of(const Links<kNodes>& links, int node, int max_depth) {
  int depth = 0;
  for (; node > 0 && depth <= max_depth; node = links.parent[node]) ++depth;
  return depth;
}

struct GivenNode {
  i64 token;
  float score;
};

// The block writes its request's tree. `find_size()` is called by all threads together, and `find_parent(i)` and
// `find_node(i)` by one. All run after the PDL wait, which is made here.
template <int kThreads, int kNodes, int kSharedBytes, typename FindSize, typename FindParent, typename FindNode>
__device__ void write_given_shape(const Tree& tree, int nodes, int max_depth, const FindSize& find_size,
                                  const FindParent& find_parent, const FindNode& find_node) {
  struct Shared {
    u32 mask_tile[8192];
    Links<kNodes> links;
    int first_orphan, first_too_deep, status;
  };
  auto& shared = shared_memory<Shared, kSharedBytes>();
  auto& links = shared.links;
  const int request = blockIdx.x;
  const TreeWriter writer = {tree, request, nodes, shared.status};

  links.template clear<kThreads>(nodes);
  if (threadIdx.x == 0) shared.first_orphan = shared.first_too_deep = nodes, shared.status = 0;
  __syncthreads();
  pdl_wait();

  const i64 asked = find_size();
  int size = clamp(asked, 1, nodes);
  if (asked != size && threadIdx.x == 0) atomicOr(&shared.status, kBadCount);
  block_for<kThreads>(0, size, [&](int i) {
    const i64 parent = find_parent(i);
    if (i == 0 ? parent == -1 : 0 <= parent && parent < i) {
      links.parent[i] = parent;
    } else {
      atomicOr(&shared.status, kBadParent);
      if (i > 0) atomicMin(&shared.first_orphan, i);
    }
  });
  __syncthreads();

  size = min(size, shared.first_orphan);
  block_for<kThreads>(0, size, [&](int i) {
    if (depth_of(links, i, max_depth) <= max_depth) return;
    atomicOr(&shared.status, kTooDeep);
    atomicMin(&shared.first_too_deep, i);
  });
  __syncthreads();

  size = min(size, shared.first_too_deep);
  block_for<kThreads>(0, nodes, [&](int i) {
    if (i >= size) {
      links.parent[i] = -1;
      return;
    }
    const GivenNode node = find_node(i);
    writer.node(i, node.token, depth_of(links, i, max_depth), node.score);
    if (i == 0) return;
    const int parent = links.parent[i];
    int elder = i - 1;
    while (elder > parent && links.parent[elder] != parent) --elder;
    (elder > parent ? links.next_sibling[elder] : links.first_child[parent]) = i;
  });
  __syncthreads();
  writer.small_mask<kThreads>(links, size);
  writer.finish<kThreads>(links, size, shared.mask_tile);
}

}  // namespace rtkernels::tree
