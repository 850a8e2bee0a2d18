// tree_slots: each node's RoPE position, and the slot that its keys go to.
//
//   in      depths [B, nodes]; sizes, prefix_lens [B]; the block table
//   out     positions, slots [B, nodes]
//   launch  a thread for each node: ceil(nodes / kThreads) x B blocks
//   bad     a padding request gets positions 0. Its nodes, unused nodes, tokens beyond the table and tokens on a
//           negative page get slot -1, as does a slot that int32 can't hold
//   PDL     touches no global memory before its wait. It writes metadata, so it doesn't trigger
#pragma once

#include <rtkernels/pdl.cuh>

#include "pages.cuh"

namespace rtkernels::kv {

template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    tree_slots(Indices depths, Indices sizes, Indices prefix_lens, BlockTable table, IndexResult positions,
               IndexResult slots, int nodes) {
  const int request = blockIdx.y, node = blockIdx.x * kThreads + threadIdx.x;
  const IndexRow prefix_len(prefix_lens, request), tree_size(sizes, request);
  const IndexRow node_depths(depths, request), pages(table.pages, request);
  pdl_wait();
  if (node >= nodes) return;

  const i64 prefix = prefix_len[0], size = tree_size[0], depth = node_depths[node];
  const Place place = table.find(pages, prefix, node < size ? node : -1);
  const bool stored = place.within(table.int32_pages());
  positions.store(request, node, prefix < 0 ? 0 : u64(prefix) + u64(depth));
  slots.store(request, node, stored ? (place.page << table.page_bits) + place.offset : -1);
}

}  // namespace rtkernels::kv
