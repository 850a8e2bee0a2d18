// A block's merge sort, in shared memory. Each number finds its own place: among 32 by counting, and then in each
// merge by a binary search of the other run.
#pragma once

#include "../common/warp.cuh"

namespace rtkernels::logits {

template <int kThreads, int kMost, int kRun, class Number>
__device__ const Number* merge_runs(Number* from, Number* to, int count) {
  if constexpr (kRun < kMost) {
    if (count > kRun) {
      block_for<kThreads>(0, count, [&](int i) {
        const Number mine = from[i];
        const int other = (i & -kRun) ^ kRun;
        int at = other;  // a search that runs off the end sees the last number again, and is cut back below
#pragma unroll
        for (int step = kRun / 2; step > 0; step /= 2) {
          if (from[min(at + step, count) - 1] > mine) at += step;
        }
        if (from[min(at + 1, count) - 1] > mine) ++at;
        to[(i & ~kRun) + max(min(at, count) - other, 0)] = mine;
      });
      __syncthreads();
      return merge_runs<kThreads, kMost, 2 * kRun>(to, from, count);
    }
  }
  return from;
}

// Sorts up to kMost distinct numbers, greatest first, and returns the buffer that then holds them. `numbers` has zeros
// after them, up to a multiple of 32.
template <int kThreads, int kMost, class Number>
__device__ const Number* sort_descending(Number* numbers, Number* spare, int count) {
  block_for<kThreads>(0, count, [&](int i) {
    const Number mine = numbers[i];
    int place = i & -kWarp;
#pragma unroll
    for (int j = 0; j < kWarp; ++j) place += numbers[(i & -kWarp) + j] > mine;
    spare[place] = mine;
  });
  __syncthreads();
  return merge_runs<kThreads, kMost, kWarp>(spare, numbers, count);
}

}  // namespace rtkernels::logits
