// What the fused stores share. A few neighbouring lanes, a team, hold one token's row in registers.
#pragma once

#include "../common/warp.cuh"
#include "packed.cuh"
#include "pages.cuh"

namespace rtkernels::kv {

constexpr int kRopeWidth = 64;

// A normalised row is shared out in groups of 8. Of a team of n, member m holds groups m and n + m.
constexpr int kGroup = 8;
constexpr int kHeld = 2 * kGroup;

template <class T, int kTeam>
struct Share {
  Packed<T, kGroup> groups[2];

  __device__ static Share load(const void* row) {
    const int member = threadIdx.x % kTeam;
    return {{Packed<T, kGroup>::load(row, member), Packed<T, kGroup>::load(row, kTeam + member)}};
  }

  __device__ void store(void* row) const {
    const int member = threadIdx.x % kTeam;
    groups[0].store(row, member), groups[1].store(row, kTeam + member);
  }

  __device__ void unpack(float (&values)[kHeld]) const { groups[0].unpack(values), groups[1].unpack(values + kGroup); }

  __device__ static Share round(const float (&values)[kHeld]) {
    return {{Packed<T, kGroup>::round(values), Packed<T, kGroup>::round(values + kGroup)}};
  }
};

enum class FloatType : u8 { kFloat32, kBfloat16, kFloat16 };

// A member's share of the norm's weights, whose type is known only at run time. Loading doesn't branch or wait.
template <int kTeam>
struct Weights {
  using Words = Packed<float, 4>;
  Words groups[2], second_halves[2];  // only float32 needs the latter
  FloatType type;

  __device__ Weights(const void* weight, FloatType type) : type(type) {
    const bool wide = type == FloatType::kFloat32;
#pragma unroll
    for (int g = 0; g < 2; ++g) {
      const Words* group = static_cast<const Words*>(weight) + ((g * kTeam + threadIdx.x % kTeam) << wide);
      groups[g] = group[0];
      if (wide) second_halves[g] = group[1];
    }
  }

  __device__ void unpack(float (&weights)[kHeld]) const {
    if (type == FloatType::kBfloat16) {
      reinterpret_cast<const Share<bf16, kTeam>&>(groups).unpack(weights);
    } else if (type == FloatType::kFloat16) {
      reinterpret_cast<const Share<fp16, kTeam>&>(groups).unpack(weights);
    } else {
#pragma unroll
      for (int g = 0; g < 2; ++g)
        groups[g].unpack(weights + g * kGroup), second_halves[g].unpack(weights + g * kGroup + 4);
    }
  }
};

// The arguments of a store. Tokens are [gridDim.y, tokens].
template <class X, class Stored>
struct Store {
  Array<const X> x;
  Indices positions, slots;
  Array<const u8> weight;
  Array<const float> cos_sin;
  Array<Stored> cache;
  i64 pages;
  u32 max_position, tokens;
  int page_bits;
  float eps;
  FloatType weight_type;
  bool interleaved;

  __device__ bool in_range(i64 position) const { return u64(position) < u64(max_position); }
};

// 1 / sqrt(mean square + eps) of the team's row.
template <int kTeam>
__device__ float inverse_rms(const float (&values)[kHeld], float eps) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < kHeld; i += 2) even += values[i] * values[i], odd += values[i + 1] * values[i + 1];
  float sum = even + odd;
#pragma unroll
  for (int step = 1; step < kTeam; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  return rsqrtf(sum * (1.f / (kTeam * kHeld)) + eps);
}

// RoPE on 64 values, of which each lane of a team holds kCount neighbours. Making it starts the angles' load.
template <int kCount>
struct Rotation {
  static constexpr int kTeam = kRopeWidth / kCount;
  static constexpr int kPairs = kCount / 2;
  Packed<float, kPairs> cos, sin;
  bool interleaved;

  // Pairs (i, i + 32) lie in two lanes. The lower lane turns the first half of those, and the upper lane the second.
  __device__ static bool upper() { return threadIdx.x & (kTeam / 2); }

  __device__ Rotation(const float* cos_sin, bool interleaved) : interleaved(interleaved) {
    const int member = threadIdx.x % kTeam;
    const float* mine = cos_sin + kPairs * (interleaved ? member : 2 * member % kTeam + upper());
    cos = cos.load(mine, 0), sin = sin.load(mine, kTeam);
  }

  __device__ void turn(float& a, float& b, int i) const {
    const float turned_a = a * cos[i] - b * sin[i];
    b = b * cos[i] + a * sin[i], a = turned_a;
  }

  // Swaps the lower lane's `b` with the upper lane's `a`.
  __device__ static void trade(float& a, float& b) {
    const float theirs = __shfl_xor_sync(kAllLanes, upper() ? a : b, kTeam / 2);
    a = upper() ? theirs : a, b = upper() ? b : theirs;
  }

  __device__ void apply(float* values) const {
    if (interleaved) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) turn(values[2 * i], values[2 * i + 1], i);
    } else {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        float &a = values[i], &b = values[kPairs + i];
        trade(a, b), turn(a, b, i), trade(a, b);
      }
    }
  }
};

}  // namespace rtkernels::kv
