// Who computes what. docs/attention-kernels.md draws this.
//
// The nodes x group query rows of each KV head are cut into *row tiles*, and a request's tokens into *tiles*. `band`
// neighbouring row tiles make a *unit*, which `band` blocks walk side by side, so that each tile comes from DRAM once.
// The units' tiles, request after request, form one line of work. *Cuts* divide that line evenly among `parts` such
// teams. What a part holds of one unit is a *segment*.
//
// Any ascending cuts cover the work exactly once, so cuts made for other lengths are still right, only less even.
#pragma once

#include "../common/warp.cuh"
#include "tilings.cuh"

namespace rtkernels::attention {

// What decides the cuts.
template <class Tiling>
struct Batch {
  Indices prefix_lens, sizes;
  int requests, nodes;
  int group;     // query heads for each KV head
  int capacity;  // tokens that a row of the block table can name
  int band, units_a_request, parts;
  int kv_heads;

  struct Lengths {
    int prefix, size;  // both 0 for a padding request
  };

  __device__ Lengths lengths(int request) const {
    const i64 prefix = prefix_lens(request), size = sizes(request);
    return {clamp(prefix, 0, capacity), prefix < 0 ? 0 : clamp(size, 0, nodes)};
  }

  // Those of one KV head, for this many nodes.
  __device__ u32 row_tiles(int size) const { return ceil_div<u32>(size * group, Tiling::kRows); }

  // Units that hold a row in use. They come first.
  __device__ int busy_units(int size) const {
    if constexpr (Tiling::kGrouped) return ceil_div<u32>(row_tiles(size) * kv_heads, band);
    return ceil_div<u32>(size * group, band * Tiling::kRows);
  }
};

// The work before a cut is all earlier units, and this unit's first `tile` tiles.
struct alignas(8) Cut {
  int unit, tile;
};

// A request's stretch of the line, in tiles' worth of time. A unit with no row in use only writes zeros, and costs 1.
template <class Tiling>
struct Stretch {
  static constexpr int kSegmentCost = Tiling::kSegmentCost;

  int tiles, busy_units;
  i64 length;

  __device__ Stretch(const Batch<Tiling>& batch, int request) {
    const auto [prefix, size] = batch.lengths(request);
    tiles = ceil_div<u32>(prefix + size, Tiling::kTokens);
    busy_units = size == batch.nodes ? batch.units_a_request : batch.busy_units(size);
    length = i64(busy_units) * (tiles + kSegmentCost - 1) + batch.units_a_request;
  }

  // The cut `offset` into the stretch. One within `slack` tiles of a unit's end moves there, and so splits nothing.
  __device__ Cut cut(i64 offset, int slack) const {
    const int unit_length = tiles + kSegmentCost;
    if (const i64 beyond = offset - i64(busy_units) * unit_length; beyond >= 0) return {busy_units + int(beyond), 0};
    const int unit = offset / unit_length, tile = offset - i64(unit) * unit_length - kSegmentCost / 2;
    if (tile > slack && tiles - tile > slack) return {unit, tile};
    return {unit + (2 * tile > tiles), 0};
  }
};

// The cut at which `part` begins. One warp calls this; each lane measures a run of requests.
template <class Tiling>
__device__ Cut find_cut(const Batch<Tiling>& batch, int part) {
  const int run = ceil_div(batch.requests, kWarp), first = lane_id() * run, end = min(first + run, batch.requests);
  i64 mine = 0;
#pragma unroll 4
  for (int request = first; request < end; ++request) mine += Stretch(batch, request).length;
  i64 through_mine = mine;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const i64 below = __shfl_up_sync(kAllLanes, through_mine, step);
    if (lane_id() >= step) through_mine += below;
  }

  const i64 total = __shfl_sync(kAllLanes, through_mine, kWarp - 1);
  const int parts = clamp(total / Tiling::kShortestPart, 1, batch.parts);
  i64 offset = total * part / parts - (through_mine - mine);
  Cut cut = {batch.requests * batch.units_a_request, 0};
  const bool here = part < parts && 0 <= offset && offset < mine;
#pragma unroll 1
  for (int request = first; here; ++request) {
    const Stretch stretch(batch, request);
    if (offset < stretch.length) {
      cut = stretch.cut(offset, Tiling::kLeastSlack + int(float(total) / (64 * parts)));
      cut.unit += request * batch.units_a_request;
      break;
    }
    offset -= stretch.length;
  }
  const int owner = max(__ffs(__ballot_sync(kAllLanes, here)) - 1, 0);
  return {__shfl_sync(kAllLanes, cut.unit, owner), __shfl_sync(kAllLanes, cut.tile, owner)};
}

// kRows query rows of one KV head. Row r is head r % group of node r / group.
template <class Tiling>
struct RowTile : Tiling::KvHead {
  int request, first_row;
  int live_rows;  // those of nodes in use; the rest get zeros. May be negative, or above kRows.
  int prefix, size;

