// The order of `linear`'s sums on Hopper, which both of its kernels keep.
//
// k goes in steps of kDepth, and the steps are dealt into 1 to 3 shares. A share is summed from zero, in order, by
// wgmmas. The first share is added to the bias, and then the others in order.
#pragma once

#include "../common/sm90.cuh"
#include "linear.cuh"

namespace rtkernels::layers {

constexpr int kDepth = 64;

// For `share` == `shares`, the end of the last.
template <int kStepDepth = kDepth>
__device__ int first_step(u32 depth, u32 share, u32 shares) {
  return ceil_div<u32>(depth, kStepDepth) * share / shares;
}

}  // namespace rtkernels::layers
