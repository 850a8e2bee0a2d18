// sample_tiles, then merge_tiles: the token of each row with the greatest logit + temperature * Gumbel noise. That is
// a draw from softmax(logits / temperature), and the argmax at temperature 0.
//
//   in      logits [requests, middle, inner, vocab]; temperature; seeds [requests]; positions [requests, middle, inner]
//   out     winners [rows, tiles], from the first kernel to the second; tokens [requests, middle, inner]
//   launch  blocks of kThreads: a warp for each tile of each row, then a warp for each row
//   ties    go to the lower token id
//   bad     NaN counts as -inf, and a row with nothing above that gives token 0
//   PDL     neither touches global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "argmax.cuh"
#include "noise.cuh"

namespace rtkernels::logits {

struct Positions {
  enum Kind : int { kRowIndex, kOneForAll, kOneEach };
  Indices given;
  Kind kind;

  __device__ i64 operator()(u32 row_index, Place place) const {
    return kind == kRowIndex ? row_index : given(place.request, place.middle, kind == kOneEach ? place.inner : 0);
  }
};

// By one warp.
template <class T>
__device__ Winner argmax_of_tile(const Row<T>& row, int first) {
  const RowEnds<T> ends(row);
  Argmax<T> argmax(row);
  if (argmax.first + first <= argmax.last) argmax.template scan<kTileLoads>(argmax.first + first, kTileStep);
  return argmax.winner().against(ends.winner()).of_warp();
}

// By one warp. Its packs count from token 0, aligned or not, as four tokens share a call of the generator.
template <class T>
__device__ Winner draw_from_tile(const Row<T>& row, int first, float temperature, u64 seed, u64 position) {
  Pack<T> packs[kTileLoads];
  row.load(first, kTileStep, packs);
  const float scale = temperature * 0.69314718f;
  float top = -infinity();
  int top_offset = -first;
#pragma unroll
  for (int i = 0; i < kTileLoads * kPack; i += 4) {
    const int offset = i / kPack * kTileStep + i % kPack;
    if (i % kPack == 0 && first + offset >= row.vocab) break;
    const uint4 quad = random_words(seed, position, u32(first + offset) / 4);
    const u32 words[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float score = fmaf(gumbel_base2(words[j]), scale, packs[i / kPack].value(i % kPack + j));
      if (score > top) top = score, top_offset = offset + j;
    }
  }
  return Winner::of(top, first + top_offset).of_warp();
}

template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads) sample_tiles(Array<const T> logits, Axes axes, Temperature temperature,
                                                         Indices seeds, Positions positions, Array<Winner> winners) {
  const u32 tile = blockIdx.x * (kThreads / kWarp) + warp_id(), row_index = axes.tiles.quotient(tile);
  if (row_index >= axes.rows) return;
  const Place place = axes.place(row_index);
  const Row<T> row(place.in(logits), axes.vocab);
  const int first = axes.tiles.remainder(tile) * kTile + lane_id() * kPack;
  pdl_wait();
  pdl_trigger();

  Winner winner;
  if (const float heat = temperature(place.request); heat > 0) {
    winner = draw_from_tile(row, first, heat, seeds(place.request), positions(row_index, place));
  } else {
    winner = argmax_of_tile(row, first);
  }
  if (lane_id() == 0) winners.data[tile] = winner;
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads) merge_tiles(Array<const Winner> winners, Axes axes, Array<int> tokens) {
  const u32 row = blockIdx.x * (kThreads / kWarp) + warp_id(), tiles = axes.tiles.divisor;
  if (row >= axes.rows) return;
  int* token = axes.place(row).in(tokens);
  pdl_wait();
  pdl_trigger();

  const Winner winner = Winner::among<8>(winners.data + u64(row) * tiles, tiles);
  if (lane_id() == 0) *token = winner.token;
}

}  // namespace rtkernels::logits
