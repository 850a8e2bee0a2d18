// summarize_tiles: the first half of topk_log_probs and token_log_probs, and their only pass over all the logits.
//
//   in      logits [requests, middle, inner, vocab]; temperature
//   out     masses [rows, tiles]: each tile's share of the softmax's denominator
//           maxima [rows, tiles * 128 >> group_shift]: the key of the greatest logit in each group of neighbouring
//           tokens. A group is 1 << group_shift packs, at most 16. Tiles and groups count from Row::origin.
//   launch  a warp for each tile of each row, in blocks of kThreads
//   bad     NaN counts as -inf
//   PDL     touches no global memory before its wait. No trigger: an early start slows the next kernel.
#pragma once

#include <rtkernels/pdl.cuh>

#include "softmax.cuh"

namespace rtkernels::logits {

template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads)
    summarize_tiles(Array<const T> logits, Axes axes, Temperature temperature, Array<Mass> masses,
                    Array<typename Format<T>::Bits> maxima, int group_shift) {
  const u32 tile = blockIdx.x * (kThreads / kWarp) + warp_id(), row_index = axes.tiles.quotient(tile);
  if (row_index >= axes.rows) return;
  const Place place = axes.place(row_index);
  const Row<T> row(place.in(logits), axes.vocab);
  pdl_wait();

  Pack<T> packs[kTileLoads];
  row.load(row.origin() + axes.tiles.remainder(tile) * kTile + lane_id() * kPack, kTileStep, packs);
  const Softmax softmax(temperature(place.request));

  float group_max[kTileLoads], top = -infinity();
#pragma unroll
  for (int i = 0; i < kTileLoads; ++i) top = fmaxf(top, group_max[i] = packs[i].max());
  const Mass mass = softmax.of_tile(packs, top);
  if (lane_id() == 0) masses.data[tile] = mass;

#pragma unroll 1
  for (int step = 1; step < 1 << group_shift; step *= 2) {
#pragma unroll
    for (float& value : group_max) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  if (lane_id() & ((1 << group_shift) - 1)) return;
  auto* keys = pinned(maxima.data + u64(tile) * (u32(kTile / kPack) >> group_shift));
#pragma unroll
  for (int i = 0; i < kTileLoads; ++i) {
    keys[u32(i * kWarp + lane_id()) >> group_shift] = key_of<T>(Format<T>::bits(group_max[i]));
  }
}

}  // namespace rtkernels::logits
