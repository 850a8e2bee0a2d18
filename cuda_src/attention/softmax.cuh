// Online softmax on a warp's 16 rows, in the tensor cores' layout: lane l holds rows l / 4 and l / 4 + 8, its two
// *halves*. Element 4 j + 2 half + e of an accumulator is column 8 j + 2 (l % 4) + e. Scores are in units of log 2.
//
// A row's results depend on the scores that it sees, and on nothing else.
#pragma once

#include "../common/floats.cuh"
#include "../common/warp.cuh"

namespace rtkernels::attention {

template <class Tiling>
using Scores = float[Tiling::kTokens / 2];

// This lane's row of the warp's 16.
__device__ inline int fragment_row(int half) { return lane_id() / 4 + 8 * half; }

// Over the four lanes that share a row.
__device__ inline float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

__device__ inline float row_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// Of the first kCount elements, those of half 0. It is a tree, so that the comparisons overlap.
template <int kCount>
__device__ float lane_max(const float* scores) {
  if constexpr (kCount == 4) {
    return fmaxf(scores[0], scores[1]);
  } else {
    return fmaxf(lane_max<kCount / 2>(scores), lane_max<kCount / 2>(scores + kCount / 2));
  }
}

// For 32 tokens. Replaces, rather than adds: a hidden score may be anything, NaN included.
__device__ inline void hide_scores(float* scores, int half, u32 visible) {
  visible >>= lane_id() % 4 * 2;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      if (!(visible >> (8 * j + e) & 1)) scores[4 * j + 2 * half + e] = -infinity();
    }
  }
}

// Weights are 2^(score - peak). The peak is raised only by a score more than kHeadroom above it, which soon stops
// happening. So most tiles need no shuffle, and no rescaling of what has been summed.
struct OnlineSoftmax {
  static constexpr float kHeadroom = 8;  // weights stay within fp16
  static constexpr float kNothingSeen = -3e38f;

  float peak[2] = {kNothingSeen, kNothingSeen};
  float sum[2] = {0, 0}, exact_sum[2] = {0, 0};  // this lane's share, of the weights as rounded and as computed

  // A tile's first step. What has been summed so far must then be multiplied by `rescale`.
  template <int kCount>
  __device__ void raise_peaks(const float (&scores)[kCount], float scale_log2, float (&rescale)[2]) {
    float top[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = scale_log2 * lane_max<kCount>(scores + 2 * half);
      rescale[half] = 1;
    }
    if (__ballot_sync(kAllLanes, top[0] > peak[0] + kHeadroom || top[1] > peak[1] + kHeadroom)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float highest = row_max(top[half]);
        if (highest > peak[half] + kHeadroom) rescale[half] = fast_exp2(peak[half] - highest), peak[half] = highest;
        sum[half] *= rescale[half], exact_sum[half] *= rescale[half];
      }
    }
  }

  // Its second: turns the scores into weights, packed as the `a` of products with 16 tokens each. It may be done in
  // stretches of those products.
  template <class T, int kCount>
  __device__ void weigh(const float (&scores)[kCount], float scale_log2, u32 (&weights)[kCount / 8][4], int first = 0,
                        int end = kCount / 8) {
#pragma unroll
    for (int i = 4 * first; i < 4 * end; ++i) {
      const int half = i % 2;
      const auto weight = [&](int e) { return fast_exp2(fmaf(scores[2 * i + e], scale_log2, -peak[half])); };
      const float even = weight(0), odd = weight(1);
      const u32 pair = weights[i / 4][i % 4] = T::pack(even, odd);
      sum[half] += T::low(pair) + T::high(pair);
      exact_sum[half] += even + odd;
    }
  }

  struct Total {
    float inverse, log2_sum;  // 0 and -inf for a row that saw nothing, or isn't `live`
  };

  // The output is divided by the rounded sum, so that the rounding of a dominant weight cancels.
  __device__ Total total(int half, bool live) const {
    const float rounded = row_sum(sum[half]), exact = row_sum(exact_sum[half]);
    if (!live || rounded == 0) return {0.0f, -infinity()};
    return {__fdividef(1.0f, rounded), peak[half] + fast_log2(exact)};
  }
};

// Multiplying by 1 changes no bit, so it is the same whether or not other rows make the warp do it.
template <int kCount>
__device__ void rescale_rows(float (&sum)[kCount], const float (&rescale)[2]) {
  if (__ballot_sync(kAllLanes, rescale[0] != 1.0f || rescale[1] != 1.0f) == 0) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum[i] *= rescale[i / 2 % 2];
}

}  // namespace rtkernels::attention
