// A block finds where a filter cuts a row: the greatest logit such that the tokens which reach it weigh enough. For
// top-k each token weighs 1, and for top-p its probability.
//
// This is a weighted radix selection. Each round spreads the range of keys that is left over a histogram, and keeps the
// bin in which the running total reaches the goal. Weights are integers, so the order of the atomics can't matter.
#pragma once

#include "../common/warp.cuh"
#include "pack.cuh"

namespace rtkernels::logits {

// One round's histogram of the logits from `least` to `most`. Bin 0 has the greatest.
template <class T>
struct Round {
  u32 *low, *high;  // the bins' two words
  float least, most;
  u32 top_key;
  int shift;

  __device__ u32 bin(u32 bits) const { return (top_key - key_of<T>(bits)) >> shift; }
  __device__ void count(u32 bin) const { atomicAdd(&low[bin], 1); }

  // Shared memory has no 64-bit atomic add, so whoever overflows the low word carries into the high one.
  __device__ void add(u32 bin, u64 weight) const {
    const u32 carry = (atomicAdd(&low[bin], u32(weight)) + weight) >> 32;
    if (carry != 0) atomicAdd(&high[bin], carry);
  }
};

// Lives in shared memory. It has a bin for each thread of the block.
template <class T>
class CutoffSearch {
 public:
  static constexpr int kBinBits = 10, kThreads = 1 << kBinBits;

  // The cutoff between `least` and `most`, which are values of T, or `least` if all those tokens weigh too little.
  // `fill(round)` adds the tokens in the round's range, and `goal(total)` is the weight wanted, given that of them all.
  template <class Fill, class Goal>
  __device__ float run(float least, float most, Fill fill, Goal goal) {
    u32 bottom = key_of<T>(Format<T>::bits(least)), top = key_of<T>(Format<T>::bits(most));
    u64 wanted = 0;
#pragma unroll 1
    while (bottom < top) {
      const int shift = max(32 - __clz(top - bottom) - kBinBits, 0);
      low[threadIdx.x] = high[threadIdx.x] = 0;
      __syncthreads();
      fill(Round<T>{low, high, logit_of<T>(bottom), logit_of<T>(top), top, shift});
      __syncthreads();
      sum_by_warp();
      __syncthreads();
      if (warp_id() == 0) choose_bin(wanted, goal);
      __syncthreads();
      if (chosen.bin < 0) break;
      top -= u32(chosen.bin) << shift;
      bottom = max(bottom, top - ((1u << shift) - 1));
      if ((wanted = chosen.wanted) == 0) break;
    }
    return logit_of<T>(bottom);
  }

 private:
  struct Choice {
    u64 wanted;  // of the bin's own weight; 0 if that is all of it, which ends the search
    int bin;     // -1 if the goal isn't reached
  };

  __device__ void sum_by_warp() {
    const auto sum = [](u32 value) { return u64(__reduce_add_sync(kAllLanes, value)); };
    const u32 word = low[threadIdx.x];
    const u64 total = sum(word & 0xffff) + (sum(word >> 16) << 16) + (sum(high[threadIdx.x]) << 32);
    if (lane_id() == 0) warp_totals[warp_id()] = total;
  }

  __device__ static u64 running_total(u64 value) {
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const u64 below = __shfl_up_sync(kAllLanes, value, step);
      if (lane_id() >= step) value += below;
    }
    return value;
  }

  // By one warp: finds the 32 bins in which the goal is reached, and then the bin. `wanted` is 0 in the first round.
  template <class Goal>
  __device__ void choose_bin(u64 wanted, Goal goal) {
    const u64 of_warp = warp_totals[lane_id()], through_warp = running_total(of_warp);
    if (wanted == 0) wanted = max(goal(__shfl_sync(kAllLanes, through_warp, kWarp - 1)), u64(1));
    const int warp = __ffs(__ballot_sync(kAllLanes, through_warp >= wanted)) - 1;
    if (warp < 0) {
      if (lane_id() == 0) chosen = {0, -1};
      return;
    }
    wanted -= __shfl_sync(kAllLanes, through_warp - of_warp, warp);
    const int bin = warp * kWarp + lane_id();
    const u64 own = u64(high[bin]) << 32 | low[bin], through = running_total(own), before = through - own;
    if (before < wanted && wanted <= through) chosen = {wanted == through ? 0 : wanted - before, bin};
  }

  u32 low[kThreads], high[kThreads];
  u64 warp_totals[kWarp];
  Choice chosen;
};

}  // namespace rtkernels::logits
