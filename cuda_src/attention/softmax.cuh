// Online softmax on a warp's 16 rows, in the tensor cores' layout: lane l holds rows l / 4 and l / 4 + 8, its two
// *halves*. Element 4 j + 2 half + e of an accumulator is column 8 j + 2 (l % 4) + e.
//
// A row's results depend on the scores that it sees, and on nothing else.
#pragma once

#include "../common/floats.cuh"
#include "../common/warp.cuh"

namespace rtkernels::attention {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.69314718f;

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

// A number for each of a lane's two rows.
struct RowPair {
  float of[2];

  __device__ float operator[](int half) const { return of[half]; }
};

// The score transform: from q . k to a logit, in units of log 2. The last multiplication is left to the softmax, where
// it is free.
struct ScoreTransform {
  float scale;     // scale log2(e), or with a soft cap, scale / cap
  float cap_log2;  // cap log2(e), or 0 for none

  // `units` is what a product of 1 stands for in each row, which is 1 unless the cache is fp8. A scale of 0 would turn
  // a hidden score into NaN.
  __device__ RowPair scales(RowPair units) const {
    return {{fmaxf(scale * units[0], 1e-37f), fmaxf(scale * units[1], 1e-37f)}};
  }

  // What the scores, once capped, are still to be multiplied by.
  __device__ RowPair to_logits(RowPair scales) const { return cap_log2 == 0 ? scales : RowPair{{cap_log2, cap_log2}}; }

  template <int kCount>
  __device__ void cap(float (&scores)[kCount], RowPair scales) const {
    if (__builtin_expect(cap_log2 == 0, 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = tanh(scores[i] * scales[i / 2 % 2]);
  }

 private:
  // Good to 5e-6. The hardware's tanh is good to 5e-4, which under a cap of 50 would put a weight out by 2%.
  __device__ static float tanh(float x) {
    const float near_zero = fmaf(x * x, x * (-1.0f / 3), x);
    const float elsewhere = 1 - __fdividef(2.0f, 1 + fast_exp2(x * (2 * kLog2E)));
    return fabsf(x) < 1.0f / 32 ? near_zero : elsewhere;
  }
};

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

// A row's denominator, sum x 2^peak. The two stay apart, as beside a large peak float32 would lose the sum.
struct Denominator {
  float peak, sum;  // -inf and 0 for a row that saw nothing

  __device__ float log() const { return (peak + fast_log2(sum)) * kLn2; }
};

// What the softmax leaves of one row.
struct RowTotal {
  Denominator denominator;
  float inverse;  // what the row's weighted values are to be multiplied by; 0 if it has none

  // One more logit, with no value.
  __device__ void add_sink(float logit) {
    if (logit == -infinity()) return;
    const float peak = fmaxf(denominator.peak, logit), own = denominator.sum * fast_exp2(denominator.peak - peak);
    denominator = {peak, own + fast_exp2(logit - peak)};
    inverse *= __fdividef(own, denominator.sum);
  }
};

// Weights are 2^(logit - peak), rounded to Math. The peak is raised only by a logit more than kHeadroom above it, which
// soon stops happening. So most tiles need no shuffle, and no rescaling of what has been summed.
template <class Math>
struct OnlineSoftmax {
  static constexpr float kHeadroom = 8;  // weights stay within fp16
  static constexpr float kNothingSeen = -3e38f;

  float peak[2] = {kNothingSeen, kNothingSeen};
  float sum[2] = {0, 0}, exact_sum[2] = {0, 0};  // this lane's share, of the weights as rounded and as computed

  // A tile's first step. A logit is a score times `scale`. What has been summed so far must then be multiplied by the
  // result.
  template <int kCount>
  __device__ RowPair raise_peaks(float (&scores)[kCount], RowPair scale) {
    const RowPair top = {{scale[0] * lane_max<kCount>(scores), scale[1] * lane_max<kCount>(scores + 2)}};
    RowPair rescale = {{1, 1}};
    if (__any_sync(kAllLanes, (top[0] > peak[0] + kHeadroom) | (top[1] > peak[1] + kHeadroom) | huge(0) | huge(1))) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float highest = row_max(top[half]);
        if (highest > peak[half] + kHeadroom) {
          if (peak[half] != kNothingSeen) rescale.of[half] = fast_exp2(peak[half] - highest);
          peak[half] = highest;
        }
        sum[half] *= rescale[half], exact_sum[half] *= rescale[half];
      }
      if (__builtin_expect(__any_sync(kAllLanes, huge(0) | huge(1)), 0)) subtract_huge_peaks(scores, scale);
    }
    return rescale;
  }

  // Its second: turns the scores into weights, packed as the `a` of products with 16 tokens each. It may be done in
  // stretches of those products.
  template <int kCount>
  __device__ void weigh(const float (&scores)[kCount], RowPair scale, u32 (&weights)[kCount / 8][4], int first = 0,
                        int end = kCount / 8) {
    const RowPair offset = {{huge(0) ? 0 : -peak[0], huge(1) ? 0 : -peak[1]}};
#pragma unroll
    for (int i = 4 * first; i < 4 * end; ++i) {
      const int half = i % 2;
      const auto weight = [&](int e) { return fast_exp2(fmaf(scores[2 * i + e], scale[half], offset[half])); };
      const float even = weight(0), odd = weight(1);
      const u32 pair = weights[i / 4][i % 4] = Math::pack(even, odd);
      sum[half] += Math::low(pair) + Math::high(pair);
      exact_sum[half] += even + odd;
    }
  }

  // An output of type T is divided by the rounded sum, so that the rounding of a dominant weight cancels. Where T is
  // coarser than the weights that isn't needed, and the compiler drops that sum.
  template <class T>
  __device__ RowTotal total(int half, bool live) const {
    const float exact = row_sum(exact_sum[half]), divisor = coarser(T{}, Math{}) ? exact : row_sum(sum[half]);
    if (!live || divisor == 0) return {{-infinity(), 0.0f}, 0.0f};
    return {{peak[half], exact}, __fdividef(1.0f, divisor)};
  }

 private:
  __device__ static constexpr bool coarser(bf16, fp16) { return true; }
  __device__ static constexpr bool coarser(Math, Math) { return false; }

  // The peak is a rounded product, and `weigh` subtracts it from an unrounded one. For a huge peak what is left over
  // would overflow the weights. Such a row subtracts its peak from rounded logits beforehand.
  __device__ bool huge(int half) const { return (fabsf(peak[half]) > 0x1p16f) & (peak[half] != kNothingSeen); }

  template <int kCount>
  __device__ void subtract_huge_peaks(float (&scores)[kCount], RowPair scale) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!huge(half)) continue;
      const float inverse = __fdividef(1.0f, scale[half]);
#pragma unroll
      for (int i = 2 * half; i < kCount; i += i % 2 ? 3 : 1) {
        scores[i] = (__fmul_rn(scores[i], scale[half]) - peak[half]) * inverse;
      }
    }
  }
};

// Multiplying by 1 changes no bit, so it is the same whether or not other rows make the warp do it.
template <int kCount>
__device__ void rescale_rows(float (&sum)[kCount], RowPair rescale) {
  if (!__any_sync(kAllLanes, rescale[0] != 1.0f || rescale[1] != 1.0f)) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum[i] *= rescale[i / 2 % 2];
}

}  // namespace rtkernels::attention
