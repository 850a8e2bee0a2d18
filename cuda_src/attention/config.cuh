// The shape of an attention kernel. rtkernels/ops/attention/config.py chooses the numbers, and passes them as template
// arguments. Each kernel asserts that they fit its warps and its shared memory.
#pragma once

#include "../common/floats.cuh"
#include "../common/fp8.cuh"

namespace rtkernels::attention {

// A *tiling* is all that the schedule and the merge know of a kernel, so one plan serves any type and head size.
//
//   kRows           query rows that one block holds
//   kStepTokens     the tokens are split in steps of this many. Costs are counted in the time that a step takes:
//   kSegmentCost    that of loading a block's queries and storing its result
//   kShortestSplit  below this, merging costs more than splitting gains
//   kLeastSlack     a split point this near the end of a unit always moves there

// MLA: one KV head, so wide that a block has room for few rows and few tokens.
template <int kBlockRows>
struct Latent {
  static constexpr bool kGrouped = false, kStrands = false;
  static constexpr int kRows = kBlockRows, kStepTokens = 32;
  static constexpr int kSegmentCost = 4, kShortestSplit = 7, kLeastSlack = 1;

  struct KvHead {
    static constexpr int kv_head = 0;
  };
};

// Grouped-query: a byte of the cache serves only one block's rows, so with few rows the L2 cache would set the pace.
template <int kBlockRows>
struct Grouped {
  static constexpr bool kGrouped = true, kStrands = false;
  static constexpr int kRows = kBlockRows, kStepTokens = 128;
  static constexpr int kSegmentCost = 2, kShortestSplit = 1, kLeastSlack = 0;

  struct KvHead {
    int kv_head;
  };
};

// For a kernel that can serve exact attention. That costs a producer a tenth of its time, so Hopper has one of each.
template <class Tiling>
struct WithStrands : Tiling {
  static constexpr bool kStrands = true;
};

// The type that the tensor cores multiply. An fp8 cache is widened to fp16, and the queries follow it there.
template <class Cache>
struct MathTypeOf {
  using Type = Cache;
};

template <>
struct MathTypeOf<fp8> {
  using Type = fp16;
};

template <class Tiling_, class T_, class Cache_, int kWidth_, int kTileTokens_, int kStages_, int kThreads_,
          int kSharedBytes_, int kBoxTokens_, int kLeastTmaPage_>
struct Config {
  using Tiling = Tiling_;
  using T = T_;          // of the queries and the output
  using Cache = Cache_;  // T, or fp8
  using Math = typename MathTypeOf<Cache>::Type;

  static constexpr bool kFp8 = sizeof(Cache) == 1;
  static constexpr int kRows = Tiling::kRows;
  static constexpr int kWidth = kWidth_;            // columns of a query and a key
  static constexpr int kTileTokens = kTileTokens_;  // tokens in a *tile*, which is multiplied at once
  static constexpr int kStages = kStages_;          // tiles in the ring in shared memory
  static constexpr int kThreads = kThreads_;
  static constexpr int kSharedBytes = kSharedBytes_;
  static constexpr int kBoxTokens = kBoxTokens_;        // the most tokens in one TMA box
  static constexpr int kLeastTmaPage = kLeastTmaPage_;  // smaller pages are gathered by cp.async; 0 if all are

  static_assert(Tiling::kStepTokens % kTileTokens == 0, "a split must begin on a tile");
};

}  // namespace rtkernels::attention
