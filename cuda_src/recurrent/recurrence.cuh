// The recurrence of slice.cuh, over a tree or a text.
//
// A tree is walked from its root to each node that has leaves, and those are then taken side by side. That repeats the
// shared nodes, but stores no state for any node, and does just the arithmetic of one-token decoding.
//
//   in      q and k [B, N, heads / group, K]; v [B, N, heads, V]; g [B, N, heads, 1 or K]; beta [B, N, heads]
//           state [slots, heads, V, K]. K <= 64 kRounds, and K and V are multiples of 8.
//   out     [B, N, heads, V]. Nodes past a request's count get zeros. Only `advance` changes the state, and it writes
//           no output if q is null. Walks that share a node write the same bits for it.
//   launch  grid (heads x blocks of rows, walkers, B). A tree's walkers share its walks; `advance` has one.
//   bad     a NaN reaches a node's descendants alone. No mask, parent or path makes an access go out of bounds.
//   PDL     see requests.cuh. Before its wait it reads the slot, only to have L2 fetch the state
#pragma once

#include "slice.cuh"

namespace rtkernels::recurrent {

constexpr int kMostNodes = 2049;

// A tree's walks, in shared memory. One is named by the parent of its leaves, which is -1 for a lone root.
template <class T, int kThreads>
struct Walks {
  static constexpr int kWords = kMostNodes / 32 + 1, kInner = -2;

  u32 ends[kWords];              // bit n + 1 is set if n names a walk
  i16 leaf_parents[kMostNodes];  // or kInner
  i16 nodes[kMostNodes];         // of the walk in hand
  int count;

  __device__ void clear() {
    block_for<kThreads>(0, kWords, [&](int i) { ends[i] = 0; });
  }

  __device__ void find(const Recurrence<T>& args, int request, int size) {
    block_for<kThreads>(0, args.requests.nodes, [&](int node) {
      const int parent = min(max(args.parents.at(request)[node], 0), node - 1);
      const bool is_leaf = (u32(args.first_child.at(request)[node]) >= size) & (node < size);
      kv::prefetch_to_l1(args.mask.at(request, node));
      leaf_parents[node] = is_leaf ? parent : kInner;
      if (is_leaf) atomicOr(ends + (parent + 1) / 32, 1u << (parent + 1) % 32);
    });
  }

  // By one warp. Parents precede their children, so the nodes' own order serves.
  __device__ void list(const Recurrence<T>& args, int request, int size, int end) {
    int listed = 0;
#pragma unroll 2
    for (int first = 0; first < size; first += kWarp) {
      const int node = first + lane_id();
      const bool takes = node <= end ? args.mask.at(request, end)[first / 32] >> lane_id() & 1
                                     : node < size && leaf_parents[node] == end;
      const u32 taken = __ballot_sync(kAllLanes, takes);
      if (takes) nodes[listed + __popc(taken & ~(~0u << lane_id()))] = node;
      listed += __popc(taken);
    }
    if (lane_id() == 0) count = listed;
  }
};

template <class T, int kRounds, int kRows, int kThreads, int kSharedBytes>
__global__ void __launch_bounds__(kThreads, kRounds > 2 ? 2 : 0) walk_tree(const __grid_constant__ Recurrence<T> args) {
  using Mine = Slice<T, kRounds, kRows, kThreads>;
  struct Memory {
    typename Mine::Stage stage;
    Walks<T, kThreads> walks;
  };
  auto& [stage, walks] = shared_memory<Memory, kSharedBytes>();
  Mine slice(args);
  const int request = blockIdx.z;
  if (blockIdx.y == 0) slice.prefetch();
  walks.clear();
  __syncthreads();
  pdl_wait();
  pdl_trigger();

  const i64 slot = args.requests.slots(request);
  const int size = args.requests.count(request);
  walks.find(args, request, size);
  for (int node = size + blockIdx.y; node < args.requests.nodes; node += gridDim.y) slice.write_zeros(node);
  __syncthreads();

  // The last nodes tend to be the deepest, and go to the blocks that start first.
  int turn = blockIdx.y;
#pragma unroll 1
  for (int word = size / 32; word >= 0; --word) {
#pragma unroll 1
    for (u32 ends = walks.ends[word]; ends; ends ^= 1u << 31 - __clz(ends)) {
      if (turn-- > 0) continue;
      turn = gridDim.y - 1;
      const int end = 32 * word + 30 - __clz(ends);
      const i16* nodes = walks.nodes;
      slice.load(slot);
      if (warp_id() == 0) walks.list(args, request, size, end);
      __syncthreads();
      slice.walk(stage, walks.count, [=](int i) { return Visit{nodes[i], nodes[i] <= end}; });
    }
  }
}

template <class Slice, class T>
__device__ void take_in_order(Slice& slice, typename Slice::Stage& stage, const Recurrence<T>& args) {
  const int request = blockIdx.z, count = args.requests.count(request);
  const i64 slot = args.requests.slots(request);
  for (int node = count; args.q.data && node < args.requests.nodes; ++node) slice.write_zeros(node);
  if (count == 0) return;
  slice.load(slot);
  slice.walk(stage, count, [&](int step) { return Visit{args.requests.node(request, step), true}; });
  slice.store(slot);
}

template <class T, int kRounds, int kRows, int kThreads, int kSharedBytes>
__global__ void __launch_bounds__(kThreads) advance(const __grid_constant__ Recurrence<T> args) {
  using Mine = Slice<T, kRounds, kRows, kThreads>;
  auto& stage = shared_memory<typename Mine::Stage, kSharedBytes>();
  Mine slice(args);
  slice.prefetch();
  args.requests.begin();
  take_in_order(slice, stage, args);  // lint: allow
  args.requests.end();
}

}  // namespace rtkernels::recurrent
