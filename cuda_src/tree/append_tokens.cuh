// append_tokens: the end of a step. Each request's accepted tokens join its text, and it ends or goes on.
//
//   in      counts [B], emitted [B, path_length]: an Accepted's counts and tokens
//   in out  text [B, max_length]; lengths, remaining [B]
//   launch  a warp for each request
//   bad     a request of negative length is left alone. A count is clamped to [0, path_length], and to the text's room
//   PDL     touches no global memory before its wait. It writes lengths, so it lets no later kernel start early
#pragma once

#include "accept_tree.cuh"

namespace rtkernels::tree {

__global__ void __launch_bounds__(kWarp)
    append_tokens(Indices counts, Indices emitted, Array<int> text, Array<int> lengths, Array<int> remaining,
                  const __grid_constant__ StopTokens stop_tokens, int path_length, int max_length) {
  const int request = blockIdx.x;
  pdl_wait();

  const int length = *lengths.at(request), allowed = *remaining.at(request);
  const i64 asked = counts(request);
  if (length < 0) return;

  // The root is at `length`, so the new tokens start after it.
  const int room = max(max_length - 1 - length, 0), count = clamp(asked, 0, min(path_length, room));
  bool stopped = false;
  for (int j = lane_id(); j < count; j += kWarp) {
    const int token = emitted(request, j);
    text.at(request)[length + 1 + j] = token;
    stopped |= stop_tokens.contain(token);
  }

  const bool ends = __ballot_sync(kAllLanes, stopped) || count >= allowed || count == room;
  __syncwarp();  // every lane has read what the first now overwrites
  if (lane_id() == 0) {
    *lengths.at(request) = ends ? -1 : length + count;
    *remaining.at(request) = ends ? 0 : allowed - count;
  }
}

}  // namespace rtkernels::tree
