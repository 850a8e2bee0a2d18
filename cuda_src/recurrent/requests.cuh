// What the recurrent layers' kernels know of each request: where its state lies, and which of its tokens to take.
//
//   PDL  a kernel waits before it touches global memory, unless it is a commit that `overlaps` another layer's. The
//        first of such a row of commits has waited for all that came before. The others wait only as they end
#pragma once

#include <rtkernels/pdl.cuh>

#include "../common/types.cuh"

namespace rtkernels::recurrent {

struct Requests {
  Indices slots;
  Indices counts;         // a tree's size, or the tokens of a text or a path
  Array<const int> path;  // null unless a path is committed
  i64 slot_count;
  int nodes, most;  // `most` bounds a count
  int overlaps;

  __device__ void begin() const {
    if (!overlaps) pdl_wait();
    pdl_trigger();
  }

  __device__ void end() const {
    if (overlaps) pdl_wait();
  }

  // A request with no valid slot has no tokens.
  __device__ int count(int request) const {
    return u64(slots(request)) < u64(slot_count) ? clamp(counts(request), 0, most) : 0;
  }

  __device__ int node(int request, int step) const {
    return path.data ? clamp(path.at(request)[step], 0, nodes - 1) : step;
  }
};

}  // namespace rtkernels::recurrent
