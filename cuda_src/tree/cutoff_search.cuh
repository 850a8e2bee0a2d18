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

namespace rtkernels::tree {

// A path's ranks in 64 bits that compare as the ranks do. Zero ranks are implied. A rank r > 0 at a level is written
// level / 4 bits after the earlier ones as: a 1, two bits of 3 - level % 4, and r in Elias's gamma code with its unary
// part in ones. That takes at most 4 log2(r + 1) bits. The product of all (r + 1) counts paths that come no later than
// this one, so it is at most 2048 in a tree, and 44 bits are enough. The low five bits hold half the number used.
struct PathCode {
  u64 bits;

  // Ranks from this one on would take the path out of any tree.
  __device__ int rank_limit() const { return 1 << 21 >> (bits & 31); }

  __device__ PathCode then(int level, int rank) const {
    const int k = 31 - __clz(rank), length = 4 + 2 * k, used = 2 * (bits & 31);
    const u64 gamma = ((1u << k) - 1) << (k + 1) | (rank - (1 << k));
    const u64 field = u64(7 - level % 4) << (2 * k + 1) | gamma;
    return {(bits | field << (64 - level / 4 - used - length)) + length / 2};
  }
};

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
  static constexpr int kAttempts = 8;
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

  union {
    CutoffEstimator estimator;
    u16 by_bucket[kPool];
  };
  u16 node_of[kPool], slot_of[kNodes];
  int bucket_end[kThreads], warp_totals[kThreads / kWarp];

  // Returns the tree's size, or 0 if no cutoff was found. That takes ties by the thousand, or costs of wild scale.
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

    constexpr double kEveryPath = 1e300;
    double cutoff = estimate.cutoff < infinity() ? estimate.cutoff : kEveryPath, too_low = 0, too_high = infinity();
    int count_before = -1;
#pragma unroll 1
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      const Buckets buckets(cutoff == kEveryPath ? too_low : cutoff);
      const int count = expand(draft, cutoff, buckets);
      if (count <= kPool && (count > budget || cutoff == kEveryPath)) {
        const int size = min(count, budget + 1);
        sort(count, size, buckets);
        // expand() compares differences, so within a few roundings of the cutoff it may have missed a path.
        if (cost[slot_of[size - 1]] >= cutoff * (1 - 0x1p-40)) break;
        link(size, links, write);
        return size;
      }
      if (cutoff == kEveryPath) break;
      (count > kPool ? too_high : too_low) = cutoff;
      cutoff += __fdividef(fast_log2(aim()) - fast_log2(min(count, 2 * kPool)), estimate.slope);
      if (count == count_before && too_high == infinity()) cutoff = kEveryPath;  // perhaps there are no more
      if (cutoff <= too_low || cutoff >= too_high) cutoff = (too_low + too_high) / 2;
      count_before = count;
      __syncthreads();
      bucket_end[threadIdx.x] = 0;
      if (warp_id() == 1) seed_pool(draft);
      __syncthreads();
    }
    return 0;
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

  // Numbers the best `size` slots: a bucket sort by cost, then a count of who comes first inside each bucket. So far
  // bucket_end holds the buckets' sizes, and node_of each slot's place in its bucket.
  __device__ void sort(int count, int size, Buckets buckets) {
    const int in_bucket = bucket_end[threadIdx.x];
    bucket_end[threadIdx.x] = block_exclusive_sum(in_bucket, warp_totals) + in_bucket;
    __syncthreads();
    const auto bucket_begin = [&](int bucket) { return bucket > 0 ? bucket_end[bucket - 1] : 0; };
    block_for<kThreads>(0, count,
                        [&](int slot) { by_bucket[bucket_begin(buckets.of(cost[slot])) + node_of[slot]] = slot; });
    __syncthreads();
    block_for<kThreads>(0, count, [&](int at) {
      const int slot = by_bucket[at], bucket = buckets.of(cost[slot]);
      const int begin = bucket_begin(bucket), end = bucket_end[bucket];
      if (begin >= size) return;
      const i64 my_cost = __double_as_longlong(cost[slot]);
      const u64 my_code = code[slot].bits;
      int node = begin;
#pragma unroll 1
      for (int first = begin; first < end; first += 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int other = by_bucket[first + i < end ? first + i : at];
          const i64 its_cost = __double_as_longlong(cost[other]);
          const u64 its_code = code[other].bits;
          // Equal codes are one chain, where the shorter path has the lower slot.
          node += its_cost < my_cost + (its_code < my_code + (other < slot));
        }
      }
      node_of[slot] = node;
      if (node < size) slot_of[node] = slot;
    });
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
