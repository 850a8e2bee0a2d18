// One request's scores, for a draft in which each candidate's depends on the candidate before it.
#pragma once

#include "draft.cuh"

namespace rtkernels::tree {

// [levels, width, width]. Threads share them out as if `width` were 2 ^ width_bits.
struct PairDraft {
  const Array<const float>& log_probs;
  int request, levels, width, width_bits;

  __device__ const float* row(int level, int previous) const { return log_probs.at(request, level, previous); }
  __device__ float at(int level, int previous, int candidate) const { return row(level, previous)[candidate]; }
  __device__ int low_index(int flat) const { return flat & ((1 << width_bits) - 1); }
};

// The block checks every score. A bad one sets `status` and lowers `levels` to its position; both are in shared memory.
// This also brings the scores into the L1 cache, from where the search reads them.
template <int kThreads>
__device__ void check_pairs(const PairDraft& draft, int& levels, int& status) {
  constexpr int kLoads = 8;  // in flight at once
  const int pairs = 1 << 2 * draft.width_bits, step = max(kThreads >> 2 * draft.width_bits, 1);

  // A thread keeps to one pair of candidates, and visits it at every `step`-th position.
#pragma unroll 1
  for (int pair = threadIdx.x & (pairs - 1); pair < pairs; pair += kThreads) {
    const int previous = pair >> draft.width_bits, candidate = draft.low_index(pair);
    if (max(previous, candidate) >= draft.width) continue;
#pragma unroll 1
    for (int first = threadIdx.x >> 2 * draft.width_bits; first < draft.levels; first += kLoads * step) {
      const auto is_read = [&](int level) { return (level < draft.levels) & ((level > 0) | (previous == 0)); };
      const float* score = draft.row(first, previous) + candidate;
      bool clean = true;
#pragma unroll
      for (int i = 0; i < kLoads; ++i, score = pinned(score + step * draft.log_probs.stride[1]))
        clean &= (is_read(first + i * step) ? *score : 0.0f) <= kTolerance;
      if (clean) continue;

      // Something is wrong: look again, one by one.
#pragma unroll 1
      for (int level = first; level < first + kLoads * step; level += step) {
        const float value = is_read(level) ? draft.at(level, previous, candidate) : 0.0f;
        if (!(value <= kTolerance)) atomicOr(&status, value > 0 ? kPositive : kNotANumber), atomicMin(&levels, level);
      }
    }
  }
}

}  // namespace rtkernels::tree
