// sample_tiles, then merge_tiles: the token of each row with the greatest logit + temperature * Gumbel noise. That is
// a draw from softmax(logits / temperature), and the argmax at temperature 0.
//
//   in      logits [requests, middle, inner, vocab]; temperature; seeds [requests]; positions [requests, middle, inner]
//   out     winners [rows, runs], from the first kernel to the second; tokens [requests, middle, inner]
//   launch  blocks of kThreads: a warp for each `run` tiles of each row, which `axes` counts as one; then one a row
//   ties    go to the lower token id
//   bad     NaN counts as -inf, and a row with nothing above that gives token 0
//   PDL     neither touches global memory before its wait, and the second lets no kernel start before its stores
#pragma once

#include <rtkernels/pdl.cuh>

#include "argmax.cuh"
#include "noise.cuh"

namespace rtkernels::logits {

// By one warp.
template <class T>
__device__ Winner argmax_of_tile(const Row<T>& row, int first, int tiles = 1) {
  const RowEnds<T> ends(row);
  Argmax<T> argmax(row);
#pragma unroll 1
  for (first += argmax.first; tiles > 0 && first <= argmax.last; --tiles, first += kTile)
    argmax.template scan<kTileLoads>(first, kTileStep);
  return argmax.winner().against(ends.winner()).of_warp();
}

// The best of tokens `first` to `first + 3` whose logits reach `cutoff`. `first` is a multiple of 4.
template <class T>
__device__ Winner draw_from_quad(const Row<T>& row, int first, float temperature, RowNoise noise, float cutoff) {
  float logits[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) logits[i] = Format<T>::value(row.bits(first + i));
  const Quad quad = noise.of_quad(first);
  float top = -infinity();
  int top_token = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float score = noisy(logits[i], temperature, quad.words[i]);
    if (logits[i] >= cutoff && score > top) top = score, top_token = first + i;
  }
  return Winner::of(top, top_token);
}

// By one warp, for a *run* of up to four tiles from token `first` on, which share the fixed costs. Its packs count from
// token 0, aligned or not, as each quad of tokens shares a call of the generator.
template <class T, class FindNoise>
__device__ Winner draw_from_run(const Row<T>& row, int first, int tiles, float temperature, FindNoise find_noise) {
  constexpr int kQuads = kTileLoads * kPack / 4;
  const auto start = [&](int lane, u32 quad) { return first + lane * kPack + quad / 2 * kTileStep + quad % 2 * 4; };
  Pack<T> packs[kTileLoads];
  row.load(start(lane_id(), 0), kTileStep, packs);
  const RowNoise noise = find_noise();  // its loads overlap the first tile's

  // Bound each quad's scores by its greatest logit with its luckiest word. That costs a fraction of the four scores.
  float greatest = -infinity(), second = -infinity();
  int likeliest = 0;
#pragma unroll 1
  for (int done = 0; done < tiles * kQuads; done += kQuads) {
    const int from = start(lane_id(), done);
    if (done > 0) row.load(from, kTileStep, packs);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const u32 luckiest = noise.of_quad(from + i / 2 * kTileStep + i % 2 * 4).least();
      const float bound = noisy_at_most(packs[i / 2].max_of_half(i % 2), temperature, luckiest);
      const bool leads = bound > greatest;
      second = fmaxf(second, leads ? greatest : bound);
      if (leads) greatest = bound, likeliest = done + i;
    }
  }

  // Each lane scores its likeliest quad. Seldom does its second bound reach the best of those, and then the warp scores
  // all that lane's quads.
  Winner best = {};
  u32 scored = 0;
#pragma unroll 1
  for (int token = start(lane_id(), likeliest);;) {
    best = best.against(draw_from_quad(row, token, temperature, noise, -infinity())).of_warp();
    const u32 rivals =
        __ballot_sync(kAllLanes, second >= fmaxf(logit_of<float>(best.key), least_finite<float>())) & ~scored;
    if (rivals == 0) return best;
    scored |= rivals & -rivals;
    token = start(__ffs(rivals) - 1, min(lane_id(), tiles * kQuads - 1));
  }
}

template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads, 5) sample_tiles(Array<const T> logits, Axes axes, Temperature temperature,
                                                            Noise noise, Array<Winner> winners, int run) {
  const u32 tile = blockIdx.x * (kThreads / kWarp) + warp_id(), row_index = axes.tiles.quotient(tile);
  if (row_index >= axes.rows) return;
  const Place place = axes.place(row_index);
  const Row<T> row(place.in(logits), axes.vocab);
  const int first = axes.tiles.remainder(tile) * run * kTile;
  pdl_wait();
  pdl_trigger();

  Winner winner;
  if (const float heat = temperature(place.request); heat > 0) {
    winner = draw_from_run(row, first, run, heat, [&] { return noise.of_row(row_index, place); });
  } else {
    winner = argmax_of_tile(row, first + lane_id() * kPack, run);
  }
  if (lane_id() == 0) winners.data[tile] = winner;
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads) merge_tiles(Array<const Winner> winners, Axes axes, Array<int> tokens) {
  const u32 row = blockIdx.x * (kThreads / kWarp) + warp_id(), tiles = axes.tiles.divisor;
  if (row >= axes.rows) return;
  int* token = axes.place(row).in(tokens);
  pdl_wait();

  const Winner winner = Winner::among<8>(winners.data + u64(row) * tiles, tiles);
  if (lane_id() == 0) *token = winner.token;
}

}  // namespace rtkernels::logits
