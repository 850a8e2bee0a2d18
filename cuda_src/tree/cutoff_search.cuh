// The parallel search. The tree is the first `budget` paths of a total order, so there is no need to find them in turn:
//
//   1. guess a cutoff cost that somewhat more than `budget` paths meet (cutoff_estimate.cuh);
//   2. expand: list every path that meets it. Too few, or too many for the pool: move the cutoff and list again;
//   3. sort the list, and keep its head.
//
// Expansion goes in rounds by the number of non-zero ranks, not by depth. A node's child of rank r > 0 is the *head* of
// a chain of rank-0 descendants, which one thread walks. A path in the tree has at most log2(budget) non-zero ranks, so
// there are few rounds however deep the draft is. Atomics hand out the pool's slots, but the sort's order is total, so
// the result doesn't depend on timing.
#pragma once

#include "cutoff_estimate.cuh"
#include "path_code.cuh"

namespace rtkernels::tree {

// How a path continues its parent, which is a slot of the pool.
struct Step {
  u32 bits;

  __device__ static Step make(int parent, int depth, int rank) { return {u32(parent << 19 | depth << 12 | rank)}; }
  __device__ int parent() const { return bits >> 19; }
  __device__ int depth() const { return bits >> 12 & 0x7f; }
  __device__ int rank() const { return bits & 0xfff; }
};

template <int kThreads, int kNodes, int kPool>
struct CutoffSearch {
  static_assert(kNodes <= 2049 && kPool <= 8192, "PathCode and Step have room for no more");
  static constexpr int kPhases = 2 * 12;  // 11 non-zero ranks, and a round that finds nothing
  static constexpr int kAttempts = 8, kCrowd = 192;
  static constexpr int kLanes = kNodes <= 129 ? 4 : 1;  // that share a chain: small trees have lanes to spare
  static constexpr int kBatch = 4;                      // nodes of a chain that a lane writes at once

  // The pool. Siblings of rank 1, 2, ... are neighbours, and a chain's slots ascend.
  double cost[kPool];
  PathCode code[kPool];
  alignas(16) Step step[kPool];

  double greedy_step[kMaxDepth + kLanes * kBatch];  // rank 0's cost at each level
  double greedy[2 * kMaxDepth];                     // the all-zero path's at each depth, then infinity
  Estimate estimate;
  int added[kPhases];  // slots taken in each phase of an expansion
  int crowded;         // whether a bucket that the tree needs holds more than kCrowd

  union {
    CutoffEstimator estimator;
    u16 by_bucket[kPool];
  };
  u16 node_of[kPool], slot_of[kNodes];
  int bucket_end[kThreads], warp_totals[kThreads / kWarp];

  // Writes the tree's first nodes, and returns their number. That is all of them unless no cutoff suits: where the
  // paths run out, as candidates are masked; or where they tie by the thousand; or for costs of wild scale.
  __device__ int run(const Draft& draft, int budget, Links<kNodes>& links, const NodeWriter& write) {
    const auto aim = [&] { return budget * fminf(2.5f, rsqrtf(budget * (1.0f / kPool))); };
    bucket_end[threadIdx.x] = 0;
    if (warp_id() == 0) {
      const Estimate found = estimator.cutoff_for(draft, aim());
      if (lane_id() == 0) estimate = found;
    } else if (warp_id() == 1) {
      sum_greedy_path(draft);
      seed_pool(draft);
    } else {
      write.prefetch_tokens<kThreads>(draft, 2);
    }
    __syncthreads();

    double cutoff = estimate.cutoff < infinity() ? estimate.cutoff : 0, too_low = 0, too_high = infinity();
    int count = -1;
#pragma unroll 1
    for (int attempt = 1;; ++attempt) {
      const int count_before = count;
      count = expand(draft, cutoff, Buckets(cutoff));
      const bool ran_out = too_high == infinity() && (count == count_before || estimate.sees_no_more());
      if (count <= kPool ? count > budget || ran_out || attempt >= kAttempts : cutoff == too_low) break;
      (count > kPool ? too_high : too_low) = cutoff;
      cutoff += __fdividef(fast_log2(aim()) - fast_log2(min(count, 2 * kPool)), estimate.slope);
      if (cutoff <= too_low || cutoff >= too_high) cutoff = (too_low + too_high) / 2;
      if (attempt >= kAttempts || !(cutoff < infinity())) cutoff = too_low;
      __syncthreads();
      bucket_end[threadIdx.x] = 0;
      if (warp_id() == 1) seed_pool(draft);
      __syncthreads();
    }

    int size = 1;
    if (count <= kPool) {
      size = min(count, budget + 1);
      sort(count, size, Buckets(cutoff));
      // expand() compares differences, so within a few roundings of the cutoff it may have missed a path.
      if (cost[slot_of[size - 1]] >= cutoff * (1 - 0x1p-40)) size = 1;
    }
    link(size, links, write);
    return size;
  }

