// Where a segment's result goes: into the output if it is a whole unit, and else into the workspace, for the merge.
#pragma once

#include "schedule.cuh"
#include "softmax.cuh"

namespace rtkernels::attention {

constexpr int kSpan = 256;  // the most columns that one warp holds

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

// A partial row is stored as fp16 fractions of its largest value in each span. That halves the merge's traffic, costs
// a relative error of about 2e-4, and leaves float32's range.
struct alignas(16) PartialRow {
  float log2_sum, largest[2];
};

template <class Tiling, class T>
struct Outputs {
  Array<T> o;                 // [B, nodes, heads, width]
  Array<float> lse;           // [B, nodes, heads], or null
  Array<Cut> cuts;            // [parts + 1]
  Array<fp16> fractions;      // [slots, rows, width]; each 32 columns lie as four lanes held them
  Array<float> partial_rows;  // [slots, rows] of PartialRow

  __device__ PartialRow& partial_row(int slot, int row) const {
    return *reinterpret_cast<PartialRow*>(partial_rows.at(slot, row));
  }

  // Null beyond the last node.
  __device__ T* row_of_o(const Batch<Tiling>& batch, const RowTile<Tiling>& rows, int row) const {
    const u32 at = rows.first_row + row, node = at / batch.group;
    return node < batch.nodes ? o.at(rows.request, node, rows.head(batch, at, node)) : nullptr;
  }

  __device__ void store_lse(const Batch<Tiling>& batch, const RowTile<Tiling>& rows, int row, float log2_sum) const {
    const u32 at = rows.first_row + row, node = at / batch.group;
    if (lse.data && node < batch.nodes) lse.at(rows.request, node)[rows.head(batch, at, node)] = log2_sum * 0.69314718f;
  }

  // For the row of this lane and its three neighbours.
  __device__ void store_log2_sum(const Batch<Tiling>& batch, const Segment<Tiling>& segment, int row,
                                 float log2_sum) const {
    if (lane_id() % 4 != 0) return;
    if (segment.piece == kWhole) {
      store_lse(batch, segment, row, log2_sum);
    } else if (row < segment.rows(batch)) {
      partial_row(slot_of(segment), row).log2_sum = log2_sum;
    }
  }

  // One half of a warp's accumulator, times `inverse`. An `inverse` of 0 gives exact zeros.
  template <int kCount>
  __device__ void store_rows(const Batch<Tiling>& batch, const Segment<Tiling>& segment, int row, int span,
                             const float (&sum)[kCount], int half, float inverse) const {
    const float* mine = sum + 2 * half;
    if (segment.piece != kWhole) {
      float largest[2] = {1e-30f, 1e-30f};
#pragma unroll
      for (int i = 0; i < kCount; i += 4)
        largest[0] = fmaxf(largest[0], fabsf(mine[i])), largest[1] = fmaxf(largest[1], fabsf(mine[i + 1]));
      const float top = row_max(fmaxf(largest[0], largest[1])), scale = __fdividef(1.0f, top);
      if (row >= segment.rows(batch)) return;
      if (lane_id() % 4 == 0) partial_row(slot_of(segment), row).largest[span] = top * inverse;
      uint4* to = reinterpret_cast<uint4*>(fractions.at(slot_of(segment), row) + span * kSpan) + lane_id() % 4;
      const auto pair = [&](int i) { return fp16::pack(mine[i] * scale, mine[i + 1] * scale); };
#pragma unroll
      for (int i = 0; i < kCount; i += 16) to[i / 4] = {pair(i), pair(i + 4), pair(i + 8), pair(i + 12)};
      return;
    }
    T* to = row_of_o(batch, segment, row);
    const auto pair = [&](int i) { return inverse == 0 ? 0 : T::pack(mine[i] * inverse, mine[i + 1] * inverse); };
#pragma unroll
    for (int i = 0; i < kCount; i += 16) {
      u32 pairs[4] = {pair(i), pair(i + 4), pair(i + 8), pair(i + 12)};
      const uint4 adjacent = transpose_among_four(pairs);
      if (to) reinterpret_cast<uint4*>(to + span * kSpan)[i / 4 + lane_id() % 4] = adjacent;
    }
  }

 private:
  __device__ static int slot_of(const Segment<Tiling>& segment) {
    const u32 part = Tiling::kGrouped ? unhoisted(blockIdx.y) : blockIdx.y;  // or sm_100 spills it
    return partial_slot(part * gridDim.x + blockIdx.x, segment.piece);
  }
};

}  // namespace rtkernels::attention
