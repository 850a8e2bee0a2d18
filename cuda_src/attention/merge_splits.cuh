// merge_splits: the output of each unit that cuts have split, from its pieces' partial results.
//
//   launch  (band, parts - 1, kBlocksACut) blocks of kThreads. A cut between two units needs no work. The blocks of all
//           cuts through one unit share it, so a unit in many pieces gets many blocks.
//   order   pieces are added in the order of their tokens, so the bits never depend on timing
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "outputs.cuh"

namespace rtkernels::attention {

// A unit's pieces: the one that opens it, in part `first - 1`, then one in each part from `first` to `end - 1`.
struct Pieces {
  int first, end;

  __device__ Pieces(const Cut* cuts, int count, int unit) {
    int before = 0, through = 0;
#pragma unroll 5
    for (int i = lane_id(); i < count; i += kWarp) {
      const Cut cut = cuts[i];
      before += cut.unit < unit + (cut.tile == 0);
      through += cut.unit <= unit;
    }
    first = __reduce_add_sync(kAllLanes, before);
    end = __reduce_add_sync(kAllLanes, through);
  }

  __device__ int slot(int part) const {
    return partial_slot(part * gridDim.x + blockIdx.x, part < first ? kOpening : kContinued);
  }
};

// A *team* of kLanes lanes merges spans of rows, 8 columns to a lane, and has kLoads loads in flight.
template <int kWidth>
struct Merge {
  static constexpr int kSpans = ceil_div(kWidth, kSpan), kColumns = kWidth / kSpans;
  static constexpr int kLanes = kColumns / 8, kTeams = kWarp / kLanes, kLoads = kLanes < 16 ? kLanes : 16;
};

// A team's loads are kPieces pieces, of kLoads / kPieces spans that are `stride` apart. Only with one span may there be
// more pieces than that. Its lane i also weighs load i. `first` is the span of the warp's first team.
template <int kPieces, int kWidth, class Tiling, class T>
__device__ void merge_spans(const Batch<Tiling>& batch, const Outputs<Tiling, T>& out, const RowTile<Tiling>& rows,
                            Pieces pieces, int first, int stride) {
  using M = Merge<kWidth>;
  constexpr int kSpans = M::kSpans, kLanes = M::kLanes, kLoads = M::kLoads;
  const int stored_spans = kSpans * rows.rows(batch);
  if (first >= stored_spans) return;
  if constexpr (M::kTeams > 1) first += lane_id() / kLanes;
  float peak = -infinity(), total = 0, sum[8] = {};
#pragma unroll 1
  for (int part = pieces.first - 1;; part += kPieces) {
    const auto span_of = [&](int load) { return first + load / kPieces * stride; };
    const auto exists = [&](int load) { return part + load % kPieces < pieces.end && span_of(load) < stored_spans; };
    const int mine = lane_id() % kLoads, my_slot = pieces.slot(part + mine % kPieces), my_span = span_of(mine);
    float log2_sum = -infinity(), largest = 0;
    if (exists(mine)) {
      const PartialRow& row = out.partial_row(my_slot, my_span / kSpans);
      log2_sum = row.log2_sum, largest = row.largest[my_span % kSpans];
    }
    uint4 loaded[kLoads];
    const uint4* fractions = reinterpret_cast<const uint4*>(out.fractions.data) + lane_id() % kLanes;
    const u32 my_offset = (my_slot * out.fractions.stride[0] + my_span * M::kColumns) / 8;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const u32 offset = __shfl_sync(kAllLanes, my_offset, i, kLanes);
      loaded[i] = exists(i) ? fractions[offset] : uint4{};
    }

    float top = fmaxf(peak, log2_sum);
#pragma unroll
    for (int bit = 1; bit < kPieces; bit *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, bit));
    const float base = top == -infinity() ? 0.0f : top, rescale = fast_exp2(peak - base);
    float weight = fast_exp2(log2_sum - base), added = weight;
#pragma unroll
    for (int bit = 1; bit < kPieces; bit *= 2) added += __shfl_xor_sync(kAllLanes, added, bit);
    peak = top, total = total * rescale + added, weight *= largest;

    const bool last = kPieces < kLoads || part + kPieces >= pieces.end, live = total != 0;
    const float inverse = live ? __fdividef(1.0f, total) : 0.0f;
    if (last && lane_id() % kLanes == mine && mine % kPieces == 0 && my_span % kSpans == 0 && my_span < stored_spans) {
      out.store_lse(batch, rows, my_span / kSpans, live ? peak + fast_log2(total) : -infinity());
    }
    const u64 my_row =
        u64(my_span < stored_spans ? out.row_of_o(batch, rows, my_span / kSpans) + my_span % kSpans * kSpan : nullptr);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const float w = __shfl_sync(kAllLanes, weight, i, kLanes);
      const u32 pairs[4] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (i % kPieces == 0) sum[j] = kPieces < kLoads ? 0.0f : sum[j] * rescale;
        sum[j] = fmaf(w, j % 2 ? fp16::high(pairs[j / 2]) : fp16::low(pairs[j / 2]), sum[j]);
      }
      if (i % kPieces < kPieces - 1 || !last) continue;
      const float by = __shfl_sync(kAllLanes, inverse, i, kLanes);
      u32 result[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) result[j] = by == 0 ? 0 : T::pack(sum[2 * j] * by, sum[2 * j + 1] * by);
      const uint4 adjacent = transpose_among_four(result);
      if (const u64 to = __shfl_sync(kAllLanes, my_row, i, kLanes))
        reinterpret_cast<uint4*>(to)[lane_id() % kLanes] = adjacent;
    }
    if (last) return;
  }
}

template <class Tiling, class T, int kWidth, int kThreads, int kBlocksACut>
__global__ void __launch_bounds__(kThreads, kBlocksACut)
    merge_splits(const __grid_constant__ Batch<Tiling> batch, const __grid_constant__ Outputs<Tiling, T> out) {
  using M = Merge<kWidth>;
  static_assert(kBlocksACut * kThreads / M::kLanes * (M::kLoads / 2) >= Tiling::kRows * M::kSpans,
                "one cut's teams must cover a row tile");
  pdl_wait();
  pdl_trigger();
  const int part = blockIdx.y + 1;
  const Cut cut = out.cuts.data[part];
  const Pieces pieces(out.cuts.data, batch.parts + 1, cut.unit);
  if (cut.tile == 0) return;
  const RowTile<Tiling> rows(batch, cut.unit, blockIdx.x);

  const int cuts = pieces.end - pieces.first, blocks = cuts * kBlocksACut, warps = blocks * (kThreads / kWarp);
  const int me = warp_id() * blocks + (part - pieces.first) * kBlocksACut + blockIdx.z;
  if (cuts < 2) {
    merge_spans<2, kWidth>(batch, out, rows, pieces, me * M::kTeams, warps * M::kTeams);
  } else if (cuts < 4) {
    merge_spans<4, kWidth>(batch, out, rows, pieces, me * M::kTeams, warps * M::kTeams);
  } else if (cuts < 8) {
    merge_spans<8, kWidth>(batch, out, rows, pieces, me * M::kTeams, warps * M::kTeams);
  } else {
    merge_spans<M::kLoads, kWidth>(batch, out, rows, pieces, me * M::kTeams, warps * M::kTeams);
  }
}

}  // namespace rtkernels::attention