  // Of a node that `run` wrote.
  __device__ Path path(int node) const {
    const int slot = slot_of[node];
    return {cost[slot], code[slot], step[slot].depth(), step[slot].rank()};
  }

 private:
  // kThreads equal ranges of cost.
  struct Buckets {
    float scale;

    __device__ Buckets(float range) : scale(__fdividef(kThreads, fminf(fmaxf(range, 1e-30f), 1e30f))) {}
    __device__ int of(float cost) const { return fminf(cost * scale, kThreads - 1); }
  };

  __device__ void sum_greedy_path(const Draft& draft) {
    for (int level = lane_id(); level < kMaxDepth; level += kWarp) {
      greedy_step[level] = draft.cost_or_infinity(level, 0);
      greedy[level] = greedy[kMaxDepth + level] = infinity();
    }
    __syncwarp();
    if (lane_id() != 0) return;
    double sum = greedy[0] = 0;
#pragma unroll 1
    for (int first = 0; first < draft.levels; first += 16) {
      double steps[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) steps[i] = greedy_step[first + i];
#pragma unroll
      for (int i = 0; i < 16; ++i) greedy[first + i + 1] = sum += steps[i];
    }
  }

  // One warp puts the whole all-zero path into the pool. An expansion keeps as much of it as meets the cutoff.
  __device__ void seed_pool(const Draft& draft) {
    __syncwarp();
    if (lane_id() < kPhases) added[lane_id()] = 0;
    if (lane_id() == 0) slot_of[0] = crowded = 0;
#pragma unroll 1
    for (int depth = lane_id(); depth <= draft.levels; depth += kWarp) {
      cost[depth] = greedy[depth];
      code[depth] = {0};
      step[depth] = Step::make(max(depth - 1, 0), depth, 0);
    }
  }

  // Fills the pool with the root and all paths that cost at most `cutoff`. Returns their number, or one above kPool.
  __device__ int expand(const Draft& draft, double cutoff, Buckets buckets) {
    const auto reached = [&](int depth) { return __ballot_sync(kAllLanes, greedy[depth] <= cutoff); };
    int begin = 0;  // this round's slots, its heads and their chains, are [begin, end)
    int end = 1 + __popc(reached(1 + lane_id())) + __popc(reached(33 + lane_id()));
#pragma unroll 1
    for (int phase = 0;; phase += 2) {
#pragma unroll 1
      for (int first = begin + warp_id() * kWarp; first < end; first += kThreads) {
        // Each slot comes by here once, so this is where the sort's buckets are counted.
        const int slot = first + lane_id(), place = slot < end ? atomicAdd(&bucket_end[buckets.of(cost[slot])], 1) : 0;
        branch(draft, slot, cutoff, end, added[phase]);
        if (slot < end) node_of[slot] = place;
      }
      __syncthreads();
      begin = end;
      end += added[phase];
      if (end == begin || end > kPool) return end;
#pragma unroll 1
      for (int first = begin + warp_id() * (kWarp / kLanes); first < end; first += kThreads / kLanes) {
        grow_chain(draft, first + lane_id() / kLanes, cutoff, end, added[phase + 1]);
      }
      __syncthreads();
      end += added[phase + 1];
      if (end > kPool) return end;
    }
  }

  // The last i for which holds(i), which is true from 0 up to some point. A four-way search, whose three probes
  // overlap. `stride` is a power of four, and four times it is beyond the answer.
  template <class Holds>
  __device__ static int last_that(Holds holds, int stride) {
    int last = 0;
#pragma unroll 1
    for (; stride > 0; stride >>= 2)
      last += stride * (holds(last + stride) + holds(last + 2 * stride) + holds(last + 3 * stride));
    return last;
  }

