// Which tokens each warp of near.cuh takes, and for which nodes.
//
// A tensor core adds 16 tokens at once, so the bits depend on which tokens meet there. So tokens are taken by their
// positions in a node's text, not by where they are stored: tile t holds the positions from t kTokens on. A *pass* is
// one tile, for all the nodes that see the same tokens in it.
//
//   tiles    | 0 | 1 | 2 | ... | 8 | 9 |  10   |        11         |    12     |
//   tokens   |         prefix          | prefix | prefix, ancestors | ancestors |
//   sum      | old: warp t % kWarps    | recent: each tile on its own           |
//
// Each warp sums its old tiles in order. Any tile that may hold a node's ancestors is *recent*. It may need a pass for
// each node, so it is summed on its own, by whichever warp has time. Both rules go by the node's position alone.
//
// One SM reads slowly. So where blocks are few, a cluster deals the warps' old tiles out among its blocks, or *ranks*,
// and the first keeps the recent ones.
#pragma once

#include "problem.cuh"

namespace rtkernels::attention {

// The shuffle tells the compiler that all lanes agree, which spares it a second copy of every loop.
__device__ inline int this_warp() { return __shfl_sync(kAllLanes, warp_id(), 0); }

// A block's rows, and what their nodes see. Lane n of every warp looks after the block's node n.
template <class C>
struct RowGroup : RowTilePlace<typename C::Tiling> {
  using Requests = Batch<typename C::Tiling>;
  static constexpr int kSpans = C::kWidth > kSpan ? 2 : 1, kTokens = C::kTileTokens;
  static constexpr bool kOnHopper = C::kSharedBytes > 99 << 10;
  // Wide heads have no room for recent tiles' results. Their nodes' passes follow one another in the tile's own warp.
  static constexpr int kRecent = C::kWidth <= (kOnHopper ? 256 : 128) ? kMaxDepth / kTokens + 1 : 0;

  int count, first_node, nodes, prefix, rank_bits;
  TokenRange sight = {};  // as positions. It is empty for a node that isn't in use

  __device__ int last_rank() const { return (1 << rank_bits) - 1; }
  __device__ int rank() const { return blockIdx.x & last_rank(); }
  __device__ int span() const { return (blockIdx.x >> rank_bits) % kSpans; }

  __device__ RowGroup(const Requests& batch, int group_rows, int bits) : rank_bits(kOnHopper ? bits : 0) {
    this->request = blockIdx.z, this->first_row = (blockIdx.x >> rank_bits) / kSpans * group_rows;
    if constexpr (C::Tiling::kGrouped) this->kv_head = blockIdx.y;
    count = min(this->rows(batch), group_rows), first_node = this->node(batch, 0);
    nodes = this->node(batch, count - 1) + 1 - first_node;
  }

  __device__ void look(const Requests& batch) {
    const auto lengths = batch.lengths(this->request);
    const int depth = batch.mask.depth(this->request, first_node + min(lane_id(), nodes - 1));
    prefix = __shfl_sync(kAllLanes, lengths.prefix, 0);  // so that it takes no register of each lane's
    if (lane_id() < min(nodes, lengths.size - first_node))
      sight = {max(batch.mask.window_start(prefix + depth), batch.mask.far_end(prefix, depth)), prefix + depth + 1};
  }

  __device__ u32 in_use() const { return __ballot_sync(kAllLanes, !sight.empty()); }
  __device__ int end_tile() const { return ceil_div<u32>(sight.end, kTokens); }
  __device__ int tiles() const { return end_tile() - u32(sight.begin) / kTokens; }
  __device__ bool sees_far(const Requests& batch) const { return batch.mask.window_start(sight.end - 1) < sight.begin; }

  // The lane that looks after a row's node, or for a row that the block doesn't have, an idle one.
  __device__ int owner(const Requests& batch, int row) const {
    return row < count ? this->node(batch, row) - first_node : kWarp - 1;
  }
};

// A warp's next pass: first its share of the recent tiles, and then its old ones.
template <class C>
struct Pass {
  using Rows = RowGroup<C>;
  static constexpr int kWarps = C::kThreads / kWarp, kTokens = C::kTileTokens;
  static constexpr u32 kWholeTile = ~0u >> (kWarp - kTokens);

