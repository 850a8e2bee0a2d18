// The rare, slow path that keeps an infinity or a NaN in a value from the rows that don't see its token.
//
// The tensor cores hide a value only by a weight of 0, and 0 x NaN is NaN. So one bad number spoils its column in all
// the rows that share the product. Cleaning the tiles would slow every call. Instead a warp looks at its sums as it
// stores them. If one wasn't finite, then after all its other work it works the spoiled rows out again, a token at a
// time. Only their values are stored anew: hidden scores are replaced, so the denominators were right.
#pragma once

#include "problem.cuh"

namespace rtkernels::attention {

__device__ inline bool is_finite(float number) { return fabsf(number) < infinity(); }

// Two neighbouring numbers in global memory.
template <class E>
__device__ float2 pair_at(const E* first) {
  const u32 pair = *reinterpret_cast<const u32*>(first);
  return {E::low(pair), E::high(pair)};
}

__device__ inline float2 pair_at(const fp8* first) {
  const u32 pair = fp8::widen(*reinterpret_cast<const u16*>(first)).x;
  return {fp16::low(pair) * fp8::kWidenedUnit, fp16::high(pair) * fp8::kWidenedUnit};
}

// A warp works out one span of up to eight rows of a segment, if what it stored for them isn't finite. Each four lanes
// name one row, and hold it as they would half 0 of an accumulator.
template <class C>
__device__ void repair_rows(const Problem<C>& problem, const Segment<typename C::Tiling>& segment, int row, int span) {
  constexpr int kColumns = C::kWidth < kSpan ? C::kWidth : kSpan;
  const int mine = lane_id() % 4 * 2, columns = min(problem.columns(), kColumns);
  const RowEnd end = row < min(segment.live_rows, C::kRows) ? problem.row_end(segment, row) : RowEnd{};

  // 1. Read the row back. One that is finite keeps its bits.
  float zero = 0;
#pragma unroll 1
  for (int column = mine; end.live && column < columns; column += 8) {
    const u16* stored = static_cast<const u16*>(end.target.values) + span * kSpan + column;
    const float2 pair = segment.whole() ? pair_at(reinterpret_cast<const typename C::T*>(stored))
                                        : pair_at(reinterpret_cast<const fp16*>(stored));
    zero += 0 * pair.x + 0 * pair.y;
  }
  bool wanted = !is_finite(row_sum(zero));
  if (!wanted) row = 0;

  const ScoreTransform& transform = problem.transform;
  const RowPair scale = transform.scales({{1, 1}});
  const float to_logit = transform.to_logits(scale)[0];
  const int first_token = problem.batch.mask.has_window() ? segment.first_token(problem.batch, row) : 0;
  const typename C::T* query = problem.query(segment, row);
  float sum[kColumns / 2] = {}, peak = -3e38f, weights = 0;

  // A row that sees a key of NaN is past repair. Such keys are mostly nodes', so the walk begins at the last token.
#pragma unroll 1
  for (int token = segment.tokens.end - 1; token >= segment.tokens.begin && __any_sync(kAllLanes, wanted); --token) {
    if ((token / C::Tiling::kStepTokens - segment.tokens.begin / C::Tiling::kStepTokens) & problem.batch.gap())
      continue;
    const bool sees = wanted && segment.visible(problem.batch, row, token, first_token).word[0] & 1;
    const u32 page = problem.page_of(segment, token);
    const bool reads = sees && page < problem.pages;  // a page outside the cache holds zeros
    const auto token_in = [&](const Array<const typename C::Cache>& cache) {
      return cache.at(reads ? page : 0, problem.offset_in_page(token), segment.kv_head);
    };

    // 2. The score.
    const auto* key = token_in(problem.keys);
    float score[1] = {0};
#pragma unroll 1
    for (int first = mine; reads && first < problem.columns(); first += 32) {
#pragma unroll
      for (int column = 0; column < 32; column += 8) {
        const float2 q = pair_at(query + first + column), k = pair_at(key + first + column);
        score[0] += q.x * k.x + q.y * k.y;
      }
    }
    score[0] = row_sum(score[0]);
    if (!sees) continue;
    transform.cap(score, scale);

    // 3. One step of the online softmax, and the value times its weight.
    const float raised = fmaxf(peak, score[0]), rescale = fast_exp2((peak - raised) * to_logit);
    const float weight = fast_exp2((score[0] - raised) * to_logit);
    peak = raised, weights = weights * rescale + weight;
    wanted = is_finite(weights);
    const auto* value = (C::Tiling::kGrouped ? token_in(problem.values) : key) + span * kSpan + mine;
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 4) {
      const float2 v = reads && 2 * i < columns ? pair_at(value + 2 * i) : float2{};
      sum[i] = sum[i] * rescale + weight * v.x, sum[i + 1] = sum[i + 1] * rescale + weight * v.y;
    }
  }

  // 4. Divide, and store over the spoiled row.
  RowTotal total = {{weights != 0 ? peak * to_logit : -infinity(), weights}};
  total.inverse = weights != 0 ? __fdividef(problem.value_scale, weights) : 0.0f;
  if (C::Tiling::kGrouped && problem.sinks.data) total.add_sink(end.sink);
  problem.out.store_rows(wanted ? end.target : RowTarget{}, segment.whole(), span, sum, 0, total.inverse);
}

// For each warp, whether it has stored a sum that isn't finite. It is in shared memory, as no register is free.
template <class C>
struct Repairs {
  bool due[C::kThreads / kWarp];  // only a warp's lane 0 touches its own

  __device__ void init() {
    if (lane_id() == 0) due[warp_id()] = false;
  }

  // A bad value spoils all 16 rows of an accumulator, so one half tells.
  template <int kCount>
  __device__ void inspect(const float (&sum)[kCount]) {
    float totals[4] = {sum[2], sum[3], sum[6], sum[7]};
#pragma unroll
    for (int i = 8; i < kCount; i += 8)
      totals[0] += sum[i + 2], totals[1] += sum[i + 3], totals[2] += sum[i + 6], totals[3] += sum[i + 7];
    const bool spoiled = __any_sync(kAllLanes, !is_finite(totals[0] + totals[1] + (totals[2] + totals[3])));
    if (const u32 thread = unhoisted(threadIdx.x); spoiled && thread % kWarp == 0) due[thread / kWarp] = true;
  }

  // Once the warp has stored this span of the 16 rows from `first_row` on, for every segment of the split.
  __device__ void carry_out(const Problem<C>& problem, const Split& split, int first_row, int span = 0) const {
    const u32 thread = unhoisted(threadIdx.x);
    if (__builtin_expect(!__any_sync(kAllLanes, thread % kWarp == 0 && due[thread / kWarp]), true)) return;
    __syncwarp();  // lanes read back what others stored
    split.for_each_segment(problem.batch, [&](const Segment<typename C::Tiling>& segment) {
      const TokenRange tokens = segment.tokens;
      if (segment.unmasked.covers(tokens.begin, tokens.end - tokens.begin)) return;  // nothing was hidden
#pragma unroll 1
      for (int half = 0; half < 2; ++half) repair_rows(problem, segment, first_row + fragment_row(half), span);
    });
  }
};

}  // namespace rtkernels::attention
