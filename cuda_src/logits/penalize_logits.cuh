// penalize_logits: repetition, presence and frequency penalties, over each node's own history.
//
//   in      tree [requests, nodes]; text [requests, max_length]; prefix_lens, prompt_lens, penalties [requests]
//   in/out  logits [requests, nodes, vocab]
//   launch  a grid of (slices of kSlice tokens, nodes, requests), blocks of kThreads, kSharedBytes of shared memory
//   bad     ids outside the vocabulary match no logit. A prefix is cut to max_length, and a negative one marks a
//   padding
//           request. Its rows are left alone, and so are those of unused nodes. A penalty that isn't finite, or a
//           repetition penalty that isn't positive, is off.
//   PDL     touches no global memory before its wait
//
// A block owns one slice of one row. It counts the history's tokens that fall in its slice, in shared memory, and then
// rewrites the logits that were hit. So no logit is written twice, and the others aren't even read.
#pragma once

#include <rtkernels/pdl.cuh>

#include "rows.cuh"

namespace rtkernels::logits {

struct Penalty {
  float repetition, presence, frequency;

  __device__ bool any() const { return repetition != 1 || presence != 0 || frequency != 0; }

  // For a token of the history, generated `count` times. Each step is rounded by itself, as torch's are.
  __device__ float operator()(float logit, u32 count) const {
    logit = logit < 0 ? __fmul_rn(logit, repetition) : __fdiv_rn(logit, repetition);
    return count == 0 ? logit : __fadd_rn(__fadd_rn(logit, -__fmul_rn(frequency, count)), -presence);
  }
};

struct Penalties {
  PerRequest repetition, presence, frequency;

  __device__ Penalty operator()(u32 request) const {
    const auto finite_or = [](float value, float off) { return fabsf(value) < infinity() ? value : off; };
    const float factor = finite_or(repetition(request), 1);
    return {factor > 0 ? factor : 1, finite_or(presence(request), 0), finite_or(frequency(request), 0)};
  }
};

struct History {
  Indices text, prefix_lens, prompt_lens;
  Array<const int> node_tokens, depths;
  Array<const u32> mask;
  int max_length;
};

template <class T, int kThreads, int kSlice, int kSharedBytes>
__global__ void __launch_bounds__(kThreads)
    penalize_logits(Array<T> logits, int vocab, History history, Penalties penalties) {
  using F = Format<T>;
  constexpr u32 kInPrompt = 1u << 31;
  constexpr int kLoads = 4;
  // For each token of the slice: how often it was generated, and kInPrompt.
  auto& seen = shared_memory<u32[kSlice], kSharedBytes>();
  const int first = blockIdx.x * kSlice, node = blockIdx.y, request = blockIdx.z, nodes = gridDim.y;
  block_for<kThreads>(0, kSlice / 4, [&](int i) { reinterpret_cast<uint4*>(seen)[i] = {}; });
  __syncthreads();
  pdl_wait();
  pdl_trigger();

  const Penalty penalty = penalties(request);
  const int prefix = clamp(history.prefix_lens(request), -1, history.max_length);
  const i64 prompt = history.prompt_lens(request);
  const auto on_path = [&](int other) { return history.mask.at(request, node)[other / 32] >> other % 32 & 1; };
  if (!on_path(node) || prefix < 0 || !penalty.any()) return;

  // Count the prefix, and then the path from the root to this node.
  const auto note = [&](i64 token, i64 position) {
    if (token < first || token >= min(first + kSlice, vocab)) return;
    if (position < prompt) atomicOr(&seen[token - first], kInPrompt);
    if (position >= prompt) atomicAdd(&seen[token - first], 1);
  };
#pragma unroll 1
  for (u32 position = threadIdx.x; position < u32(prefix); position += kLoads * kThreads) {
    i64 tokens[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) tokens[i] = history.text(request, min(position + i * kThreads, u32(prefix - 1)));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (position + i * kThreads < u32(prefix)) note(tokens[i], position + i * kThreads);
    }
  }
  block_for_from_last<kThreads>(nodes, [&](int other) {
    const int token = history.node_tokens.at(request)[other], depth = history.depths.at(request)[other];
    if (on_path(other)) note(token, i64(prefix) + depth);
  });
  __syncthreads();

  // Rewrite the logits that were hit. A thread first asks for all of its own, so that it waits for memory only once.
  auto* slice = reinterpret_cast<typename F::Bits*>(logits.at(request, node)) + first;
  u32 bits[kSlice / kThreads];
#pragma unroll
  for (int i = 0; i < kSlice / kThreads; ++i) {
    const int at = i * kThreads + threadIdx.x;
    if (seen[at] != 0) bits[i] = slice[at];
  }
#pragma unroll
  for (int i = 0; i < kSlice / kThreads; ++i) {
    const int at = i * kThreads + threadIdx.x;
    if (seen[at] != 0) slice[at] = F::bits(penalty(F::value(bits[i]), seen[at] & ~kInPrompt));
  }
}

}  // namespace rtkernels::logits
