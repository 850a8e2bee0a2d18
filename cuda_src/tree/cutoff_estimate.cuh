// Estimates the cost below which a given number of paths lie, without visiting any.
//
// Z(b), the sum of 2^(-b * cost) over all paths, factors by position: Z = z_1 (1 + z_2 (1 + ...)), where z_l sums over
// the ranks of position l. The saddle-point formula turns Z into a count: about Z(b) 2^(b t) / (1 + s sqrt(2 pi))
// paths cost at most t, at the b that makes this least, where s^2 = b^2 (ln Z)''. Each lane tries one b.
//
// The count is usually right within a factor of two. It only steers the search, which is exact whatever it is given.
#pragma once

#include "draft.cuh"

namespace rtkernels::tree {

struct Estimate {
  float cutoff;
  float slope;  // raising the cutoff by 1 multiplies the count by about 2^slope

  // The flattest slopes win only if the paths run out, or grow very dear, before there are enough.
  __device__ bool sees_no_more() const { return slope < 0x1p-7f; }
};

struct CutoffEstimator {
  float z[kMaxDepth][kWarp];

  // One warp sums one position, of at most kRanks ranks. They are taken in runs that grow by half, each counted at the
  // cost of its middle.
  template <int kRanks>
  __device__ void add_level(const Draft& draft, int level) {
    const float base = level == 0 ? draft.cost(0, 0) : 0.0f, b = fast_exp2(exponent_of(lane_id()));
    const int middle = (run_start(lane_id()) + run_start(lane_id() + 1) - 1) / 2;
    const float cost = middle < draft.width ? draft.cost(level, middle) - base : infinity();
    float sum = 0;
#pragma unroll
    for (int run = 0; run < 22; ++run) {
      if (run_start(run) >= kRanks || (run % 4 == 0 && run >= 8 && run_start(run) >= draft.width)) break;
      sum = fmaf(run_start(run + 1) - run_start(run), fast_exp2(-b * __shfl_sync(kAllLanes, cost, run)), sum);
    }
    z[level][lane_id()] = sum;
  }

  // One warp calls this, after a barrier. The first position's best cost was left out of Z, to keep it in range.
  __device__ Estimate cutoff_for(const Draft& draft, float paths) const {
    const float base = draft.cost(0, 0);
    float total = 0;
#pragma unroll 1
    for (int first = (draft.levels - 1) & ~15; first >= 0; first -= 16) {
#pragma unroll
      for (int i = 15; i >= 0; --i) {
        const float factor = z[first + i][lane_id()];
        total = i < draft.levels - first ? fmaf(factor, total, factor) : 0.0f;
      }
    }
    const float log_z = fast_log2(total);
    const float rise = __shfl_down_sync(kAllLanes, log_z, 1) - log_z,
                fall = log_z - __shfl_up_sync(kAllLanes, log_z, 1);
    constexpr float kScale = 2 * 0.6931472f / (kRatio - 1 / kRatio);
    const float variance = kScale * (rise * (1 / (kRatio - 1)) - fall * (1 / (1 - 1 / kRatio)));
    const float square = 6.2831853f * fminf(fmaxf(variance, 0.0f), 400.0f),
                spread = 1 + fast_exp2(0.5f * fast_log2(square));

    // The least count for a given t is the greatest t for a given count. Lanes where Z left float's range lose.
    const float reach = (fast_log2(paths * spread) - log_z) * fast_exp2(-exponent_of(lane_id()));
    const u32 bid = reach > 0 && reach < infinity() ? __float_as_uint(reach) : 0;
    const u32 best = __reduce_max_sync(kAllLanes, (bid & ~31u) | lane_id());
    return {base + __uint_as_float(best & ~31u), fast_exp2(exponent_of(best & 31))};
  }

 private:
  static constexpr float kStep = 0.4f, kRatio = 1.3195079f;  // between neighbouring lanes' b; kRatio is 2^kStep

  __device__ static float exponent_of(int lane) { return kStep * lane - 7.5f; }  // log2 of its b

  // 0, 1, 2, 3, 4, 6, 8, 12, 16, ...
  __device__ static constexpr int run_start(int run) { return run < 2 ? run : (2 + run % 2) << (run / 2 - 1); }
};

}  // namespace rtkernels::tree
