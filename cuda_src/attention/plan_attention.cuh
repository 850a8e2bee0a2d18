// plan_attention: the split points of schedule.cuh, found once for all layers.
//
//   out     points [room]: splits + 1 of them, and then zeros
//   launch  splits + 1 warps, one for each point
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "schedule.cuh"

namespace rtkernels::attention {

template <class Tiling>
__global__ void __launch_bounds__(kWarp)
    plan_attention(const __grid_constant__ Batch<Tiling> batch, Array<SplitPoint> points, int room) {
  pdl_wait();
  pdl_trigger();
#pragma unroll 1
  for (int i = gridDim.x + blockIdx.x * kWarp + lane_id(); i < room; i += gridDim.x * kWarp) points.data[i] = {};
  const SplitPoint point = find_split_point(batch, blockIdx.x);
  if (lane_id() == 0) points.data[blockIdx.x] = point;
}

}  // namespace rtkernels::attention
