// experts: a mixture of gated MLPs, in up to four launches. A *pair* is a token and one of its experts.
//
//   group_pairs     gives each pair a *place*, so that an expert's are neighbours, and cuts those into *runs* of at
//                   most a tile's tokens. One block. Which place a pair gets depends on timing, but no result does.
//                   A lone token does without it: each of its pairs is a run
//   experts_linear  twice: gate and up, and then down. (tiles of rows, runs) blocks, as in linear_portable.cuh, whose
//                   order of sums it has. It reads the weights of no expert that has no pair
//   combine         each token's weighted sum, in float32 and in the order of its choices. A thread for each piece
//
//   bad     a pair whose expert is out of range counts for nothing
//   PDL     none touches global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "../layers/linear_portable.cuh"

namespace rtkernels::experts {

using layers::kPiece, layers::Piece;

struct alignas(16) Run {
  int expert, first, end;  // places. Those after the last run are empty
};

struct Pairs {
  Array<const int> chosen;  // [tokens, top_k]
  Array<int> places;        // [tokens, top_k], or -1
  Array<int> tokens;        // by place
  Array<Run> runs;          // these three are null for a lone token
  int count, top_k, experts, run_length, most_runs;

  __device__ int place(int token, int choice) const {
    const int found = (runs.data ? places.at(token) : chosen.data)[choice];
    return runs.data ? found : u32(found) < experts ? choice : -1;
  }

  __device__ int token(int place) const { return runs.data ? tokens.data[place] : 0; }

  __device__ Run run(int index) const {
    return runs.data ? runs.data[index] : Run{chosen.data[index], index, index + (place(0, index) >= 0)};
  }
};

template <int kThreads, int kSharedBytes>
__global__ void __launch_bounds__(kThreads) group_pairs(const __grid_constant__ Pairs pairs) {
  struct Memory {
    int counts[kThreads], place_totals[kThreads / kWarp], run_totals[kThreads / kWarp], runs;
  };
  Memory& memory = shared_memory<Memory, kSharedBytes>();
  const auto expert_of = [&](int pair) { return pairs.chosen.at(pair / pairs.top_k)[pair % pairs.top_k]; };
  memory.counts[threadIdx.x] = 0;
  __syncthreads();
  pdl_wait();
  pdl_trigger();

  // 1. Count each expert's pairs. Thread e then lays out expert e's.
  block_for<kThreads>(0, pairs.count, [&](int pair) {
    if (const u32 expert = expert_of(pair); expert < pairs.experts) atomicAdd(memory.counts + expert, 1);
  });
  __syncthreads();
  const int count = memory.counts[threadIdx.x], first = block_exclusive_sum(count, memory.place_totals);
  int run = block_exclusive_sum(ceil_div(count, pairs.run_length), memory.run_totals);
  for (int place = first; place < first + count; place += pairs.run_length)
    pairs.runs.data[run++] = {int(threadIdx.x), place, min(place + pairs.run_length, first + count)};
  memory.counts[threadIdx.x] = first;
  if (threadIdx.x == kThreads - 1) memory.runs = run;
  __syncthreads();

  // 2. Deal the places out.
  block_for<kThreads>(memory.runs, pairs.most_runs, [&](int unused) { pairs.runs.data[unused] = {}; });
  block_for<kThreads>(0, pairs.count, [&](int pair) {
    const u32 expert = expert_of(pair);
    const int place = pairs.places.data[pair] = expert < pairs.experts ? atomicAdd(memory.counts + expert, 1) : -1;
    if (place >= 0) pairs.tokens.data[place] = pair / pairs.top_k;
  });
}

#if __CUDA_ARCH__ == 900
constexpr int kSmallBlocksAnSm = 4;
#else
constexpr int kSmallBlocksAnSm = 3;  // with more, registers would spill
#endif

// The result has a row for each place. So has x, but for the gated product, where it has one for each token.
template <class T, class Shape, int kSharedBytes>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kTokens == 8 ? kSmallBlocksAnSm : 1)
    experts_linear(const __grid_constant__ layers::Linear<T> args, const __grid_constant__ layers::Factors<T> factors,
                   const __grid_constant__ layers::Quantization format, const __grid_constant__ Pairs pairs) {
  pdl_wait();
  const Run run = pairs.run(blockIdx.y);
  if (run.first == run.end) return;
  const layers::Tile tile(blockIdx.x * args.tile_features, run.first, run.end);
  layers::multiply_tile<T, Shape, kSharedBytes>(args, factors, format, tile, run.expert,
                                                [&](int place) { return args.gated() ? pairs.token(place) : place; });
}

template <class T>
struct Combine {
  Pairs pairs;
  Array<const T> results, shared;             // by place; by token, or null
  Array<const float> weights, shared_weight;  // [tokens, top_k]; [tokens, 1], or null for 1
  Array<T> out;
  int pieces;
};

template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ Combine<T> args) {
  constexpr int kAtOnce = 8;
  const int token = blockIdx.x, piece = blockIdx.y * kThreads + threadIdx.x;
  pdl_wait();
  pdl_trigger();
  if (piece >= args.pieces) return;

  float sums[kPiece] = {};
  const auto add = [&](Piece<T> values, float weight) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
  };
  Piece<T> shared = {};
  if (args.shared.data) shared = Piece<T>::load(args.shared.at(token), piece);
  const float shared_weight = args.shared_weight.data ? *args.shared_weight.at(token) : 1;
#pragma unroll 1
  for (int first = 0; first < args.pairs.top_k; first += kAtOnce) {
    Piece<T> results[kAtOnce] = {};
    float weights[kAtOnce] = {};
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int place = first + j < args.pairs.top_k ? args.pairs.place(token, first + j) : -1;
      if (place >= 0)
        results[j] = Piece<T>::load(args.results.at(place), piece), weights[j] = args.weights.at(token)[first + j];
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) add(results[j], weights[j]);
  }
  add(shared, shared_weight);
  Piece<T>::round(sums).store(args.out.at(token), piece);
}

}  // namespace rtkernels::experts
