// Queries and cached tokens in shared memory.
#pragma once

#include "../common/mma.cuh"
#include "config.cuh"
#include "softmax.cuh"

namespace rtkernels::attention {

// Lanes that copy one row of E together: each moves 16 bytes of every 64 columns. A warp copies kRowsAtOnce rows.
template <class E>
constexpr int kRowLanes = 64 * sizeof(E) / 16;
template <class E>
constexpr int kRowsAtOnce = kWarp / kRowLanes<E>;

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

  // kRowLanes neighbouring lanes start the copy of one row. An absent row becomes zeros, so that it can't bring a NaN,
  // and so do the columns from `columns` on. Sixteen fp8 values land in the first of the two pieces that they will
  // fill.
  template <class E, class... Policy>
  __device__ void copy_row(u32 row, const E* source, bool present, int columns, Policy... policy) {
    const u32 column = first_column<E>();
    copy_lanes_share(address(row % kRows, column / 8), source, column, present, columns, policy...);
  }

  // A warp starts the copy of kCount rows from `first_row` on. Lane l names the source of row l % kCount of them.
  template <int kCount, class E, class... Policy>
  __device__ void copy_rows(u32 first_row, const E* mine, bool present, int columns, Policy... policy) {
    const u32 row = unhoisted(threadIdx.x) % kWarp / kRowLanes<E>, column = first_column<E>();
    const u32 to = address(first_row % kRows + row, column / 8);
    const u32 all_present = __ballot_sync(kAllLanes, present) >> row;
#pragma unroll
    for (int below = 0; below < kCount; below += kRowsAtOnce<E>) {
      const E* source = reinterpret_cast<const E*>(__shfl_sync(kAllLanes, u64(mine), row + below));
      const u32 lower = (to ^ below % 8 * (128 + 16)) + below / 8 * kGroupBytes;
      copy_lanes_share(lower, source, column, all_present >> below & 1, columns, policy...);
    }
  }

  // Widens kCount rows of fp8 to fp16 where they lie. A lane widens just what it copied, so once its own copies have
  // landed it needs no barrier. It has kLoads loads in flight.
  template <int kCount, int kLoads>
  __device__ void widen_rows(u32 first_row) {
    constexpr int kPairs = kCount / 8 * kChunks;
    static_assert(kPairs % kLoads == 0);
    const u32 lane = unhoisted(threadIdx.x) % kWarp, mine = offset(first_row + lane / 4, lane % 4 * 2);
#pragma unroll
    for (int first = 0; first < kPairs; first += kLoads) {
      const auto ahead = [&](int i) {
        return (first + i) / kChunks * kGroupBytes + (first + i) % kChunks * kChunkBytes;
      };
      uint4 narrow[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) narrow[i] = piece_at(mine + ahead(i));
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        piece_at(mine + ahead(i)) = fp8::widen(narrow[i].x, narrow[i].y);
        piece_at((mine ^ 16) + ahead(i)) = fp8::widen(narrow[i].z, narrow[i].w);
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
  // Of this lane's share of each chunk.
  template <class E>
  __device__ static u32 first_column() {
    return unhoisted(threadIdx.x) % kRowLanes<E> * (16 / sizeof(E));
  }

  template <class E, class... Policy>
  __device__ static void copy_lanes_share(u32 to, const E* row, u32 column, bool present, int columns,
                                          Policy... policy) {
    const E* from = row + column;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const bool inside = 64 * chunk + column < columns;
      copy_async(to + chunk * kChunkBytes, from + 64 * chunk, present && inside, policy...);
    }
  }

  __device__ uint4& piece_at(u32 offset) { return *reinterpret_cast<uint4*>(bytes + offset); }
};

}  // namespace rtkernels::attention
