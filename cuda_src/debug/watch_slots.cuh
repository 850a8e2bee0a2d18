// CacheCanary's kernels: a 64-bit hash of each slot of a paged cache, taken before some work and compared after it.
#pragma once

#include "elements.cuh"

namespace rtkernels::debug {

// A slot is one or two runs of bytes: a row, or an fp8 key and its scale.
struct Slots {
  const u8* data;
  i64 count, page_size, page_stride;
  struct Run {
    i64 start, stride, bytes;
  } runs[2];
};

enum Mark : u8 { kExpected = 1, kTrespassed = 2 };

// A warp a slot. Each byte is mixed with its place, by SplitMix64's finalizer, and the results are added.
__global__ void hash_slots(const __grid_constant__ Slots slots, u64* hashes, u8* marks, bool compare) {
  pdl_wait();
  const int warps = blockDim.x / kWarp;
#pragma unroll 1
  for (i64 slot = i64(blockIdx.x) * warps + warp_id(); slot < slots.count; slot += i64(gridDim.x) * warps) {
    const u8* page = slots.data + slot / slots.page_size * slots.page_stride;
    u64 hash = 0;
#pragma unroll
    for (u64 run = 0; run < 2; ++run) {
      const u8* bytes = page + slots.runs[run].start + slot % slots.page_size * slots.runs[run].stride;
      for (u64 i = lane_id(); i < slots.runs[run].bytes; i += kWarp) {
        u64 mixed = ((i << 1 | run) << 8 | bytes[i]) * 0x9e3779b97f4a7c15;
        mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
        mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
        hash += mixed ^ mixed >> 31;
      }
    }
#pragma unroll
    for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) hash += __shfl_xor_sync(kAllLanes, hash, lanes);
    if (lane_id() != 0) continue;
    const bool trespassed = compare && hash != hashes[slot] && !(marks[slot] & kExpected);
    marks[slot] = (marks[slot] & kTrespassed) | (trespassed ? kTrespassed : 0);
    hashes[slot] = hash;
  }
}

__global__ void expect_slots(const __grid_constant__ Elements expected, u8* marks, i64 count) {
  pdl_wait();
  expected.for_each([&](u64, u64 bits) {
    if (const i64 slot = expected.as_signed(bits); 0 <= slot && slot < count) marks[slot] |= kExpected;
  });
}

}  // namespace rtkernels::debug
