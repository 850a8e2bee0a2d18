// The usual search through a draft of pairs. It ranks nothing until the end:
//
//   1. list, a position at a time, every path that costs less than a cutoff, and count them in a histogram of costs;
//   2. now and then lower the cutoff to the end of the bin that holds the `budget`-th best path so far;
//   3. sort the paths that meet the last cutoff, with the bins as buckets, and keep the head of that list.
//
// The cutoff never falls below the cost of the tree's last node, and no path costs less than its parent, so nothing is
// missed. Atomics hand out the pool's slots, but the sort's order is total, so the result doesn't depend on timing.
#pragma once

#include "cutoff_search.cuh"
#include "pair_draft.cuh"

namespace rtkernels::tree {

// 64 bins to an octave of cost, from 2^-6 to 2^10, read off a double's high word. The outermost take all beyond them.
struct CostBins {
  static constexpr int kCount = 1024, kShift = 20 - 6, kFirst = (1023 - 6) << 6;

  __device__ static int of(double cost) { return min(max((__double2hiint(cost) >> kShift) - kFirst, 0), kCount - 1); }
};

// Admits the costs in the bins up to a given one, but never infinity.
struct BinCutoff {
  int high_word;

  __device__ static BinCutoff after(int bin) {
    return {bin < CostBins::kCount - 1 ? (CostBins::kFirst + bin + 1) << CostBins::kShift : 0x7ff00000};
  }
  __device__ bool admits(double cost) const { return __double2hiint(cost) < high_word; }
};

// A thread tries kEach candidates at once.
template <int kThreads, int kNodes, int kPool, int kEach>
struct PairHistogramSearch {
  static_assert(kEach == 1 || kEach == 2 || kEach == 4, "expand() takes kEach / 2 for its logarithm");
  static constexpr int kFew = 64;  // the cutoff is lowered after a position that lists more paths than this

  // The sort is quadratic within a bin, so it takes only so many paths beyond the budget.
  __device__ static constexpr int most_sorted(int budget) { return budget + budget / 2 + 96; }
  static_assert(most_sorted(kNodes) <= kPool && kPool <= 8192, "the pool must hold them, and Step must address it");

  // The pool, in order of depth. Slot 0 is the root.
  union {
    double cost[kPool];
    u16 next_in_family[kNodes];
  };
  Step step[kPool];
  int added[kMaxDepth];  // slots taken at each position

  alignas(16) int bins[CostBins::kCount];  // the number of paths in each, which is complete up to the cutoff
  int warp_totals[kThreads / kWarp];
  BinCutoff cutoff;
  int admitted;  // paths that met the cutoff when it was set

  u16 by_bin[most_sorted(kNodes)], node_of[kPool];
  int family[kNodes];  // a node's children, in any order: a list through next_in_family that ends with 0

  __device__ void clear() {
    block_for<kThreads>(0, CostBins::kCount, [&](int bin) { bins[bin] = bin == 0; });
    if (threadIdx.x < kMaxDepth) added[threadIdx.x] = 0;
    if (threadIdx.x == 0) cost[0] = 0, step[0] = Step::make(0, 0, 0), cutoff = BinCutoff::after(CostBins::kCount - 1);
  }

  // Returns the tree's size, or 0 if too many paths share the last bin. That takes masses of ties, or costs of wild
  // scale. On return the parents are visible to all threads, and the other links are after a barrier.
  __device__ int run(const PairDraft& draft, int budget, Links<kNodes>& links, const NodeWriter& write) {
    int begin = 0, end = 1;      // the slots of the deepest paths
    int level = 0, counted = 0;  // the next position to list, and the first that the histogram hasn't seen
#pragma unroll 1
    for (bool done = false; !done;) {
      // 1. List the children of the deepest paths.
      if (level < draft.levels) expand(draft, level, begin, end, level == counted);
      __syncthreads();
      begin = end, end += added[level++];
      const bool full = end > kPool, many = end - begin > kFew && level > counted;
      done = !full && (level >= draft.levels || begin == end);
      counted = max(counted, level);

      // 2. Lower the cutoff, unless there is so little to list that it wouldn't pay.
      if (!(full || many || done)) continue;
      lower_cutoff(budget, done);
      if ((full || done) && admitted > most_sorted(budget)) return 0;

      // If paths that only earlier cutoffs let in fill the pool, or would be most of the work, list again from the
      // root.
      if (full || (!done && end - begin > 2 * admitted + kThreads / 2)) {
        if (threadIdx.x < kMaxDepth) added[threadIdx.x] = 0;
        level = begin = 0, end = 1;
        __syncthreads();
      }
    }

    // 3. Sort, and write the nodes.
    const int size = min(admitted, budget + 1);
    sort(end, size, write);
    link(size, links);
    return size;
  }

