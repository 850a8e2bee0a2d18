// plan_attention: the split points of schedule.cuh, found once for all layers.
//
//   out     points [splits + 1]
//   launch  one warp for each point
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "schedule.cuh"

namespace rtkernels::attention {

template <class Tiling>
__global__ void __launch_bounds__(kWarp)
    plan_attention(const __grid_constant__ Batch<Tiling> batch, Array<SplitPoint> points) {
  pdl_wait();
  pdl_trigger();
  const SplitPoint point = find_split_point(batch, blockIdx.x);
  if (lane_id() == 0) points.data[blockIdx.x] = point;
}

}  // namespace rtkernels::attention
