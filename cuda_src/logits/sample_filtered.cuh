// survey_tiles, then draw_filtered: sample_tokens with top-k, top-p or min-p.
//
//   in      logits [requests, middle, inner, vocab]; temperature, filters, seeds [requests]; positions
//   out     from the first kernel to the second: winners, masses [rows, tiles] and maxima [rows, tiles, 32]
//           tokens [requests, middle, inner]
//   launch  a warp for each tile of each row, in blocks of kThreads; then a block of 1,024 for each row, with
//           kSharedBytes of shared memory
//   ties    a filter keeps all the tokens of one logit, or none. Equal scores go to the lower token id.
//   bad     NaN counts as -inf, and a row with nothing above that gives token 0
//   PDL     neither touches global memory before its wait, and the second lets no kernel start before its stores
//
// Each filter keeps the tokens whose logits reach some cutoff, so together they come to one number for a row. The first
// kernel is the only full pass. It notes the greatest of each *group*, which is the 32 logits that one lane holds. The
// second finds the cutoff and draws above it, and reads again only the groups that can matter.
//
// Rows at temperature 0, or with every filter off, take the steps of sample_tokens.cuh instead.
#pragma once

#include "cutoff.cuh"
#include "filters.cuh"
#include "sample_tokens.cuh"
#include "softmax.cuh"

namespace rtkernels::logits {

struct Survey {
  Array<Winner> winners;
  Array<Mass> masses;
  Array<float> maxima;
};

template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads, 6) survey_tiles(Array<const T> logits, Axes axes, Temperature temperature,
                                                            Filters filters, Noise noise, Survey survey) {
  const u32 tile = blockIdx.x * (kThreads / kWarp) + warp_id(), row_index = axes.tiles.quotient(tile);
  if (row_index >= axes.rows) return;
  const Place place = axes.place(row_index);
  const Row<T> row(place.in(logits), axes.vocab);
  const int tile_first = axes.tiles.remainder(tile) * kTile, first = tile_first + lane_id() * kPack;
  pdl_wait();
  pdl_trigger();

  const float heat = temperature(place.request);
  const Filter filter = filters(place.request, axes.vocab);
  if (heat == 0 || !filter.any()) {
    const Winner winner = heat == 0
                              ? argmax_of_tile(row, first)
                              : draw_from_run(row, tile_first, 1, heat, [&] { return noise.of_row(row_index, place); });
    if (lane_id() == 0) survey.winners.data[tile] = winner;
    return;
  }

  Pack<T> packs[kTileLoads];
  row.load(row.origin() + first, kTileStep, packs);
  float greatest = -infinity();
#pragma unroll
  for (const Pack<T>& pack : packs) greatest = fmaxf(greatest, pack.max());
  survey.maxima.data[u64(tile) * kWarp + lane_id()] = greatest;
  if (!filter.needs_row_mass()) return;
  const Mass mass = Softmax(heat).of_tile(packs, greatest);
  if (lane_id() == 0) survey.masses.data[tile] = mass;
}

// A row as the block of draw_filtered reads it. Thread t has groups t, t + kThreads, and so on.
template <class T, int kThreads>
struct SurveyedRow {
  Row<T> row;
  const float* maxima;
  u32 groups;

  // The greatest logit in this thread's groups.
  __device__ float greatest() const {
    constexpr int kLoads = 5;
    float top = -infinity();
#pragma unroll 1
    for (u32 group = threadIdx.x; group < groups; group += kLoads * kThreads) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const u32 at = group + i * kThreads;
        top = fmaxf(top, maxima[at < groups ? at : group]);
      }
    }
    return top;
  }

  // Calls visit(token) for this thread's tokens with logits from `least` to `most`, which are above -inf. It returns
  // how many tokens from that one on it has dealt with, at most 4, and those aren't visited.
  template <class Visit>
  __device__ void for_each(float least, float most, Visit visit) const {
#pragma unroll 1
    for (u32 group = threadIdx.x; group < groups; group += kThreads) {
      if (maxima[group] < least) continue;
      const int first = row.origin() + group / kWarp * kTile + lane_id() * kPack;
#pragma unroll 1
      for (u32 left = marks(first, least, most); left != 0;) {
        const u32 i = __ffs(left) - 1, done = visit(first + i / kPack * kTileStep + i % kPack);
        left &= ~(((1u << min(done, kPack - i % kPack)) - 1) << i);  // the next pack's tokens lie elsewhere
      }
    }
  }

  // A bit for each token of the group at `first` whose logit is from `least` to `most`.
  __device__ u32 marks(int first, float least, float most) const {
    constexpr int kLoads = 8 / sizeof(T);  // 64 bytes in flight
    u32 all = 0;
#pragma unroll 1
    for (int pack = 0; pack < kTileLoads; pack += kLoads) {
      Pack<T> packs[kLoads];
      row.load(first + pack * kTileStep, kTileStep, packs);
      u32 some = 0;
#pragma unroll
      for (int i = 0; i < kLoads * kPack; ++i) {
        const float logit = packs[i / kPack].value(i % kPack);
        if (least <= logit && logit <= most) some |= 1u << i;
      }
      all |= some << pack * kPack;
    }
    return all;
  }
};