  int tile;
  u32 nodes = 0;    // bit n is the block's node n. There are none after the last pass
  u32 visible;      // bit i is the tile's token i
  int token, page;  // where token l % kTokens is stored, for lane l

  __device__ Pass(const Problem<C>& problem, const Rows& rows) {
    const int first = __reduce_min_sync(kAllLanes, rows.sight.empty() ? 1 << 30 : rows.sight.begin) / kTokens;
    old_tile = (this_warp() & rows.last_rank()) == rows.rank() ? first + turn_after(first) - kWarps : old_end(rows);
    back = rows.rank() ? Rows::kRecent : 0;
    node = turn_after(old_end(rows)) - kWarps;  // the warps that come next have had a tile less
    advance(problem, rows);
  }

  __device__ bool is_recent() const { return back < Rows::kRecent; }

  __device__ void advance(const Problem<C>& problem, const Rows& rows) {
    // 1. Each node's last tile, each one's tile before, and so on, go to the warps in turn. A node leaves a tile to an
    // earlier node that sees the same there.
#pragma unroll 1
    for (bool is_first = false; !is_first && is_recent();) {
#pragma unroll 1
      for (node += kWarps; node >= rows.nodes && is_recent(); node -= rows.nodes) ++back;
      tile = __shfl_sync(kAllLanes, rows.end_tile(), node) - 1 - back;
      join(problem, rows, node);
      is_first = __ffs(nodes) - 1 == node;
    }

    // 2. An old tile needs more than one pass only at the edge of a window, or with wide heads.
    if (!is_recent()) {
#pragma unroll 1
      while (!waiting && (tile = old_tile += kWarps) < old_end(rows)) waiting = __ballot_sync(kAllLanes, sees(rows));
      join(problem, rows, __ffs(waiting) - 1);
      nodes &= waiting, waiting ^= nodes;
    }
    if (nodes) find_tokens(problem, rows, __ffs(nodes) - 1);
  }

 private:
  int node, back;  // the last recent tile that was this warp's turn
  int old_tile;
  u32 waiting = 0;  // the nodes that still need `old_tile`

  __device__ static int old_end(const Rows& rows) {
    return max(__reduce_max_sync(kAllLanes, rows.end_tile()) - Rows::kRecent, 0);
  }

  // How far on from `tile` this warp's turn comes.
  __device__ static int turn_after(u32 tile) { return (this_warp() + kWarps - tile % kWarps) % kWarps; }

  // Which of the tile's tokens this lane's node takes now.
  __device__ u32 sees(const Rows& rows) const {
    const bool is_recent_for_it = tile >= rows.end_tile() - Rows::kRecent;
    return is_recent_for_it == is_recent() ? rows.sight.bits(tile * kTokens) & kWholeTile : 0;
  }

  // Ancestors differ from node to node. Up to the root, equal positions hold equal tokens.
  __device__ void join(const Problem<C>& problem, const Rows& rows, int leader) {
    const u32 mine = sees(rows);
    visible = __shfl_sync(kAllLanes, mine, leader);
    const bool has_ancestors =
        problem.batch.mask.is_tree() && visible & ~TokenRange{0, rows.prefix + 1}.bits(tile * kTokens);
    nodes = __ballot_sync(kAllLanes, mine && (has_ancestors ? lane_id() == leader : mine == visible));
  }

  __device__ void find_tokens(const Problem<C>& problem, const Rows& rows, int leader) {
    const auto& batch = problem.batch;
    bool wanted = visible >> lane_id() % kTokens & 1;
    token = tile * kTokens + lane_id() % kTokens;
    if (wanted && token > rows.prefix && batch.mask.is_tree())
      token =
          rows.prefix + ancestor_on(batch.mask.tree.at(rows.request, rows.first_node + leader), token - rows.prefix);
    wanted &= token < batch.capacity;
    visible = __ballot_sync(kAllLanes, wanted) & kWholeTile;
    page = problem.page_if(wanted, rows.request, token);
  }
};

}  // namespace rtkernels::attention
