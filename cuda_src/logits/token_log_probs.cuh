// pick_log_probs: the second half of token_log_probs.
//
//   in      logits [requests, middle, inner, vocab]; temperature; tokens [requests, middle, inner]; masses from
//           summarize_tiles
//   out     log_probs [requests, middle, inner]
//   launch  a warp for each row, in blocks of kThreads
//   ties    at temperature 0, every token with the greatest logit has log-prob 0
//   bad     NaN counts as -inf, and so does the logit of a token outside the vocabulary
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "softmax.cuh"

namespace rtkernels::logits {

template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads)
    pick_log_probs(Array<const T> logits, Axes axes, Temperature temperature, Array<const Mass> masses, Indices tokens,
                   Array<float> log_probs) {
  const u32 row_index = blockIdx.x * (kThreads / kWarp) + warp_id(), tiles = axes.tiles.divisor;
  if (row_index >= axes.rows) return;
  const Place place = axes.place(row_index);
  const Row<T> row(place.in(logits), axes.vocab);
  pdl_wait();
  pdl_trigger();

  const int token = clamp(tokens(place.request, place.middle, place.inner), -1, axes.vocab);
  const float logit = fmaxf(Format<T>::value(row.bits(token)), -infinity());
  const Softmax softmax(temperature(place.request));
  const Mass mass = softmax.warp_sum(softmax.sum(masses.data + u64(row_index) * tiles, lane_id(), tiles, kWarp));
  if (lane_id() == 0) *place.in(log_probs) = softmax.log_prob(logit, logit == mass.top, mass.top, logf(mass.sum));
}

}  // namespace rtkernels::logits
