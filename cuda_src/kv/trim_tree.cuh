// trim_tree: ends each tree, in place, before its first node that has no page or no RoPE position.
//
//   in      the Tree, of `nodes` nodes; prefix_lens [B]; the block table
//   out     the Tree, whose cut nodes are now unused; cut [B], how many those are
//   launch  a block of kThreads for each request, kSharedBytes of shared memory
//   bad     a size is clamped to [0, nodes]. A padding request's tree is left alone. If the root is cut, the size is 0,
//           but the root keeps its fields: its token is still the request's next
//   PDL     touches no global memory before its wait. It writes metadata, so it doesn't trigger
//
// Parents precede their children, so what is left is a tree, and its nodes keep their numbers.
#pragma once

#include <rtkernels/pdl.cuh>

#include "../tree/tree.cuh"
#include "pages.cuh"

namespace rtkernels::kv {

template <int kThreads, int kSharedBytes>
__global__ void __launch_bounds__(kThreads) trim_tree(const __grid_constant__ tree::Tree tree, Indices prefix_lens,
                                                      BlockTable table, Array<int> cut, int nodes, int max_position) {
  auto& partial = shared_memory<u32[kThreads / kWarp], kSharedBytes>();
  const int request = blockIdx.x;
  const IndexRow prefix_len(prefix_lens, request), pages(table.pages, request);
  pdl_wait();

  // Find the first node that doesn't fit. A page counts if tree_slots can give its slots in int32.
  const i64 prefix = prefix_len[0];
  const int size = clamp(*tree.sizes.at(request), 0, nodes);
  int first_misfit = size;
  block_for<kThreads>(0, prefix < 0 ? 0 : size, [&](int i) {
    const int depth = tree.depths.at(request)[i];
    const bool has_page = table.find(pages, prefix, i).within(table.int32_pages());
    if (!has_page | (depth >= max_position - prefix)) first_misfit = min(first_misfit, i);
  });
  const int kept = block_min<kThreads / kWarp>(first_misfit, partial);
  if (threadIdx.x == 0) *cut.at(request) = size - kept;
  if (kept == size) return;

  // Blank the cut nodes, and the links that lead to them. No kept node's mask has their bits.
  if (threadIdx.x == 0) *tree.sizes.at(request) = kept;
  block_for<kThreads>(0, size, [&](int i) {
    int &child = tree.first_child.at(request)[i], &sibling = tree.next_sibling.at(request)[i];
    if (child >= kept) child = -1;
    if (sibling >= kept) sibling = -1;
    if (i < max(kept, 1)) return;
    tree.tokens.at(request)[i] = tree.depths.at(request)[i] = 0;
    tree.parents.at(request)[i] = -1;
    tree.scores.at(request)[i] = -infinity();
    for (int word = 0; word <= i / 32; ++word) tree.mask.at(request, i)[word] = 0;
  });
}

}  // namespace rtkernels::kv
