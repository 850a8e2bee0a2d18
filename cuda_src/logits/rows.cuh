// Finding and reading rows of logits, which may start at any element and have any length.
#pragma once

#include "../common/warp.cuh"
#include "pack.cuh"

namespace rtkernels::logits {

// A tile is what one warp reads at once: kTileLoads packs a lane.
constexpr int kTileLoads = 4;
constexpr int kTileStep = kWarp * kPack;
constexpr int kTile = kTileLoads * kTileStep;

// Divides numbers below 2^31 by multiplying. ops/logits/rows.py works out the fields.
struct Divisor {
  u32 divisor, multiplier, shift;

  __device__ u32 quotient(u32 n) const { return (__umulhi(n, multiplier) + n) >> shift; }
  __device__ u32 remainder(u32 n) const { return n - quotient(n) * divisor; }
};

// Where a row lies in any array with the logits' outer axes.
struct Place {
  u32 request, middle, inner;

  template <class T>
  __device__ T* in(const Array<T>& array) const {
    return array.at(request, middle, inner);
  }
};

// Logits are [requests, middle, inner, vocab]. Rows are numbered in that order.
struct Axes {
  Divisor middle, inner, tiles;  // lengths; `tiles` cover a row however it is aligned
  u32 rows;
  int vocab;

  __device__ Place place(u32 row) const {
    const u32 outer = inner.quotient(row);
    return {middle.quotient(outer), middle.remainder(outer), inner.remainder(row)};
  }
};

// A setting that is one number for all requests, unless there is an array of one for each.
struct PerRequest {
  Array<const float> each;
  float all;

  __device__ float operator()(u32 request) const { return each.data ? *each.at(request) : all; }
};

struct Temperature {
  static constexpr float kLeast = 1e-30f, kMost = 1e30f;
  PerRequest given;

  // 0 means argmax. So do NaN and negative values.
  __device__ float operator()(u32 request) const {
    const float value = given(request);
    return value >= kLeast ? fminf(value, kMost) : 0;
  }
};

template <class T>
struct Row {
  using F = Format<T>;
  const typename F::Bits* data;
  int vocab;

  __device__ Row(const T* start, int vocab) : data(reinterpret_cast<const typename F::Bits*>(start)), vocab(vocab) {}

  // The token, from -7 to 0, at the last 16-byte boundary up to the row's start. Packs from there on are aligned.
  __device__ int origin() const { return -int(reinterpret_cast<u64>(data) % 16 / sizeof(T)); }

  __device__ bool has(int token) const { return u32(token) < u32(vocab); }
  __device__ u32 bits(int token) const { return has(token) ? data[token] : F::kSign | F::kInfinity; }

  // Tokens `first` to `first + 7`. Those outside the row aren't read, and come as -inf.
  __device__ Pack<T> load(int first) const {
    if (whole(first, first)) return Pack<T>::load(data + first);
    if (first >= vocab) return Pack<T>::of([](int) { return F::kSign | F::kInfinity; });
    return Pack<T>::of([&](int i) { return bits(first + i); });
  }

  // Packs that start `step` apart, a multiple of 8, all in flight together.
  template <int kLoads>
  __device__ void load(int first, int step, Pack<T> (&packs)[kLoads]) const {
    if (whole(first, first + (kLoads - 1) * step)) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) packs[i] = Pack<T>::load(data + first + i * step);
    } else {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) packs[i] = load(first + i * step);
    }
  }

 private:
  __device__ bool whole(int first, int last) const {
    return first >= 0 && last + kPack <= vocab && reinterpret_cast<u64>(data + first) % 16 == 0;
  }
};

}  // namespace rtkernels::logits