// The k-th greatest logit. `greatest` is this thread's, and `top` the row's.
template <class T, int kThreads>
__device__ float top_k_cutoff(const SurveyedRow<T, kThreads>& surveyed, CutoffSearch<T>& search, int k, float greatest,
                              float top) {
  const auto goal = [&](u64) { return u64(k); };
  // k threads hold a token that reaches the k-th of their maxima, so that is a lower bound, and mostly a close one.
  const auto count_threads = [&](const Round<T>& round) {
    if (round.least <= greatest && greatest <= round.most) round.count(round.bin(Format<T>::bits(greatest)));
  };
  const auto count_tokens = [&](const Round<T>& round) {
    surveyed.for_each(round.least, round.most, [&](int token) {
      round.count(round.bin(surveyed.row.data[token]));
      return 1;
    });
  };
  return search.run(search.run(least_finite<T>(), top, count_threads, goal), top, count_tokens, goal);
}

// The logit at which the tokens from `top` down reach a share `p` of `mass`. If that is 0, it stands for the mass of
// those that reach `least`. The search goes no lower.
template <class T, int kThreads>
__device__ float top_p_cutoff(const SurveyedRow<T, kThreads>& surveyed, CutoffSearch<T>& search, Softmax softmax,
                              float p, float mass, float least, float top) {
  constexpr float kUnit = 0x1p31f;  // the weight of a token at `top`
  const auto weigh_tokens = [&](const Round<T>& round) {
    // A run of tokens in one bin takes one atomic. In a row of equal logits they would all wait for each other.
    u32 run_bin = 0;
    u64 run_weight = 0;
    surveyed.for_each(round.least, round.most, [&](int token) {
      const u32 bits = surveyed.row.data[token], bin = round.bin(bits);
      if (bin != run_bin && run_weight != 0) round.add(run_bin, run_weight), run_weight = 0;
      run_bin = bin;
      run_weight += u32(fmaf(softmax.weight(Format<T>::value(bits), top), kUnit, 0.5f));
      return 1;
    });
    if (run_weight != 0) round.add(run_bin, run_weight);
  };
  return search.run(least, top, weigh_tokens, [&](u64 total) { return u64(p * (mass > 0 ? mass * kUnit : total)); });
}

template <class T, int kSharedBytes>
__global__ void __launch_bounds__(CutoffSearch<T>::kThreads)
    draw_filtered(Array<const T> logits, Axes axes, Temperature temperature, Filters filters, Noise noise,
                  Survey survey, Array<int> tokens) {
  constexpr int kThreads = CutoffSearch<T>::kThreads;
  struct Shared {
    CutoffSearch<T> search;
    Mass masses[kWarp];
    Winner winners[kWarp];
  };
  auto& shared = shared_memory<Shared, kSharedBytes>();
  const Place place = axes.place(blockIdx.x);
  const u32 tiles = axes.tiles.divisor;
  const u64 first_tile = u64(blockIdx.x) * tiles;
  const SurveyedRow<T, kThreads> surveyed = {
      {place.in(logits), axes.vocab}, survey.maxima.data + first_tile * kWarp, tiles * kWarp};
  pdl_wait();

  const float heat = temperature(place.request);
  const Filter filter = filters(place.request, axes.vocab);
  if (heat == 0 || !filter.any()) {
    if (warp_id() > 0) return;
    const Winner winner = Winner::among<8>(survey.winners.data + first_tile, tiles);
    if (lane_id() == 0) *place.in(tokens) = winner.token;
    return;
  }

  // The row's greatest logit, and its mass where that is needed. Otherwise the mass comes to 0.
  const Softmax softmax(heat);
  const float greatest = surveyed.greatest();
  Mass mass = {greatest, 0};
  if (filter.needs_row_mass()) mass = softmax.sum(survey.masses.data + first_tile, threadIdx.x, tiles, kThreads);
  mass = softmax.warp_sum(mass);
  if (lane_id() == 0) shared.masses[warp_id()] = mass;
  __syncthreads();
  mass = softmax.warp_sum(shared.masses[lane_id()]);

  // The cutoff. If the greatest logit is infinite, there is nothing to filter.
  const auto logit_at = [&](float weight) { return fmaxf(fmaf(heat, logf(weight), mass.top), least_finite<T>()); };
  float cutoff = least_finite<T>();
  if (fabsf(mass.top) < infinity()) {
    if (filter.top_k > 0) cutoff = top_k_cutoff(surveyed, shared.search, filter.top_k, greatest, mass.top);
    const float min_p_cutoff = logit_at(filter.min_p);
    // Tokens that each have less than (1 - p) / vocab of the mass can't add up to the 1 - p that top-p drops.
    if (filter.needs_row_mass()) cutoff = fmaxf(logit_at((1 - filter.top_p) * mass.sum / axes.vocab), min_p_cutoff);
    if (filter.top_p < 1) {
      cutoff = top_p_cutoff(surveyed, shared.search, softmax, filter.top_p, mass.sum, cutoff, mass.top);
    }
    cutoff = fminf(fmaxf(cutoff, min_p_cutoff), mass.top);
  }

  // The draw, among the tokens that reach the cutoff. They have the scores that they would have with no filter.
  const RowNoise row_noise = noise.of_row(blockIdx.x, place);
  Winner best = Winner::of(-infinity(), 0);
  surveyed.for_each(cutoff, infinity(), [&](int token) {
    best = best.against(draw_from_quad(surveyed.row, token & -4, heat, row_noise, cutoff));
    return 4 - (token & 3);
  });
  best = best.of_warp();
  if (lane_id() == 0) shared.winners[warp_id()] = best;
  __syncthreads();
  if (warp_id() > 0) return;
  const Winner winner = shared.winners[lane_id()].of_warp();
  if (lane_id() == 0) *place.in(tokens) = winner.token;
}

}  // namespace rtkernels::logits
