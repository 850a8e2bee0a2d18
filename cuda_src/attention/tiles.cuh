// Queries, cached tokens and the tree mask, on their way into shared memory.
#pragma once

#include "../common/mma.cuh"
#include "schedule.cuh"

namespace rtkernels::attention {

// kTokens rows of kWidth 16-bit values, in the layout that TMA writes and wgmma reads, and that ldmatrix reads without
// bank conflicts. A *group* of 8 rows by a *chunk* of 64 columns takes 1 KiB, each row's eight 16-byte pieces XORed
// with its number. What one TMA box fills is adjacent: all chunks of a latent group, or all groups of a head's chunk.
template <class Tiling, int kWidth>
struct alignas(1024) Tile {
  static constexpr int kChunks = kWidth / 64, kGroups = Tiling::kTokens / 8;
  static constexpr int kChunkBytes = 1024 * (Tiling::kGrouped ? kGroups : 1);
  static constexpr int kGroupBytes = 1024 * (Tiling::kGrouped ? 1 : kChunks);

  u8 bytes[kGroups * kChunks * 1024];

  // Of `piece` in a row's first chunk.
  __device__ u32 address(u32 row, u32 piece) const {
    return shared_address(bytes) + row / 8 * kGroupBytes + row % 8 * 128 + (piece ^ row % 8) * 16;
  }

  // From such an address, with `piece` below kPieces, on by `pieces`: a multiple of kPieces, which may leave the chunk.
  __device__ static u32 along(u32 address, int pieces) {
    return (address ^ pieces % 8 * 16) + pieces / 8 * kChunkBytes;
  }

  // Eight neighbouring lanes start the copy of one row. An absent row becomes zeros, so that it can't bring a NaN.
  template <class... Policy>
  __device__ void copy_row(u32 row, const void* source, bool present, Policy... policy) {
    const u32 to = address(row % Tiling::kTokens, lane_id() % 8);
    const u8* from = static_cast<const u8*>(source) + lane_id() % 8 * 16;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk)
      copy_async(to + chunk * kChunkBytes, from + chunk * 128, present, policy...);
  }
};

template <class Tiling, class T>
struct Inputs {
  Array<const T> q;      // [B, nodes, heads, width]
  Array<const T> cache;  // [pages, page size, width], or the keys [pages, page size, KV heads, width]
  Indices block_table;
  Array<const u32> mask;
  int pages, page_shift;
  float scale_log2;  // the scores' scale, times log2(e)

  // Row `row` of the row tile goes to row `row % kTokens` of `tile`.
  template <int kWidth>
  __device__ void copy_query(Tile<Tiling, kWidth>& tile, const Batch<Tiling>& batch, const RowTile<Tiling>& rows,
                             int row) const {
    const bool live = row < rows.live_rows;
    const u32 at = live ? rows.first_row + row : 0, node = at / batch.group;
    tile.copy_row(row, q.at(rows.request, node, rows.head(batch, at, node)), live);
  }

  // -1 beyond the segment's tokens. It isn't looked at here, so that the load can stay in flight. Of an int64 only
  // the low half is read.
  __device__ int page_of(const Segment<Tiling>& segment, int token) const {
    const i64 at = segment.request * block_table.stride[0] + (token >> page_shift);
    return token < segment.tokens ? static_cast<const int*>(block_table.data)[at << (block_table.bytes >> 3)] : -1;
  }

  __device__ int offset_in_page(int token) const { return token & ((1 << page_shift) - 1); }

  template <int kWidth, class... Policy>
  __device__ void copy_token(Tile<Tiling, kWidth>& tile, int token, int page, Policy... policy) const {
    const bool present = u32(page) < pages;
    tile.copy_row(token, cache.at(present ? u32(page) : 0, u32(offset_in_page(token))), present, policy...);
  }

  // Bit i says whether `row` sees token 32 window + i: 32 bits out of the prefix's ones and then its node's mask. The
  // window must end after the prefix, and begin within the segment's tokens.
  __device__ u32 visible(const Batch<Tiling>& batch, const Segment<Tiling>& segment, int row, int window) const {
    if (row >= segment.live_rows) return 0;
    const u32* words = mask.at(segment.request, u32(segment.first_row + row) / batch.group);
    const int first_node = window * 32 - segment.prefix, word = first_node >> 5;
    const u32 low = word < 0 ? ~0u : words[word], high = 32 * (word + 1) < batch.nodes ? words[word + 1] : 0;
    const u32 inside = ~0u >> max(window * 32 + 32 - segment.tokens, 0);
    return u32((u64(high) << 32 | low) >> (first_node & 31)) & inside;
  }
};

}  // namespace rtkernels::attention
