// A softmax's denominator, summed in parts. The order of the additions is fixed, so its bits repeat.
#pragma once

#include "rows.cuh"

namespace rtkernels::logits {

constexpr float kLargestFloat = 0x1.fffffep127f;

// The sum of exp((logit - top) / temperature) over some logits, of which `top` is the greatest.
struct alignas(8) Mass {
  float top, sum;

  __device__ static Mass none() { return {-infinity(), 0}; }
};

// The greatest of a warp's values, or -inf if all are NaN.
__device__ inline float warp_max_logit(float value) {
  return logit_of<float>(__reduce_max_sync(kAllLanes, key_of<float>(__float_as_uint(value))));
}

__device__ inline float warp_total(float value) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

struct Softmax {
  float inverse;  // of the temperature; 0 for argmax

  __device__ explicit Softmax(float temperature) : inverse(temperature > 0 ? __fdividef(1, temperature) : 0) {}

  // Saturation settles the special cases: NaN and -inf weigh 0, and +inf weighs 1.
  __device__ float weight(float logit, float top) const {
    return __saturatef(fast_exp2((logit - fminf(top, kLargestFloat)) * (inverse * 1.44269504f)));
  }

  // By one warp. `greatest` is that of the lane's own packs.
  template <class T>
  __device__ Mass of_tile(const Pack<T> (&packs)[kTileLoads], float greatest) const {
    const float top = warp_max_logit(greatest);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kTileLoads * kPack; ++i) sum += weight(packs[i / kPack].value(i % kPack), top);
    return {top, warp_total(sum)};
  }

  __device__ Mass sum(const Mass* parts, int first, int end, int step) const {
    Mass all = Mass::none();
#pragma unroll 1
    for (int i = first; i < end; i += step) {
      const Mass part = parts[i];
      const float top = fmaxf(all.top, part.top);
      all = {top, all.sum * weight(all.top, top) + part.sum * weight(part.top, top)};
    }
    return all;
  }

  __device__ Mass warp_sum(Mass part) const {
    const float top = warp_max_logit(part.top);
    return {top, warp_total(part.sum * weight(part.top, top))};
  }

  __device__ float log_prob(float logit, bool is_argmax, float top, float log_sum) const {
    if (logit == -infinity()) return logit;
    if (inverse == 0) return is_argmax ? 0 : -infinity();
    return (logit == top ? 0 : (logit - top) * inverse) - log_sum;
  }
};

}  // namespace rtkernels::logits
