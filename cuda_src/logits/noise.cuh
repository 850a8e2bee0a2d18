// Gumbel noise as a function of (seed, position, token). reference/logits.py has the same function.
#pragma once

#include "rows.cuh"

namespace rtkernels::logits {

// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (SC 2011).
__device__ inline uint4 philox(uint4 counter, uint2 key) {
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 a = u64(counter.x) * 0xd2511f53, b = u64(counter.z) * 0xcd9e8d57;
    counter = {u32(b >> 32) ^ counter.y ^ key.x, u32(b), u32(a >> 32) ^ counter.w ^ key.y, u32(a)};
    key.x += 0x9e3779b9, key.y += 0xbb67ae85;
  }
  return counter;
}

// -log2(-log2(1 - u)) for a uniform u. Times ln 2, that is Gumbel noise plus a constant. It is always finite.
// Winners have small u, where a float is finest; 1 - u would round that away, so a series stands in there.
__device__ inline float gumbel_base2(u32 word) {
  const float u = fmaf(float(word), 0x1.fffffep-33f, 0x1p-33f);
  const float series = u * fmaf(u, fmaf(u, 1.44269504f / 3, 1.44269504f / 2), 1.44269504f);
  return -fast_log2(u < 0x1p-5f ? series : -fast_log2(1 - u));
}

// A token's score. The row's greatest score is a draw from softmax(logits / temperature).
__device__ inline float noisy(float logit, float temperature, u32 word) {
  return fmaf(gumbel_base2(word), temperature * 0.69314718f, logit);
}

// No less than noisy() of any lesser logit and any greater word. It takes the first term of the series, less a
// thousandth for the rounding.
__device__ inline float noisy_at_most(float logit, float temperature, u32 word) {
  return fmaf(-fast_log2(fmaf(float(word), 1.441f * 0x1p-32f, 1.441f * 0x1p-33f)), temperature * 0.69314718f, logit);
}

// The random words of four neighbouring tokens.
struct Quad {
  u32 words[4];

  __device__ u32 least() const { return min(min(min(words[0], words[1]), words[2]), words[3]); }
};

struct RowNoise {
  u64 seed, position;

  // Of tokens `first` to `first + 3`, where `first` is a multiple of 4.
  __device__ Quad of_quad(u32 first) const {
    const uint4 words = philox({first / 4, 0, u32(position), u32(position >> 32)}, {u32(seed), u32(seed >> 32)});
    return {words.x, words.y, words.z, words.w};
  }
};

struct Noise {
  enum PositionKind : int { kRowIndex, kOneForAll, kOneEach };
  Indices seeds, positions;
  PositionKind kind;

  __device__ RowNoise of_row(u32 row_index, Place place) const {
    const u32 inner = kind == kOneEach ? place.inner : 0;
    return {u64(seeds(place.request)),
            kind == kRowIndex ? row_index : u64(positions(place.request, place.middle, inner))};
  }
};

}  // namespace rtkernels::logits
