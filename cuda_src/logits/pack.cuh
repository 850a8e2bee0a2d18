// Eight neighbouring logits in registers, and integer keys that order as logits do.
#pragma once

#include "../common/floats.cuh"
#include "../common/types.cuh"

namespace rtkernels::logits {

constexpr int kPack = 8;

// What differs between the types of logits. A word holds one value or two; `word_max` passes over NaN.
template <class T>
struct Format;

template <>
struct Format<float> {
  using Bits = u32;
  using Wide = u64;
  static constexpr u32 kSign = 0x80000000, kInfinity = 0x7f800000;

  __device__ static float value(u32 word, int = 0) { return __uint_as_float(word); }
  __device__ static u32 bits(float value) { return __float_as_uint(value); }
  __device__ static u32 word_max(u32 a, u32 b) { return bits(fmaxf(value(a), value(b))); }
};

template <class T, u32 kInfinityBits>
struct HalfFormat {
  using Bits = u16;
  using Wide = u32;
  static constexpr u32 kSign = 0x8000, kInfinity = kInfinityBits;

  __device__ static float value(u32 word, int half = 0) { return half ? T::high(word) : T::low(word); }
  __device__ static u32 bits(float value) { return T::pack(value, 0); }
  __device__ static u32 word_max(u32 a, u32 b) {
#ifdef __CUDA_ARCH__
    if (kInfinity == 0x7f80) asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if (kInfinity == 0x7c00) asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
#else
    return T::pack(fmaxf(T::low(a), T::low(b)), fmaxf(T::high(a), T::high(b)));
#endif
  }
};

template <>
struct Format<bf16> : HalfFormat<bf16, 0x7f80> {};
template <>
struct Format<fp16> : HalfFormat<fp16, 0x7c00> {};

// A key is as wide as its logit. NaN gets the key of -inf, and both zeros get one key. No logit's key is 0.
template <class T>
__device__ u32 key_of(u32 bits) {
  using F = Format<T>;
  const u32 magnitude = bits & (F::kSign - 1);
  if (magnitude > F::kInfinity) return F::kSign - F::kInfinity;
  return bits & F::kSign ? F::kSign - magnitude : F::kSign + magnitude;
}

template <class T>
__device__ float logit_of(u32 key) {
  using F = Format<T>;
  return F::value(key < F::kSign ? F::kSign | (F::kSign - key) : key - F::kSign);
}

template <class T>
__device__ float least_finite() {
  return Format<T>::value(Format<T>::kSign | (Format<T>::kInfinity - 1));
}

// Eight logits of type T, or their keys.
template <class T>
struct alignas(16) Pack {
  using F = Format<T>;
  static constexpr int kBits = 8 * sizeof(T), kPerWord = 32 / kBits, kWords = kPack / kPerWord;
  u32 words[kWords];

  // The pack whose element i is `element(i)`.
  template <class Element>
  __device__ static Pack of(Element element) {
    Pack pack = {};
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack.words[i / kPerWord] |= u32(element(i)) << i % kPerWord * kBits;
    return pack;
  }

  __device__ static Pack load(const void* aligned) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 part = static_cast<const uint4*>(aligned)[i / 4];
      pack.words[i] = part.x, pack.words[i + 1] = part.y, pack.words[i + 2] = part.z, pack.words[i + 3] = part.w;
    }
    return pack;
  }

  __device__ u32 bits(int i) const { return typename F::Bits(words[i / kPerWord] >> i % kPerWord * kBits); }
  __device__ float value(int i) const { return F::value(words[i / kPerWord], i % kPerWord); }

  // bits(i) for an i that is known only at run time. Indexing would move the words out of registers.
  __device__ u32 pick(u32 i) const {
    u32 word = words[0];
#pragma unroll
    for (int j = 1; j < kWords; ++j) word = i >= j * kPerWord ? words[j] : word;
    return typename F::Bits(word >> i % kPerWord * kBits);
  }

  // NaN only if all are.
  __device__ float max() const { return max_of_words(0, kWords); }
  __device__ float max_of_half(int half) const { return max_of_words(half * kWords / 2, kWords / 2); }

 private:
  __device__ float max_of_words(int first, int count) const {
    u32 word = words[first];
#pragma unroll
    for (int i = 1; i < count; ++i) word = F::word_max(word, words[first + i]);
    return F::value(kPerWord == 1 ? word : F::word_max(word, word >> 16 | word << 16));
  }
};

// A bit for each element of a pack that passes.
template <class Test>
__device__ u32 mask_of(Test passes) {
  u32 mask = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (passes(i)) mask |= 1 << i;
  }
  return mask;
}

template <class Body>
__device__ void for_each_bit(u32 mask, Body body) {
#pragma unroll 1
  for (; mask != 0; mask &= mask - 1) body(__ffs(mask) - 1);
}

}  // namespace rtkernels::logits
