// route_experts: each token's experts and their weights, in two launches.
//
//   in      x [tokens, 8 pieces]; weight [experts, 8 pieces], of T or float32; bias [experts] or null; slots [tokens]
//   out     chosen and weights [tokens, top_k], the best first. A token whose slot is negative gets -1 and 0
//   launch  router_logits: (tokens / kSide, experts / kSide) blocks of kThreads. choose_experts: a warp for each token
//   order   a thread sums every kThreads'th piece in order, and then the lanes and the warps are added, for any token
//   ties    go to the lower expert, or group
//   bad     a token with a NaN still gets top_k different experts
//   PDL     touches no global memory before its wait, but has L2 fetch the weights
#pragma once

#include <rtkernels/pdl.cuh>

#include "../layers/activations.cuh"
#include "../layers/piece.cuh"

namespace rtkernels::experts {

using layers::kPiece, layers::Packed, layers::Piece;

constexpr int kSide = 8;

template <class T, class W>
struct Router {
  Array<const T> x;
  Array<const W> weight;
  Array<float> logits;
  int tokens, experts, pieces;
};

template <class T, class W, int kThreads, int kSharedBytes>
__global__ void __launch_bounds__(kThreads) router_logits(const __grid_constant__ Router<T, W> args) {
  auto& totals = shared_memory<float[kThreads / kWarp][kSide * kSide], kSharedBytes>();
  const int first_token = blockIdx.x * kSide, first_expert = blockIdx.y * kSide;
  const int tokens = min(args.tokens - first_token, kSide), experts = min(args.experts - first_expert, kSide);
  const auto weights_of = [&](int e) { return args.weight.at(first_expert + min(e, experts - 1)); };
  block_for<kThreads>(0, blockIdx.x == 0 ? args.pieces : 0, [&](int piece) {
#pragma unroll
    for (int e = 0; e < kSide; ++e) layers::prefetch_to_l2(weights_of(e) + piece * kPiece);
  });
  pdl_wait();
  pdl_trigger();

  float sums[kSide][kSide] = {};
  block_for<kThreads>(0, args.pieces, [&](int piece) {
    Packed<W, kPiece> weights[kSide];
    Piece<T> x[kSide];
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      weights[i] = Packed<W, kPiece>::load(weights_of(i), piece);
      x[i] = Piece<T>::load(args.x.at(first_token + min(i, tokens - 1)), piece);
    }
#pragma unroll
    for (int t = 0; t < kSide; ++t) {
#pragma unroll
      for (int i = 0; t < tokens && i < kSide * kPiece; ++i)
        sums[t][i % kSide] = fmaf(x[t][i / kSide], weights[i % kSide][i / kSide], sums[t][i % kSide]);
    }
  });

#pragma unroll
  for (int t = 0; t < kSide; ++t) {
#pragma unroll
    for (int e = 0; t < tokens && e < kSide; ++e) {
      const float sum = layers::sum_over_team(sums[t][e], 5);
      if (lane_id() == 0) totals[warp_id()][t * kSide + e] = sum;
    }
  }
  __syncthreads();
  if (const int t = threadIdx.x / kSide, e = threadIdx.x % kSide; t < tokens && e < experts) {
    float sum = 0;
#pragma unroll
    for (const auto& warp : totals) sum += warp[threadIdx.x];
    args.logits.at(first_token + t)[first_expert + e] = sum;
  }
}

struct Choice {
  Array<const float> logits, bias;
  Indices slots;
  Array<int> chosen;
  Array<float> weights;
  int experts, top_k, softmax, normalize;
  int groups, top_groups, group_by;  // a group is as good as the sum of its 1 or 2 best experts
  float scale;
};

// Ranks rise with the scores, from kBarred + 1 on.
constexpr u32 kTaken = 0, kBarred = 1;

__device__ inline u32 rank_of(float score) {
  const u32 bits = __float_as_uint(score + 0.0f);
  return score != score ? kBarred + 1 : bits >> 31 ? ~bits : bits | 1u << 31;
}

// The scores without their bias, which become the weights. A lane has every 32nd expert.
template <int kEach>
__device__ void find_scores(const Choice& args, float (&scores)[kEach]) {
  float peak = -infinity(), sum = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int expert = i * kWarp + lane_id();
    scores[i] = expert < args.experts ? args.logits.at(blockIdx.x)[expert] : -infinity();
  }
