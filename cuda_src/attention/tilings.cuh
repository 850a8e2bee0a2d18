// How each kind of attention is cut into tiles, and what schedule.cuh takes its pieces to cost.
//
//   kRows, kTokens  a block holds kRows query rows, and walks the cache kTokens at a time
//   kSegmentCost    loading the queries and storing the result, in tiles' worth of time
//   kShortestPart   below this, merging costs more than splitting gains
//   kLeastSlack     a cut this near a unit's end always moves there
#pragma once

namespace rtkernels::attention {

// MLA: one KV head, so wide that a block has room for few rows and few tokens.
struct Latent {
  static constexpr bool kGrouped = false;
  static constexpr int kRows = 64, kTokens = 32;
  static constexpr int kSegmentCost = 4, kShortestPart = 7, kLeastSlack = 1;

  struct KvHead {
    static constexpr int kv_head = 0;
  };
};

// Grouped-query: a byte of the cache serves only a block's rows, so with fewer than 128 the L2 cache would set the
// pace.
struct Grouped {
  static constexpr bool kGrouped = true;
  static constexpr int kRows = 128, kTokens = 128;
  static constexpr int kSegmentCost = 2, kShortestPart = 1, kLeastSlack = 0;

  struct KvHead {
    int kv_head;
  };
};

}  // namespace rtkernels::attention