  // Gives each child of `slot` with a non-zero rank a slot at `end + taken`. A whole warp calls this.
  __device__ void branch(const Draft& draft, int slot, double cutoff, int end, int& taken) {
    constexpr int kFew = 4;
    const int mine = min(slot, end - 1), depth = step[mine].depth();
    const int limit = code[mine].rank_limit(), ranks = min(slot < end && depth < draft.levels ? draft.width : 0, limit);
    const float least = __double2float_ru(cost[mine] - cutoff);
    const float* row = pinned(draft.row(depth));
    const auto within = [&](int rank) { return int((rank < ranks ? row[u32(rank)] : -infinity()) >= least); };
    int digits = 0;
#pragma unroll
    for (int rank = 1; rank < kNodes - 1; rank *= 4) digits += within(rank);
    int children = last_that(within, 1 << 2 * digits >> 2);

    const int first = children > 0 ? end + atomicAdd(&taken, children) : 0;
    if (first + children > kPool) children = 0;
    const u32 eldest = Step::make(slot, depth + 1, 1).bits;
#pragma unroll
    for (int i = 0; i < kFew; ++i) {
      if (i < children) step[first + i] = {eldest + i};
    }
    // The rest are written by their own lane if many lanes have some, and else by all lanes for one after another.
    u32 owners = __ballot_sync(kAllLanes, children > kFew);
    if (owners == 0) return;
    if (__reduce_max_sync(kAllLanes, children) < 24 * __popc(owners)) {
#pragma unroll 1
      for (int i = kFew - first % 4; i + 4 <= children; i += 4) {  // four at once, where they are aligned
        *reinterpret_cast<uint4*>(step + first + i) = {eldest + i, eldest + i + 1, eldest + i + 2, eldest + i + 3};
      }
#pragma unroll
      for (int back = 1; back < 4; ++back) {
        if (const int i = children - back; i >= kFew) step[first + i] = {eldest + i};
      }
      return;
    }
    for (; owners != 0; owners &= owners - 1) {
      const int owner = __ffs(owners) - 1;
      const int its_first = __shfl_sync(kAllLanes, first, owner), count = __shfl_sync(kAllLanes, children, owner);
      const u32 its_eldest = __shfl_sync(kAllLanes, eldest, owner);
#pragma unroll 1
      for (int i = kFew + lane_id(); i < count; i += kWarp) step[its_first + i] = {its_eldest + i};
    }
  }

