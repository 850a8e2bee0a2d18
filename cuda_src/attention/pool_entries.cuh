// pool_entries: for each node that ends a group of 2^rate_bits tokens, the softmax-weighted mean of its own text's
// group.
//
//   in      values and gates [pages, page_size, width], nodes included, and their block table; bias [rate, width];
//           prefix_lens [B]; a tree's mask and sizes, or no mask for a chain. With `overlap`, width is twice `size`,
//           and the group before takes part with the first half of its rows
//   out     entries [B, nodes, size], the positions of their groups' first tokens, and their slots in `entry_table`.
//           A node that ends no group gets zeros and the slot -1
//   launch  (nodes, B) blocks, with a thread for each two values of an entry
//   order   that of the text, so an entry's bits are the same in any tree or chain
//   bad     a token on no page of the cache is left out
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "../common/mma.cuh"
#include "../kv/pages.cuh"
#include "mask.cuh"

namespace rtkernels::attention {

template <class T>
struct Pooling {
  Array<const T> values, gates;
  Array<const float> bias;
  kv::BlockTable table, entry_table;
  Indices prefix_lens, sizes;
  Array<const u32> mask;
  Array<T> entries;
  Array<int> positions, slots;
  int pages, size, rate_bits, overlap;
};

// A softmax that takes one term at a time.
struct RunningMean {
  float most = -3e38f, weight = 0, sum = 0;

  __device__ void add(float gate, float value) {
    const float raised = fmaxf(most, gate), kept = expf(most - raised), share = expf(gate - raised);
    most = raised, weight = fmaf(weight, kept, share), sum = fmaf(sum, kept, share * value);
  }
};

template <class T, int kThreads, int kSharedBytes>
__global__ void __launch_bounds__(kThreads) pool_entries(const __grid_constant__ Pooling<T> args) {
  struct Group {
    kv::Place places[kThreads];
  };
  auto& group = shared_memory<Group, kSharedBytes>();
  pdl_wait();
  pdl_trigger();

  // 1. Find whether this node ends a group, and where its entry belongs.
  const int request = blockIdx.y, node = blockIdx.x, rate = 1 << args.rate_bits, span = rate << args.overlap;
  const i64 prefix = clamp(args.prefix_lens(request), -1, 1 << 30);
  const u32* path = args.mask.data ? args.mask.at(request, node) : nullptr;
  const int depth = path ? depth_on(path, node) : node, end = prefix + depth + 1;
  const bool ends_group = prefix >= 0 && depth >= 0 && node < args.sizes(request) && end % rate == 0;
  u32* entry = reinterpret_cast<u32*>(args.entries.at(request, node)) + threadIdx.x;
  if (threadIdx.x == 0) {
    const i64 index = !ends_group ? -1 : path ? (prefix >> args.rate_bits) + node : (end >> args.rate_bits) - 1;
    const kv::Place place = args.entry_table.find(kv::IndexRow(args.entry_table.pages, request), 0, index);
    const bool has_page = place.within(args.entry_table.int32_pages());
    args.slots.at(request)[node] = has_page ? (place.page << args.entry_table.page_bits) + place.offset : -1;
    args.positions.at(request)[node] = ends_group ? end - rate : 0;
  }
  if (!ends_group) {
    if (2 * threadIdx.x < args.size) *entry = 0;
    return;
  }

  // 2. A thread finds each token of the group: in the prefix, or among the node's ancestors.
  if (threadIdx.x < span) {
    int token = end - span + threadIdx.x;
    if (path && token >= prefix) token = prefix + ancestor_on(path, token - prefix);
    group.places[threadIdx.x] = args.table.find(kv::IndexRow(args.table.pages, request), 0, token);
  }
  __syncthreads();
  if (2 * threadIdx.x >= args.size) return;

  // 3. Pool them, loading several before any is used.
  constexpr int kAtOnce = 8;
  RunningMean low, high;
#pragma unroll 1
  for (int first = 0; first < span; first += kAtOnce) {
    u32 values[kAtOnce], gates[kAtOnce];
    float2 biases[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const kv::Place place = group.places[min(first + i, span - 1)];
      const int column = 2 * threadIdx.x + (first + i < rate ? 0 : args.size);
      values[i] = gates[i] = 0, biases[i] = {-infinity(), -infinity()};
      if (first + i >= span || !place.within(args.pages)) continue;
      values[i] = *reinterpret_cast<const u32*>(args.values.at(place.page, place.offset) + column);
      gates[i] = *reinterpret_cast<const u32*>(args.gates.at(place.page, place.offset) + column);
      biases[i] = *reinterpret_cast<const float2*>(args.bias.at((first + i) & (rate - 1)) + column);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      low.add(T::low(gates[i]) + biases[i].x, T::low(values[i]));
      high.add(T::high(gates[i]) + biases[i].y, T::high(values[i]));
    }
  }
  *entry = T::pack(low.sum / low.weight, high.sum / high.weight);
}

}  // namespace rtkernels::attention