#pragma unroll
  for (const float score : scores) peak = fmaxf(peak, score);
#pragma unroll
  for (int bit = 1; bit < kWarp; bit *= 2) peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, bit));
#pragma unroll
  for (float& score : scores) sum += score = expf(args.softmax ? score - peak : -score);
  const float total = layers::sum_over_team(sum, 5);
#pragma unroll
  for (float& score : scores) score = args.softmax ? __fdividef(score, total) : __fdividef(1, 1 + score);
}

// Lane g looks after group g. Returns a bit for each group that is kept.
__device__ inline u32 keep_groups(const Choice& args, const float* biased) {
  const int size = args.experts / args.groups;
  float best = -infinity(), second = -infinity();
#pragma unroll 4
  for (int i = 0; i < (lane_id() < args.groups ? size : 0); ++i) {
    const float score = biased[lane_id() * size + i];
    second = fmaxf(second, fminf(best, score)), best = fmaxf(best, score);
  }
  const u32 mine = rank_of(args.group_by == 2 ? best + second : best);
  int better = 0;
  for (int group = 0; group < args.groups; ++group) {
    const u32 its = __shfl_sync(kAllLanes, mine, group);
    better += its > mine || (its == mine && group < lane_id());
  }
  return __ballot_sync(kAllLanes, better < args.top_groups);
}

template <int kEach, int kSharedBytes>
__global__ void __launch_bounds__(kWarp) choose_experts(const __grid_constant__ Choice args) {
  struct Memory {
    float scores[kEach * kWarp], biased[kEach * kWarp];
  };
  Memory& memory = shared_memory<Memory, kSharedBytes>();
  pdl_wait();
  pdl_trigger();
  const bool is_live = args.slots(blockIdx.x, 0) >= 0;

  // 1. Rank the experts, by their biased scores. Those outside the best groups are barred.
  float scores[kEach], biases[kEach];
  u32 ranks[kEach];
#pragma unroll
  for (int i = 0, e = lane_id(); i < kEach; ++i, e += kWarp)
    biases[i] = args.bias.data && e < args.experts ? *args.bias.at(e) : 0;
  find_scores(args, scores);
#pragma unroll
  for (int i = 0, e = lane_id(); i < kEach; ++i, e += kWarp) {
    memory.scores[e] = scores[i];
    ranks[i] = e < args.experts ? rank_of(memory.biased[e] = scores[i] + biases[i]) : kTaken;
  }
  __syncwarp();
  if (args.top_groups < args.groups) {
    const u32 kept = keep_groups(args, memory.biased);
#pragma unroll
    for (int i = 0, e = lane_id(); i < kEach; ++i, e += kWarp)
      if (e < args.experts && !(kept >> e / (args.experts / args.groups) & 1)) ranks[i] = kBarred;
  }

  // 2. Take the best, top_k times. Lane j keeps choice j.
  int mine = 0;
#pragma unroll 1
  for (int j = 0; j < args.top_k; ++j) {
    u32 top = kTaken, best = ~0u;
#pragma unroll
    for (const u32 rank : ranks) top = max(top, rank);
    top = __reduce_max_sync(kAllLanes, top);
#pragma unroll
    for (int i = kEach - 1; i >= 0; --i) best = ranks[i] == top ? i * kWarp + lane_id() : best;
    best = __reduce_min_sync(kAllLanes, best);
#pragma unroll
    for (int i = 0; i < kEach; ++i) ranks[i] = best == i * kWarp + lane_id() ? kTaken : ranks[i];
    if (lane_id() == j) mine = best;
  }

  const float score = lane_id() < args.top_k ? memory.scores[mine] : 0, total = layers::sum_over_team(score, 5);
  if (lane_id() >= args.top_k) return;
  args.chosen.at(blockIdx.x)[lane_id()] = is_live ? mine : -1;
  args.weights.at(blockIdx.x)[lane_id()] =
      is_live ? (args.normalize ? score / (total + 1e-20f) : score) * args.scale : 0;
}

}  // namespace rtkernels::experts
