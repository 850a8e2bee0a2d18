// A request's top-k, top-p and min-p.
#pragma once

#include "rows.cuh"

namespace rtkernels::logits {

struct Filter {
  int top_k;    // 0 is off
  float top_p;  // 1 is off
  float min_p;  // 0 is off

  __device__ bool any() const { return top_k > 0 || top_p < 1 || min_p > 0; }

  // Top-p is a share of what top-k leaves, so only without top-k does it need the whole row's mass.
  __device__ bool needs_row_mass() const { return top_k == 0 && top_p < 1; }
};

struct Filters {
  Indices top_k;
  PerRequest top_p, min_p;

  // NaN turns a filter off, and other values out of range count as the nearest one in range.
  __device__ Filter operator()(u32 request, int vocab) const {
    const i64 k = top_k(request);
    const float p = top_p(request);  // fminf and fmaxf together would compile to a saturation, which makes NaN 0
    return {0 < k && k < vocab ? int(k) : 0, p < 1 ? fmaxf(p, 0) : 1, __saturatef(min_p(request))};
  }
};

}  // namespace rtkernels::logits
