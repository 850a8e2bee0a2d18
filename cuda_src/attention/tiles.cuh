// Queries and cached tokens in shared memory.
#pragma once

#include "../common/mma.cuh"
#include "config.cuh"
#include "softmax.cuh"

namespace rtkernels::attention {

// kRows rows of 16-bit values, in the layout that TMA writes and wgmma reads, and that ldmatrix reads without bank
// conflicts. A *group* of 8 rows by a *chunk* of 64 columns takes 1 KiB, each row's eight 16-byte *pieces* XORed with
// its number. What one TMA box fills is adjacent: all chunks of a latent group, or all groups of a head's chunk.
template <class C, int kRows>
struct alignas(1024) Tile {
  static constexpr int kChunks = C::kWidth / 64, kGroups = kRows / 8;
  static constexpr int kChunkBytes = 1024 * (C::Tiling::kGrouped ? kGroups : 1);
  static constexpr int kGroupBytes = 1024 * (C::Tiling::kGrouped ? 1 : kChunks);

  u8 bytes[kGroups * kChunks * 1024];

  // Of `piece` in a row's first chunk. The XOR comes last, on the whole address: where the assembler can split off a
  // uniform base, it turns a cp.async with an L2 policy into an illegal instruction.
  __device__ static u32 offset(u32 row, u32 piece, u32 base = 0) {
    return (base + row / 8 * kGroupBytes + row % 8 * 128 + piece * 16) ^ row % 8 * 16;
  }

  __device__ u32 address(u32 row, u32 piece) const { return offset(row, piece, shared_address(bytes)); }

  // From such an address, with `piece` below some power of two, on by a multiple of that, which may leave the chunk.
  __device__ static u32 along(u32 address, int pieces) {
    return (address ^ pieces % 8 * 16) + pieces / 8 * kChunkBytes;
  }

  // Bytes from a row's start to the 16 columns of wgmma number `k`.
  __device__ static constexpr int step_offset(int k) { return k / 4 * kChunkBytes + k % 4 * 32; }

  // Eight neighbouring lanes start the copy of one row. An absent row becomes zeros, so that it can't bring a NaN, and
  // so do the columns from `columns` on. Each 128 values of fp8 land in the first of the two chunks that they need.
  template <class E, class... Policy>
  __device__ void copy_row(u32 row, const E* source, bool present, int columns, Policy... policy) {
    const u32 piece = unhoisted(threadIdx.x) % 8;
    copy_pieces(landing<E>(row % kRows, piece), source, piece, present, columns, policy...);
  }

  // A warp starts the copy of kCount rows from `first_row` on. Lane l names the source of row l % kCount of them.
  template <int kCount, class E, class... Policy>
  __device__ void copy_rows(u32 first_row, const E* mine, bool present, int columns, Policy... policy) {
    const u32 lane = unhoisted(threadIdx.x) % kWarp, row = lane / 8, piece = lane % 8;
    const u32 to = landing<E>(first_row % kRows + row, piece), all_present = __ballot_sync(kAllLanes, present) >> row;
#pragma unroll
    for (int below = 0; below < kCount; below += 4) {
      const E* source = reinterpret_cast<const E*>(__shfl_sync(kAllLanes, u64(mine), row + below));
      const u32 lower = (to ^ below % 8 * (sizeof(E) == 1 ? 128 : 128 + 16)) + below / 8 * kGroupBytes;
      copy_pieces(lower, source, piece, all_present >> below & 1, columns, policy...);
    }
  }

