// The one argument of an attention kernel, and how its queries and tokens are fetched.
#pragma once

#include "outputs.cuh"
#include "tiles.cuh"

namespace rtkernels::attention {

// All that is needed to end one row of a segment.
struct alignas(8) RowEnd {
  RowTarget target;
  float sink;  // a logit, or -inf
  bool live;
};

template <class C>
struct Problem {
  using Tiling = typename C::Tiling;
  using Cache = typename C::Cache;

  Batch<Tiling> batch;
  Outputs<Tiling, typename C::T> out;
  Array<const typename C::T> q;  // [B, nodes, heads, width]
  Array<const Cache> keys;       // [pages, page size, KV heads, width], or MLA's [pages, page size, width]
  Array<const Cache> values;     // shaped like the keys; null for MLA
  Indices block_table;           // [B, pages of a request]
  Array<const SplitPoint> plan;  // [splits + 1], or null
  Array<const float> sinks;      // [heads], or null
  ScoreTransform transform;
  float value_scale;
  int pages, page_shift;

  // Of a query and a key. Heads of 96 run as heads of 128 that end in zeros.
  __device__ int columns() const { return C::kWidth == 128 && out.columns == 96 ? 96 : C::kWidth; }

  __device__ bool pages_suit_tma() const { return C::kLeastTmaPage > 0 && 1 << page_shift >= C::kLeastTmaPage; }

  // That of the row tile's row `row`, or if that isn't in use, any query.
  __device__ const typename C::T* query(const RowTile<Tiling>& rows, int row) const {
    if (row >= rows.live_rows) row = 0;
    return q.at(u32(rows.request), rows.node(batch, row), rows.head(batch, row));
  }

  // Eight neighbouring lanes start the copy of one query, to row `row % kRows` of `tile`.
  template <int kRows>
  __device__ void copy_query(Tile<C, kRows>& tile, const RowTile<Tiling>& rows, int row) const {
    tile.copy_row(row, query(rows, row), row < rows.live_rows, columns());
  }

  // A warp starts the copy of kCount queries. Lane l names the row l % kCount of them.
  template <int kCount>
  __device__ void copy_queries(Tile<C, C::kRows>& tile, const RowTile<Tiling>& rows, int row) const {
    tile.template copy_rows<kCount>(row & -kCount, query(rows, row), row < rows.live_rows, columns());
  }

  // -1 unless it is `wanted`, or for an int64 that needs its high word. The low word isn't looked at here, so that its
  // load can stay in flight. Nor is there a branch, which would keep the work on its two sides from overlapping.
  __device__ int page_if(bool wanted, u32 request, int token) const {
    const i64 at = request * block_table.stride[0] + u32(token >> page_shift);
    const int* words =
        reinterpret_cast<const int*>(static_cast<const u8*>(block_table.data) + at * u32(block_table.bytes));
    const int high = wanted & (block_table.bytes == 8) ? words[1] : 0;
    return wanted & (high == 0) ? words[0] : -1;
  }

  // -1 outside the segment's tokens. Only a window can begin within a tile.
  __device__ int page_of(const Segment<Tiling>& segment, int token) const {
    return page_if(Tiling::kGrouped ? segment.tokens.holds(token) : token < segment.tokens.end, segment.request, token);
  }

  __device__ int offset_in_page(int token) const { return token & ((1 << page_shift) - 1); }

  // Each eight neighbouring lanes name one token of MLA's cache and its page, and start its copy.
  template <class... Policy>
  __device__ void copy_token(Tile<C, C::kTileTokens>& tile, int token, int page, Policy... policy) const {
    const bool present = u32(page) < pages;
    tile.copy_row(token, keys.at(present ? u32(page) : 0, u32(offset_in_page(token))), present, columns(), policy...);
  }

  // A warp starts the copy of kCount tokens of one head. Lane l names the token l % kCount of them, and its page.
  template <int kCount, class... Policy>
  __device__ void copy_tokens(Tile<C, C::kTileTokens>& tile, const Array<const Cache>& from, int kv_head, int token,
                              int page, Policy... policy) const {
    const bool present = u32(page) < pages;
    const Cache* mine = from.at(present ? u32(page) : 0, u32(offset_in_page(token)), u32(kv_head));
    tile.template copy_rows<kCount>(token & -kCount, mine, present, columns(), policy...);
  }

  // Every row of a segment comes here, so the first records the row tile for the merge. A sink counts once however a
  // unit is split: in its first segment.
  __device__ RowEnd row_end(const Segment<Tiling>& segment, int row) const {
    if (row == 0 && segment.piece == kContinued) out.record.row_tile(unhoisted(blockIdx.y)) = segment;
    const bool live = row < segment.live_rows;
    const bool sinks_here = Tiling::kGrouped && sinks.data && segment.piece != kContinued;
    const float sink = live && sinks_here ? *sinks.at(segment.head(batch, row)) * kLog2E : -infinity();
    return {out.target(batch, segment, row), sink, live};
  }

  // Ends a row's softmax, and stores its denominator if `stores`. Returns the factor for its weighted values.
  __device__ float finish_row(const RowEnd& row, bool whole, const OnlineSoftmax<typename C::Math>& softmax,
                              RowPair scale, int half, bool stores = true) const {
    RowTotal total = softmax.template total<typename C::T>(half, scale, row.live);
    if (Tiling::kGrouped && sinks.data) total.add_sink(row.sink);
    if (stores) out.store_denominator(row.target, whole, total.denominator);
    return value_factor(total);
  }

  __device__ float value_factor(const RowTotal& total) const {
    return total.inverse * value_scale * (C::kFp8 ? fp8::kWidenedUnit : 1);
  }

  // The tile that a segment has so many after this one. In a strand, other strands' steps lie between.
  __device__ int tile_after(int tile, int count = 1) const {
    constexpr u32 kTiles = Tiling::kStepTokens / C::kTileTokens;
    return tile + count + (tile % kTiles + count) / kTiles * batch.gap() * kTiles;
  }
};

// The tiles that hold a segment's tokens, numbered from the request's first token.
template <class C>
struct TileRange {
  int first, end;

  __device__ explicit TileRange(const Segment<typename C::Tiling>& segment)
      : first(u32(segment.tokens.begin) / C::kTileTokens), end(ceil_div<u32>(segment.tokens.end, C::kTileTokens)) {}

  // Less those of other strands.
  __device__ int count(const Batch<typename C::Tiling>& batch) const {
    constexpr u32 kTiles = C::Tiling::kStepTokens / C::kTileTokens;
    const int steps = (end - 1) / kTiles - first / kTiles;
    return end - first - (steps - (steps >> batch.strand_bits())) * kTiles;
  }
};

// For a segment's unmasked tokens. MLA has no window, so there they begin at 0.
template <class C>
__device__ bool covers_tile(TokenRange tokens, int tile) {
  if constexpr (!C::Tiling::kGrouped) return tile < int(u32(tokens.end) / C::kTileTokens);
  return tokens.covers(tile * C::kTileTokens, C::kTileTokens);
}

}  // namespace rtkernels::attention