 private:
  // Gives a slot after `end` to each child of [begin, end) that meets the cutoff. If it `counts`, they go into the
  // histogram too, even those that don't fit.
  __device__ void expand(const PairDraft& draft, int level, int begin, int end, bool counts) {
    const int team_bits = max(draft.width_bits - kEach / 2, 0);  // 2 ^ team_bits threads share a parent
    const int first = (threadIdx.x & ((1 << team_bits) - 1)) * kEach;
    const BinCutoff limit = cutoff;
#pragma unroll 1
    for (int parent = begin + (threadIdx.x >> team_bits); parent < end; parent += kThreads >> team_bits) {
      const double above = cost[parent];
      const float* row = pinned(draft.row(level, step[parent].rank()) + first);
      double sums[kEach];
      int children = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        sums[i] = above + cost_of(first + i < draft.width ? row[i] : -infinity());
        children += limit.admits(sums[i]);
      }
      if (children == 0) continue;

      int slot = end + atomicAdd(&added[level], children);
      const u32 eldest = unhoisted(Step::make(parent, level + 1, first).bits);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const bool keeps = limit.admits(sums[i]);
        if (keeps & counts) atomicAdd(&bins[CostBins::of(sums[i])], 1);
        if (keeps & (slot < kPool)) cost[slot] = sums[i], step[slot] = {eldest + i};
        slot += keeps;
      }
    }
  }

  // Finds the bin at which the running count passes the budget, or else the last one. Before the sort, it also replaces
  // each bin's count with the place where that bin begins.
  __device__ void lower_cutoff(int budget, bool before_sort) {
    constexpr int kMine = CostBins::kCount / kThreads;
    const int first = threadIdx.x * kMine;
    int counts[kMine], total = 0;
#pragma unroll
    for (int i = 0; i < kMine; ++i) total += counts[i] = bins[first + i];
    int before = block_exclusive_sum(total, warp_totals);
#pragma unroll
    for (int i = 0; i < kMine; before += counts[i++]) {
      const int bin = first + i, through = before + counts[i];
      if (before_sort) bins[bin] = before;
      if (before <= budget && (through > budget || bin == CostBins::kCount - 1))
        cutoff = BinCutoff::after(bin), admitted = through;
    }
    __syncthreads();
  }

  // Whether slot a's candidates come before slot b's in lexicographic order. Both climb to where their paths part.
  __device__ bool spelled_before(int a, int b) const {
    int a_turn = -1, b_turn = -1;  // a path that ends there comes first
#pragma unroll 1
    while (a != b) {
      const Step last = step[max(a, b)];
      if (a > b) {
        a = last.parent(), a_turn = last.rank();
      } else {
        b = last.parent(), b_turn = last.rank();
      }
    }
    return a_turn < b_turn;
  }

  // Numbers the admitted paths among the first `listed` slots, and writes the best `size` of them.
  __device__ void sort(int listed, int size, const NodeWriter& write) {
    // Deal them into their bins. That moves each entry of `bins` from its bin's beginning to its end.
    block_for<kThreads>(0, listed, [&](int slot) {
      if (cutoff.admits(cost[slot])) by_bin[atomicAdd(&bins[CostBins::of(cost[slot])], 1)] = slot;
    });
    __syncthreads();

    // Count who comes first inside the bin: by cost, and only then, for the rare ties, by candidates.
    block_for<kThreads>(0, admitted, [&](int at) {
      const int slot = by_bin[at], bin = CostBins::of(cost[slot]);
      const int begin = bin > 0 ? bins[bin - 1] : 0, end = bins[bin];
      const auto bits_at = [&](int place) { return __double_as_longlong(cost[by_bin[place]]); };
      const i64 mine = bits_at(at);
      int node = begin, ties = 0;
#pragma unroll 1
      for (int first = begin; first < end; first += 4) {
#pragma unroll
        for (int other = first; other < first + 4; ++other) {
          const i64 its = bits_at(min(other, end - 1));
          node += (other < end) & (its < mine), ties += (other < end) & (its == mine);
        }
      }
#pragma unroll 1
      for (int other = begin; ties > 1 && other < end; ++other) {
        if (bits_at(other) == mine) node += spelled_before(by_bin[other], slot);
      }
      node_of[slot] = node;
      if (node < size) family[node] = 0, write(node, step[slot].depth(), step[slot].rank(), cost[slot]);
    });
    __syncthreads();
  }

  // Each node joins its parent's family, and then looks through it for the sibling just before itself.
  __device__ void link(int size, Links<kNodes>& links) {
    block_for<kThreads>(0, admitted, [&](int at) {
      const int slot = by_bin[at], node = node_of[slot], parent = node_of[step[slot].parent()];
      if (0 < node && node < size)
        links.parent[node] = parent, next_in_family[node] = atomicExch(&family[parent], node);
    });
    __syncthreads();
    block_for_from_last<kThreads>(size - 1, [&](int i) {
      const int node = i + 1, parent = links.parent[node];
      int elder = 0;
#pragma unroll 1
      for (int other = family[parent]; other != 0; other = next_in_family[other])
        elder = max(elder, other < node ? other : 0);
      (elder > 0 ? links.next_sibling[elder] : links.first_child[parent]) = node;
    });
  }
};

}  // namespace rtkernels::tree