  __device__ RowTile(const Batch<Tiling>& batch, int unit, int member) {
    request = u32(unit) / batch.units_a_request;
    // Later rows see more of the tree. Every other unit is mirrored, so that no block keeps getting those.
    if (Tiling::kGrouped && unit % 2) member = batch.band - 1 - member;
    const int index = (unit - request * batch.units_a_request) * batch.band + member;
    first_row = index * Tiling::kRows;
    const auto lengths = batch.lengths(request);
    prefix = lengths.prefix, size = lengths.size;
    if constexpr (Tiling::kGrouped) first_row = find_head(batch, index) * Tiling::kRows;
    live_rows = size * batch.group - first_row;
  }

  // Those that the output has. May be negative.
  __device__ int rows(const Batch<Tiling>& batch) const {
    return min(batch.nodes * batch.group - first_row, Tiling::kRows);
  }

  // The query head of the KV head's row `row`, which belongs to `node`.
  __device__ u32 head(const Batch<Tiling>& batch, u32 row, u32 node) const {
    return row - node * batch.group + this->kv_head * batch.group;
  }

 private:
  // A request's row tiles go head by head: first those in use, then the others, then any that only fill the last band.
  // Returns the place within its head.
  __device__ int find_head(const Batch<Tiling>& batch, u32 index) {
    const u32 all = batch.row_tiles(batch.nodes), busy = batch.row_tiles(size);
    this->kv_head = 0;
    if (index >= all * batch.kv_heads) return all;
    const bool idle = index >= busy * batch.kv_heads;
    const u32 each = idle ? all - busy : busy, among = idle ? index - busy * batch.kv_heads : index;
    this->kv_head = among / each;
    return among % each + (idle ? busy : 0);
  }
};

// A segment that isn't a whole unit leaves a partial result. A block has at most two: one for a unit that an earlier
// part began, and one for a unit that a later part ends.
enum Piece : int { kWhole = -1, kContinued = 0, kOpening = 1 };

__device__ inline int partial_slot(int block, Piece piece) { return 2 * block + piece; }

// This block's share of one segment.
template <class Tiling>
struct Segment : RowTile<Tiling> {
  using Rows = RowTile<Tiling>;
  using Rows::first_row, Rows::live_rows, Rows::prefix, Rows::size;

  int tokens;  // none beyond is read: an ancestor never comes after its node
  int first_tile, end_tile;
  Piece piece;

  __device__ Segment(const Batch<Tiling>& batch, int unit, Cut begin, Cut end) : Rows(batch, unit, blockIdx.x) {
    const int nodes = min(size, int(u32(first_row + Tiling::kRows - 1) / batch.group) + 1);
    tokens = live_rows > 0 ? min(prefix + nodes, batch.capacity) : 0;
    first_tile = unit == begin.unit ? begin.tile : 0;
    end_tile = min(ceil_div(tokens, Tiling::kTokens), unit == end.unit ? end.tile : 0x7fffffff);
    piece = first_tile > 0 ? kContinued : unit == end.unit ? kOpening : kWhole;
  }

  __device__ bool empty() const { return first_tile >= end_tile; }

  // Tiles before this one hold only the prefix, which every row sees.
  __device__ int first_masked_tile() const { return prefix / Tiling::kTokens; }
};

// A block's two cuts, in shared memory. The grid is (band, parts).
struct Part {
  Cut cuts[2];

  // Takes them from `plan` if there is one, and else finds them, and leaves them in `found` for the merge.
  template <class Tiling>
  __device__ void load(const Batch<Tiling>& batch, const Indices& plan, Cut* found) {
    if (const int side = warp_id(); side < 2) {
      const int part = blockIdx.y + side;
      const Cut cut = plan.bytes ? static_cast<const Cut*>(plan.data)[part] : find_cut(batch, part);
      if (lane_id() == 0) cuts[side] = cut;
      if (lane_id() == 0 && blockIdx.x == 0 && (side == 1 || part == 0)) found[part] = cut;
    }
    __syncthreads();
  }

  __device__ int first_unit() const { return cuts[0].unit; }
  __device__ int end_unit() const { return cuts[1].unit + (cuts[1].tile > 0); }

  template <class Tiling>
  __device__ Segment<Tiling> segment(const Batch<Tiling>& batch, int unit) const {
    return {batch, unit, cuts[0], cuts[1]};
  }

  template <class Tiling, class Body>
  __device__ void for_each_segment(const Batch<Tiling>& batch, Body body) const {
#pragma unroll 1
    for (int unit = first_unit(); unit < end_unit(); ++unit) body(segment(batch, unit));
  }
};

// The same walk for a kernel whose registers are full: its place is in shared memory too, and all threads go together.
template <class Tiling>
struct SharedWalk : Part {
  Segment<Tiling> current;
  int next_unit;

  __device__ void start(const Batch<Tiling>& batch, const Indices& plan, Cut* found) {
    load(batch, plan, found);
    if (threadIdx.x == 0) next_unit = first_unit();
    __syncthreads();
  }

  // False once the part is done. No thread passes before all have finished the segment before.
  __device__ bool advance(const Batch<Tiling>& batch) {
    const int unit = next_unit;
    __syncthreads();
    if (unit >= end_unit()) return false;
    if (threadIdx.x == 0) current = segment(batch, unit), next_unit = unit + 1;
    __syncthreads();
    return true;
  }
};

}  // namespace rtkernels::attention