  // A warp widens the kCount rows of fp8 that it copied, where they lie, once each lane's own copies have landed. In a
  // *step*, each eight lanes turn 128 values of one row into two chunks. kSteps steps are in flight at once.
  template <int kCount, int kSteps>
  __device__ void widen_rows(u32 first_row) {
    constexpr int kPairs = ceil_div(kChunks, 2), kAllSteps = kCount / 4 * kPairs;
    const u32 lane = unhoisted(threadIdx.x) % kWarp, row = first_row + lane / 8;
    const u32 from = fp8_offset(row, lane % 8 / 2) + lane % 2 * 8, to = offset(row, lane % 8);
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kAllSteps; first += kSteps) {
      // Item i is one chunk's worth of four rows, `below(i)` rows down.
      const auto below = [&](int i) { return (first + i / 2) / kPairs * 4; };
      const auto chunk = [&](int i) { return (first + i / 2) % kPairs * 2 + i % 2; };
      const auto exists = [&](int i) { return below(i) < kCount && chunk(i) < kChunks; };
      uint2 narrow[2 * kSteps];
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const u32 ahead = below(i) / 8 * kGroupBytes + below(i) % 8 * 128 + chunk(i & -2) * kChunkBytes;
        if (exists(i)) narrow[i] = *reinterpret_cast<const uint2*>(bytes + (from ^ i % 2 * 64) + ahead);
      }
      __syncwarp();  // the stores overwrite what other lanes have loaded
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const u32 ahead = below(i) / 8 * kGroupBytes + below(i) % 8 * 128 + chunk(i) * kChunkBytes;
        if (exists(i)) piece_at((to ^ below(i) % 8 * 16) + ahead) = fp8::widen(narrow[i].x, narrow[i].y);
      }
    }
  }

  // Beside an fp8 cache, four neighbouring lanes turn a row of queries into fp16. Returns what a product of 1 then
  // stands for. A bf16 row is scaled by the power of two that puts its largest value at the top of fp16's range, so
  // that all values down to 2^-31 of that one stay exact.
  __device__ float query_to_fp16(bf16, u32 row) {
    const u32 mine = offset(row, lane_id() % 4 * 2);
    const auto piece = [&](int i) -> uint4& { return piece_at((mine ^ i % 2 * 16) + i / 2 * kChunkBytes); };
    const auto size = [](u32 pair) { return fmaxf(fabsf(bf16::low(pair)), fabsf(bf16::high(pair))); };
    float largest = 0x1p-95f;
#pragma unroll 2
    for (int i = 0; i < 2 * kChunks; ++i) {
      const uint4 p = piece(i);
      largest = fmaxf(largest, fmaxf(fmaxf(size(p.x), size(p.y)), fmaxf(size(p.z), size(p.w))));
    }

    const u32 exponent = (__float_as_uint(row_max(largest)) >> 23) - 14;  // biased, of 2^-14 times the largest
    const float factor = __uint_as_float((2 * 127 - exponent) << 23);
    const auto scaled = [&](u32 pair) { return fp16::pack(bf16::low(pair) * factor, bf16::high(pair) * factor); };
#pragma unroll 2
    for (int i = 0; i < 2 * kChunks; ++i) {
      const uint4 p = piece(i);
      piece(i) = {scaled(p.x), scaled(p.y), scaled(p.z), scaled(p.w)};
    }
    return __uint_as_float(exponent << 23) * fp8::kWidenedUnit;
  }

  __device__ float query_to_fp16(fp16, u32) { return fp8::kWidenedUnit; }

 private:
  // Rows of fp8 have a swizzle of their own: odd ones swap their halves, so that widening has no bank conflicts.
  __device__ static u32 fp8_offset(u32 row, u32 piece, u32 base = 0) {
    return (base + row / 8 * kGroupBytes + row % 8 * 128 + piece * 16) ^ row % 2 * 64;
  }

  template <class E>
  __device__ u32 landing(u32 row, u32 piece) const {
    return sizeof(E) == 1 ? fp8_offset(row, piece, shared_address(bytes)) : address(row, piece);
  }

  // One piece of each 128 bytes of a row. Unless eight lanes' pieces fill one line of shared memory, the hardware
  // fetches them one by one.
  template <class E, class... Policy>
  __device__ static void copy_pieces(u32 to, const E* row, u32 piece, bool present, int columns, Policy... policy) {
    const u32 column = piece * (16 / sizeof(E));
    const E* from = row + column;
#pragma unroll
    for (int first = 0; first < C::kWidth; first += 128 / sizeof(E)) {
      copy_async(to + first / 64 * kChunkBytes, from + first, present && first + column < columns, policy...);
    }
  }

  __device__ uint4& piece_at(u32 offset) { return *reinterpret_cast<uint4*>(bytes + offset); }
};

}  // namespace rtkernels::attention