  // Completes the slot `head`, and adds its rank-0 descendants at `end + taken`. A whole warp calls this.
  __device__ void grow_chain(const Draft& draft, int head, double cutoff, int end, int& taken) {
    const int share = lane_id() % kLanes;
    const bool leads = head < end && share == 0;
    const Step to = step[min(head, end - 1)];
    const int depth = to.depth();
    const PathCode above = code[to.parent()];
    double sum = cost[to.parent()] + draft.cost(depth - 1, to.rank());
    const double *ahead = greedy + depth, limit = cutoff + ahead[0] - sum;
    const int length = last_that([&](int steps) { return int(ahead[steps] <= limit); }, draft.levels <= 16 ? 4 : 16);
    int first = leads && length > 0 ? end + atomicAdd(&taken, length) : kPool;
    const PathCode path = above.then(depth - 1, to.rank());
    if (leads) cost[head] = sum, code[head] = path;
    if constexpr (kLanes > 1) first = __shfl_sync(kAllLanes, first, lane_id() - share);
    if (length == 0 || first + length > kPool) return;

#pragma unroll 1
    for (int done = 0; done < length; done += kLanes * kBatch) {
      double sums[kBatch];
#pragma unroll
      for (int i = 0; i < kLanes * kBatch; ++i) {
        sum += (greedy_step + depth + done)[i];
        if (i < kBatch || i / kBatch == share) sums[i % kBatch] = sum;
      }
      const int mine = done + share * kBatch, at = first + mine, left = length - mine;
      const u32 next = Step::make(at - 1, depth + mine + 1, 0).bits;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < left)
          (cost + at)[i] = sums[i], (code + at)[i] = path, (step + at)[i] = {next + Step::make(i, i, 0).bits};
      }
    }
    if (share == 0) step[first] = Step::make(head, depth + 1, 0);
  }

  struct Key {
    i64 cost;
    u64 code;
    int slot;

    // Equal codes are one chain, where the shorter path has the lower slot.
    __device__ bool before(Key other) const { return cost < other.cost + (code < other.code + (slot < other.slot)); }
  };

  __device__ Key key(int slot) const { return {__double_as_longlong(cost[slot]), code[slot].bits, slot}; }

  // Numbers the best `size` slots: a bucket sort by cost, then a count of who comes first inside each bucket. So far
  // bucket_end holds the buckets' sizes, and node_of each slot's place in its bucket.
  __device__ void sort(int count, int size, Buckets buckets) {
    const int in_bucket = bucket_end[threadIdx.x], in_earlier = block_exclusive_sum(in_bucket, warp_totals);
    if (in_bucket > kCrowd && in_earlier < size) atomicOr(&crowded, 1);
    bucket_end[threadIdx.x] = in_earlier + in_bucket;
    __syncthreads();
    if (crowded) return merge_sort(count, size);
    const auto bucket_begin = [&](int bucket) { return bucket > 0 ? bucket_end[bucket - 1] : 0; };
    block_for<kThreads>(0, count,
                        [&](int slot) { by_bucket[bucket_begin(buckets.of(cost[slot])) + node_of[slot]] = slot; });
    __syncthreads();
    block_for<kThreads>(0, count, [&](int at) {
      const int slot = by_bucket[at], bucket = buckets.of(cost[slot]);
      const int begin = bucket_begin(bucket), end = bucket_end[bucket];
      if (begin >= size) return;
      const Key mine = key(slot);
      int node = begin;
#pragma unroll 1
      for (int first = begin; first < end; first += 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i) node += key(by_bucket[first + i < end ? first + i : at]).before(mine);
      }
      node_of[slot] = node;
      if (node < size) slot_of[node] = slot;
    });
    __syncthreads();
  }

  // The same, in a time that doesn't grow with the ties. Each slot finds its place in the neighbouring sorted stretch.
  __device__ void merge_sort(int count, int size) {
    u16 *from = by_bucket, *to = node_of;
    block_for<kThreads>(0, count, [&](int slot) { from[slot] = slot; });
    __syncthreads();
#pragma unroll 1
    for (int length = 1; length < count; length *= 2) {
      block_for<kThreads>(0, count, [&](int at) {
        const Key mine = key(from[at]);
        const int theirs = (at ^ length) & -length;
        int before = 0;
#pragma unroll 1
        for (int stride = length; stride > 0; stride /= 2) {
          const int probe = theirs + before + stride - 1;
          if (before + stride <= length && probe < count && key(from[probe]).before(mine)) before += stride;
        }
        to[(at & ~length) + before] = mine.slot;
      });
      __syncthreads();
      u16* sorted = to;
      to = from, from = sorted;
    }
    block_for<kThreads>(0, size, [&](int node) { slot_of[node] = from[node]; });
    __syncthreads();
    block_for<kThreads>(0, size, [&](int node) { node_of[slot_of[node]] = node; });
    __syncthreads();
  }

  // A node's parent and elder siblings come before it, so they are in the tree too. On return the parents are visible
  // to all threads, and the other links are after a barrier.
  __device__ void link(int size, Links<kNodes>& links, const NodeWriter& write) {
    block_for<kThreads>(1, size, [&](int node) {
      const int slot = slot_of[node];
      const Step to = step[slot];
      const int parent = links.parent[node] = node_of[to.parent()];
      if (to.rank() == 0) links.first_child[parent] = node;
      if (to.rank() >= 2) links.next_sibling[node_of[slot - 1]] = node;
    });
    __syncthreads();
    block_for_from_last<kThreads>(size, [&](int node) {
      const int slot = slot_of[node];
      const Step to = step[slot];
      write(node, to.depth(), to.rank(), cost[slot]);
      if (to.rank() == 1) links.next_sibling[links.first_child[links.parent[node]]] = node;
    });
  }
};

}  // namespace rtkernels::tree
