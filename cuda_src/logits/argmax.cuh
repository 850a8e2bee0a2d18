// The best token of part of a row.
#pragma once

#include "rows.cuh"

namespace rtkernels::logits {

struct alignas(8) Winner {
  u32 key;  // of a float
  int token;

  __device__ static Winner of(float score, int token) { return {key_of<float>(__float_as_uint(score)), token}; }

  __device__ Winner against(Winner other) const {
    const bool loses = (u64(other.key) << 32 | u32(token)) > (u64(key) << 32 | u32(other.token));
    return {max(key, other.key), loses ? other.token : token};
  }

  __device__ Winner of_warp() const {
    const u32 best = __reduce_max_sync(kAllLanes, key);
    return {best, __reduce_min_sync(kAllLanes, key == best ? token : 0x7fffffff)};
  }

  // By one warp.
  template <int kLoads>
  __device__ static Winner among(const Winner* winners, int count) {
    Winner best = {};
#pragma unroll 1
    for (int first = lane_id(); first < count; first += kLoads * kWarp) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) best = best.against(winners[min(first + i * kWarp, count - 1)]);
    }
    return best.of_warp();
  }
};

// A thread's best pack so far. The scan takes only a row's whole, aligned packs, and leaves its ends to RowEnds.
template <class T>
struct Argmax {
  const Row<T>& row;
  int first, last;  // the tokens at which the first and the last whole pack start
  float top = -infinity();
  Pack<T> top_pack = {};
  int top_token = 0;

  __device__ explicit Argmax(const Row<T>& row)
      : row(row), first(row.origin() & (kPack - 1)), last(first + ((row.vocab - first) & -kPack) - kPack) {}

  // Packs `step` tokens apart, from `token` <= last on. Any past the last read that again, so no load is conditional.
  template <int kLoads>
  __device__ void scan(int token, int step) {
    Pack<T> packs[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) packs[i] = Pack<T>::load(row.data + u32(min(token + i * step, last)));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const float value = packs[i].max();
      if (value > top) top = value, top_pack = packs[i], top_token = min(token + i * step, last);
    }
  }

  // With nothing above -inf, that is token 0.
  __device__ Winner winner() const {
    int within = 0;
#pragma unroll
    for (int i = kPack - 1; i >= 0; --i) within = top_pack.value(i) == top ? i : within;
    return Winner::of(top, top_token + within);
  }
};

// A row's first 16 tokens and its last 16, one for each lane of a warp.
template <class T>
struct RowEnds {
  int token;
  u32 bits;

  __device__ explicit RowEnds(const Row<T>& row)
      : token(min(u32(lane_id() + (lane_id() < kWarp / 2 ? 0 : row.vocab - kWarp)), u32(row.vocab - 1))),
        bits(row.data[token]) {}

  __device__ Winner winner() const { return Winner::of(Format<T>::value(bits), token); }
};

}  // namespace rtkernels::logits
