// plan_attention: the cuts of schedule.cuh, found once for all layers.
//
//   out     cuts [parts + 1, 2]
//   launch  one warp for each cut
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "schedule.cuh"

namespace rtkernels::attention {

template <class Tiling>
__global__ void __launch_bounds__(kWarp) plan_attention(const __grid_constant__ Batch<Tiling> batch, Array<Cut> cuts) {
  pdl_wait();
  pdl_trigger();
  const Cut cut = find_cut(batch, blockIdx.x);
  if (lane_id() == 0) cuts.data[blockIdx.x] = cut;
}

}  // namespace rtkernels::attention
