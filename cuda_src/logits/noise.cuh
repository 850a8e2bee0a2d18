// Gumbel noise as a function of (seed, position, token). reference/logits.py has the same function.
#pragma once

#include "../common/types.cuh"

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

// The random words of tokens 4 * quad to 4 * quad + 3.
__device__ inline uint4 random_words(u64 seed, u64 position, u32 quad) {
  return philox({quad, 0, u32(position), u32(position >> 32)}, {u32(seed), u32(seed >> 32)});
}

// -log2(-log2(1 - u)) for a uniform u. Times ln 2, that is Gumbel noise plus a constant. It is always finite.
// Winners have small u, where a float is finest; 1 - u would round that away, so a series stands in there.
__device__ inline float gumbel_base2(u32 word) {
  const float u = fmaf(float(word), 0x1.fffffep-33f, 0x1p-33f);
  const float series = u * fmaf(u, fmaf(u, 1.44269504f / 3, 1.44269504f / 2), 1.44269504f);
  return -fast_log2(u < 0x1p-5f ? series : -fast_log2(1 - u));
}

}  // namespace rtkernels::logits
