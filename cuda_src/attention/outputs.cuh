// Where a segment's result goes: into the output if it is a whole unit, and else into the workspace, for the merge.
#pragma once

#include "schedule.cuh"
#include "softmax.cuh"

namespace rtkernels::attention {

constexpr int kSpan = 256;  // a *span* of a row is the most columns that one warp holds

// Word j of lane l and word l of lane j change places, so that each lane has 16 adjacent bytes of a row.
__device__ inline uint4 transpose_among_four(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_id() & bit;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j & bit) continue;
      const u32 got = __shfl_xor_sync(kAllLanes, upper ? words[j] : words[j + bit], bit);
      words[j] = upper ? got : words[j];
      words[j + bit] = upper ? words[j + bit] : got;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// Eight merged columns, as a lane of an accumulator held them, times `by` and rounded: the 16 bytes that it is to
// store.
template <class T>
__device__ uint4 in_order(const float (&sum)[8], float by) {
  u32 pairs[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) pairs[j] = by == 0 ? 0 : T::pack(sum[2 * j] * by, sum[2 * j + 1] * by);
  return transpose_among_four(pairs);
}

// A partial row is stored as fp16 fractions of its largest value in each span. That halves the merge's traffic, costs
// a relative error of about 2e-4, and leaves float32's range.
struct alignas(16) PartialRow {
  Denominator denominator;
  float largest[2];
};

// Stores a lane's share of one row of an accumulator, which starts at `mine`, in that form. Returns the largest value.
template <int kCount>
__device__ float store_fractions(uint4* pieces, const float* mine, bool stores) {
  float largest[2] = {1e-30f, 1e-30f};
#pragma unroll
  for (int i = 0; i < kCount; i += 4)
    largest[0] = fmaxf(largest[0], fabsf(mine[i])), largest[1] = fmaxf(largest[1], fabsf(mine[i + 1]));
  const float top = row_max(fmaxf(largest[0], largest[1])), scale = __fdividef(1.0f, top);
  const auto pair = [&](int i) { return fp16::pack(mine[i] * scale, mine[i + 1] * scale); };
#pragma unroll
  for (int i = 0; i < kCount; i += 16) {
    const uint4 piece = {pair(i), pair(i + 4), pair(i + 8), pair(i + 12)};
    if (stores) pieces[i / 4] = piece;
  }
  return top;
}

// Where one row of a segment goes. Both are null for a row that the output doesn't have.
struct RowTarget {
  void* values;   // a row of o, or of fractions
  float* totals;  // its lse, if that is wanted, or its PartialRow
};

template <class Tiling, class T>
struct Outputs {
  Array<T> o;                 // [B, nodes, heads, columns]
  Array<float> lse;           // [B, nodes, heads], or null
  Array<fp16> fractions;      // [slots, rows, width]; each 32 columns lie as four lanes held them
  Array<float> partial_rows;  // [slots, rows] of PartialRow
  ScheduleRecord<Tiling> record;
  int columns;

  __device__ RowTarget final_target(const Batch<Tiling>& batch, const RowTilePlace<Tiling>& rows, int row) const {
    const u32 request = rows.request, node = rows.node(batch, row), head = rows.head(batch, row);
    if (node >= batch.nodes) return {};
    return {o.at(request, node, head), lse.data ? lse.at(request, node) + head : nullptr};
  }

  // With strands, a slot is one strand of one KV head, and has all its rows.
  __device__ RowTarget strand_target(const Batch<Tiling>& batch, const RowTilePlace<Tiling>& rows, u32 strand,
                                     u32 row) const {
    const u32 slot = (rows.request * batch.kv_heads + rows.kv_head << batch.strand_bits()) + strand;
    return {fractions.at(slot, rows.first_row + row), partial_rows.at(slot, rows.first_row + row)};
  }

  __device__ RowTarget target(const Batch<Tiling>& batch, const Segment<Tiling>& segment, int row) const {
    if (segment.whole()) return final_target(batch, segment, row);
    if (row >= segment.rows(batch)) return {};
    if (segment.piece >= kFirstStrand) return strand_target(batch, segment, segment.piece - kFirstStrand, row);
    const u32 slot = partial_slot(unhoisted(blockIdx.y) * gridDim.x + unhoisted(blockIdx.x), segment.piece);
    return {fractions.at(slot, u32(row)), partial_rows.at(slot, u32(row))};
  }

  // For the row of this lane and its three neighbours.
  __device__ static void store_denominator(RowTarget to, bool whole, Denominator denominator) {
    const bool stores = lane_id() % 4 == 0 && to.totals;
    float* totals = pinned(to.totals);
    const float lse = denominator.log();
    if (stores & whole) *totals = lse;
    if (stores & !whole) reinterpret_cast<PartialRow*>(totals)->denominator = denominator;
  }

  // One half of a warp's accumulator, times `inverse`. An `inverse` of 0 gives exact zeros.
  template <int kCount>
  __device__ void store_rows(RowTarget to, bool whole, int span, const float (&sum)[kCount], int half,
                             float inverse) const {
    if (!__any_sync(kAllLanes, to.values != nullptr)) return;
    const float* mine = sum + 2 * half;
    uint4* pieces = pinned(static_cast<uint4*>(to.values) + span * kSpan / 8 + lane_id() % 4);
    if (!whole) {
      PartialRow* partial = pinned(reinterpret_cast<PartialRow*>(to.totals));
      const float largest = store_fractions<kCount>(pieces, mine, to.values);
      if (to.values && lane_id() % 4 == 0) partial->largest[span] = largest * inverse;
      return;
    }
    const auto pair = [&](int i) { return inverse == 0 ? 0 : T::pack(mine[i] * inverse, mine[i + 1] * inverse); };
#pragma unroll
    for (int i = 0; i < kCount; i += 16) {
      u32 pairs[4] = {pair(i), pair(i + 4), pair(i + 8), pair(i + 12)};
      const uint4 adjacent = transpose_among_four(pairs);
      const bool padding = kCount == 128 / 2 && 2 * i == 96 && columns == 96;
      if (to.values && !padding) pieces[i / 4] = adjacent;
    }
  }
};

}  // namespace rtkernels::attention
