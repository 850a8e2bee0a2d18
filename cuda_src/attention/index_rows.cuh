// The rows that an indexer multiplies, keys and heads' queries, in the cache's type. Four lanes share a row.
#pragma once

#include "../common/floats.cuh"
#include "../common/fp8.cuh"
#include "../common/warp.cuh"
#include "../kv/e4m3.cuh"

namespace rtkernels::attention {

constexpr int kIndexWidth = 128;

// A lane has every fourth piece of 16 bytes, of keys and of queries alike. Any order of a product's terms serves.
template <class Stored>
struct QuarterRow {
  static constexpr bool kFp8 = sizeof(Stored) == 1;
  static constexpr int kPieces = 2 * sizeof(Stored), kWords = 4 * kPieces;
  u32 words[kWords] = {};
  float scale = 1;

  __device__ void load_key(const u8* row) {
    const u8* first = row + lane_id() % 4 * 16;
    if (kFp8 && reinterpret_cast<u64>(row) % 16 != 0) {  // as with pages of one token, which are 132 bytes apart
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = reinterpret_cast<const u32*>(first)[i / 4 * 16 + i % 4];
      return;
    }
#pragma unroll
    for (int i = 0; i < kPieces; ++i) unpack(reinterpret_cast<const uint4*>(first)[4 * i], words + 4 * i);
  }

  // Zeros, unless it `exists`. The whole warp must call it.
  __device__ void load_query(const bf16* row, bool exists) {
    constexpr int kRun = 4 / kPieces;  // pieces of bf16 that make one of Stored
    const uint4* first = reinterpret_cast<const uint4*>(row) + lane_id() % 4 * kRun;
    u32 pairs[16];
#pragma unroll
    for (int i = 0; i < 4; ++i) unpack(exists ? first[i / kRun * 4 * kRun + i % kRun] : uint4{}, pairs + 4 * i);
    if constexpr (kFp8) {
      quantize(pairs);
    } else {
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = pairs[i];
    }
  }

  // Eight of its values in bf16, where 1.0 stands for widened_scale().
  __device__ uint4 widened(int i) const {
    if constexpr (kFp8) {
      const auto narrow = [](u32 pair) { return bf16::pack(fp16::low(pair), fp16::high(pair)); };
      const uint4 wide = fp8::widen(words[2 * i], words[2 * i + 1]);
      return {narrow(wide.x), narrow(wide.y), narrow(wide.z), narrow(wide.w)};
    } else {
      return {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    }
  }

  __device__ float widened_scale() const { return kFp8 ? scale * fp8::kWidenedUnit : 1; }

 private:
  __device__ static void unpack(uint4 piece, u32* to) {
    to[0] = piece.x, to[1] = piece.y, to[2] = piece.z, to[3] = piece.w;
  }

  // The scale is the least power of two that brings the row within 448. It is 0 for a row that isn't finite.
  __device__ void quantize(const u32 (&pairs)[16]) {
    constexpr u32 kLeast = 0x38d2, kInfinity = 0x7f80;  // 1e-4, as for the keys
    u32 largest = kLeast;
#pragma unroll
    for (const u32 pair : pairs) largest = max(largest, max(pair & 0x7fff, pair >> 16 & 0x7fff));
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) largest = max(largest, __shfl_xor_sync(kAllLanes, largest, bit));
    const u32 exponent = (largest + 0x1f >> 7) - 8;  // 448 is 1.75 * 2^8
    const float unit = __uint_as_float(254 - exponent << 23);
    scale = largest < kInfinity ? __uint_as_float(exponent << 23) : 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const u32 low = pairs[2 * i], high = pairs[2 * i + 1];
      const float four[4] = {bf16::low(low) * unit, bf16::high(low) * unit, bf16::low(high) * unit,
                             bf16::high(high) * unit};
      words[i] = kv::e4m3::pack(four);
    }
  }
};

}  // namespace rtkernels::attention
