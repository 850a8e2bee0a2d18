// summarize: the figures of debug.inspect. Each warp writes one Summary, and the host adds them up.
#pragma once

#include "elements.cuh"

namespace rtkernels::debug {

struct Summary {
  double mean;  // the finite values' sum, over the count of all
  u64 nans, positive_infinities, negative_infinities, first_bad;
  u64 least, greatest;  // keys that order as the values do
};

__global__ void summarize(const __grid_constant__ Elements array, Summary* summaries) {
  pdl_wait();
  Summary mine = {0.0, 0, 0, 0, kNone, kNone, 0};
  array.for_each([&](u64 index, u64 bits) {
    const double value = array.value(bits);
    mine.nans += value != value;
    mine.positive_infinities += value == infinity();
    mine.negative_infinities += value == -infinity();
    if (!(fabs(value) < infinity())) {
      mine.first_bad = min(mine.first_bad, index);
      return;
    }
    const i64 wide = __double_as_longlong(value);
    const u64 sign = 1ull << 63;
    const u64 key = array.kind == Kind::kUnsigned ? bits
                    : array.kind == Kind::kSigned ? array.as_signed(bits) ^ sign
                                                  : wide ^ (wide >> 63 | sign);
    mine.least = min(mine.least, key), mine.greatest = max(mine.greatest, key);
    mine.mean += value / array.count;
  });
#pragma unroll 1
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) {
    const auto other = [&](u64 value) { return __shfl_xor_sync(kAllLanes, value, lanes); };
    mine.mean += __shfl_xor_sync(kAllLanes, mine.mean, lanes);
    mine.nans += other(mine.nans);
    mine.positive_infinities += other(mine.positive_infinities);
    mine.negative_infinities += other(mine.negative_infinities);
    mine.first_bad = min(mine.first_bad, other(mine.first_bad));
    mine.least = min(mine.least, other(mine.least));
    mine.greatest = max(mine.greatest, other(mine.greatest));
  }
  if (lane_id() == 0) summaries[blockIdx.x * (blockDim.x / kWarp) + warp_id()] = mine;
}

}  // namespace rtkernels::debug
