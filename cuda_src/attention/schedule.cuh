// Who computes what: a split-KV schedule, balanced on the device. docs/internals/kernels.md draws it.
//
// The query rows of each KV head, nodes x group of them, are cut into *row tiles*. A block holds one at a time. A few
// neighbouring row tiles of one request make a *work unit*, whose blocks walk the request's tokens together, so that
// each token comes from DRAM once and from L2 after that.
//
// Laid end to end, the units' tokens form one line of work. *Split points* divide that line into *splits* of equal
// cost, and each split has its own row of blocks in the grid. What one split holds of one unit is a *segment*.
//
// Any ascending split points cover the work exactly once, so those found for other lengths are still right.
//
// Exact attention can't let the batch decide where a sum is cut. It deals each request's steps of far tokens out, in
// turn, to a fixed number of *strands*. Each strand is a unit of its own, which is never split.
#pragma once

#include "config.cuh"
#include "mask.cuh"

namespace rtkernels::attention {

// What decides the schedule. The grid is (unit_blocks, splits).
template <class Tiling>
struct Batch {
  Indices prefix_lens, sizes;
  Mask<Tiling> mask;
  int requests, nodes, kv_heads;
  Divisor group;           // query heads for each KV head
  Divisor tiles_per_head;  // row tiles of one KV head
  Divisor units_per_request;
  int capacity;     // tokens that a row of the block table can name
  int unit_blocks;  // row tiles in a work unit
  int splits;
  int whole_units;  // whether none is to be split
  int log_strands;  // 0 for none

  __device__ int strand_bits() const { return Tiling::kStrands ? log_strands : 0; }

  struct Lengths {
    int prefix, size;  // both 0 for a padding request
  };

  __device__ Lengths lengths(int request) const {
    const i64 prefix = prefix_lens(request), size = sizes(request);
    return {clamp(prefix, 0, capacity), prefix < 0 ? 0 : mask.is_tree() ? clamp(size, 0, nodes) : nodes};
  }

  // Those of one KV head, for this many nodes.
  __device__ u32 row_tiles(int size) const { return ceil_div<u32>(size * group.value, Tiling::kRows); }

  // Units that hold a row in use. They come first.
  __device__ int busy_units(int size) const {
    return ceil_div<u32>(row_tiles(size) * kv_heads, unit_blocks) << strand_bits();
  }

  // The steps of other strands that lie between two of one's own.
  __device__ int gap() const { return (1 << strand_bits()) - 1; }

  // A request's work begins with the step that holds the first token of its root's window.
  __device__ int first_step(int prefix) const { return u32(mask.window_start(prefix)) / Tiling::kStepTokens; }
};

// The work before a split point is all earlier units, and this unit's first `step` steps.
struct alignas(8) SplitPoint {
  int unit, step;
};

// A request's share of the line of work. A unit with no row in use only writes zeros, and costs 1.
template <class Tiling>
struct RequestWork {
  static constexpr int kSegmentCost = Tiling::kSegmentCost;

  int steps, busy_units;
  i64 cost;

  __device__ RequestWork(const Batch<Tiling>& batch, int request) {
    const auto [prefix, size] = batch.lengths(request);
    const int end = batch.mask.far_from() ? batch.mask.far_end(prefix, size - 1) : prefix + size;
    steps = max(ceil_div(end, Tiling::kStepTokens) - batch.first_step(prefix) + batch.gap(), 0) >> batch.strand_bits();
    busy_units = !steps ? 0 : size == batch.nodes ? batch.units_per_request.value : batch.busy_units(size);
    cost = i64(busy_units) * (steps + kSegmentCost - 1) + batch.units_per_request.value;
  }

  // The point `offset` into this work. One within `slack` steps of a unit's end moves there, and so splits nothing.
  __device__ SplitPoint point_at(i64 offset, int slack) const {
    const int unit_cost = steps + kSegmentCost;
    if (const i64 beyond = offset - i64(busy_units) * unit_cost; beyond >= 0) return {busy_units + int(beyond), 0};
    const int unit = offset / unit_cost, step = offset - i64(unit) * unit_cost - kSegmentCost / 2;
    if (step > slack && steps - step > slack) return {unit, step};
    return {unit + (2 * step > steps), 0};
  }
};

// The point at which `split` begins. One whole warp calls this.
template <class Tiling>
__device__ SplitPoint find_split_point(const Batch<Tiling>& batch, int split) {
  // Each lane costs a run of requests, and a scan places the runs on the line.
  const int run = ceil_div(batch.requests, kWarp), first = lane_id() * run, end = min(first + run, batch.requests);
  i64 mine = 0;
#pragma unroll 4
  for (int request = first; request < end; ++request) mine += RequestWork(batch, request).cost;
  i64 through_mine = mine;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const i64 below = __shfl_up_sync(kAllLanes, through_mine, step);
    if (lane_id() >= step) through_mine += below;
  }

  // The lane whose run holds the point walks to its request. A split that isn't needed begins at the end of the line.
  const i64 total = __shfl_sync(kAllLanes, through_mine, kWarp - 1);
  const int splits = clamp(total / Tiling::kShortestSplit, 1, batch.splits);
  i64 offset = total * split / splits - (through_mine - mine);
  SplitPoint point = {batch.requests * batch.units_per_request.value, 0};
  const bool here = split < splits && 0 <= offset && offset < mine;
#pragma unroll 1
  for (int request = first; here; ++request) {
    const RequestWork work(batch, request);
    if (offset < work.cost) {
      const int slack = batch.whole_units ? work.steps : Tiling::kLeastSlack + int(float(total) / (64 * splits));
      point = work.point_at(offset, slack);
      point.unit += request * batch.units_per_request.value;
      break;
    }
    offset -= work.cost;
  }
  const int owner = max(__ffs(__ballot_sync(kAllLanes, here)) - 1, 0);
  return {__shfl_sync(kAllLanes, point.unit, owner), __shfl_sync(kAllLanes, point.step, owner)};
}

// Which rows a row tile has: kRows query rows of one KV head.
template <class Tiling>
struct RowTilePlace : Tiling::KvHead {
  int request, first_row;

  // Those that the output has. May be negative.
  __device__ int rows(const Batch<Tiling>& batch) const {
    return min(batch.nodes * batch.group.value - first_row, Tiling::kRows);
  }

  // The node and the query head of the tile's row `row`. Row r of a KV head is head r % group of node r / group.
  __device__ u32 node(const Batch<Tiling>& batch, int row) const { return batch.group.divide(first_row + row); }
  __device__ u32 head(const Batch<Tiling>& batch, int row) const {
    return first_row + row + (this->kv_head - node(batch, row)) * batch.group.value;
  }
};

// The row tile that this block has in a unit.
template <class Tiling>
struct RowTile : RowTilePlace<Tiling> {
  using RowTilePlace<Tiling>::request, RowTilePlace<Tiling>::first_row;

  int live_rows;  // those of nodes in use; the rest get zeros. May be negative, or above kRows.
  int prefix, size;

  __device__ RowTile(const Batch<Tiling>& batch, int unit) {
    request = batch.units_per_request.divide(unit);
    // Later rows see more of the tree. Every other unit is mirrored, so that no block keeps getting those.
    const int block = unhoisted(blockIdx.x),
              member = Tiling::kGrouped && unit % 2 ? batch.unit_blocks - 1 - block : block;
    const int index =
        (unit - request * batch.units_per_request.value >> batch.strand_bits()) * batch.unit_blocks + member;
    first_row = index * Tiling::kRows;
    const auto lengths = batch.lengths(request);
    prefix = lengths.prefix, size = lengths.size;
    if constexpr (Tiling::kGrouped) first_row = find_head(batch, index) * Tiling::kRows;
    live_rows = size * batch.group.value - first_row;
  }

 private:
  // A request's row tiles go head by head: first those in use, then the others, then any that only fill the last unit.
  // Sets kv_head, and returns the tile's place within that head.
  __device__ int find_head(const Batch<Tiling>& batch, u32 index) {
    const u32 all = batch.tiles_per_head.value, busy = batch.row_tiles(size);
    this->kv_head = 0;
    if (index >= all * batch.kv_heads) return all;
    if (busy == all) return index - (this->kv_head = batch.tiles_per_head.divide(index)) * all;
    const bool idle = index >= busy * batch.kv_heads;
    const u32 each = idle ? all - busy : busy, among = idle ? index - busy * batch.kv_heads : index;
    this->kv_head = among / each;
    return among % each + (idle ? busy : 0);
  }
};

// A segment that isn't a whole unit leaves a partial result. A block has at most two: one for a unit that an earlier
// split began, and one for a unit that it opens and a later split ends. Strands have places of their own.
enum Piece : int { kWhole = -1, kContinued = 0, kOpening = 1, kFirstStrand = 2 };

__device__ inline int partial_slot(int block, Piece piece) { return 2 * block + piece; }

// This block's share of one segment.
template <class Tiling>
struct Segment : RowTile<Tiling> {
  using Rows = RowTile<Tiling>;
  using Rows::first_row, Rows::live_rows, Rows::prefix, Rows::size;

  TokenRange tokens;    // no other is read
  TokenRange unmasked;  // all rows see these
  Piece piece;

  __device__ Segment(const Batch<Tiling>& batch, int unit, SplitPoint begin, SplitPoint end) : Rows(batch, unit) {
    const int first_node = this->node(batch, 0), last_node = min(int(this->node(batch, Tiling::kRows - 1)), size - 1);
    tokens = batch.mask.seen_by_any(prefix, size, first_node, last_node);
    tokens.end = live_rows > 0 ? min(tokens.end, batch.capacity) : 0;

    const auto token_at = [&](SplitPoint point) {
      return int(min(u32(batch.first_step(prefix) + point.step) * Tiling::kStepTokens, u32(tokens.end)));
    };
    piece = unit == begin.unit && begin.step > 0 ? kContinued : unit == end.unit ? kOpening : kWhole;
    if (piece == kContinued) tokens.begin = max(tokens.begin, token_at(begin));
    if (unit == end.unit) tokens.end = token_at(end);
    if (batch.strand_bits()) keep_to_strand(unit & batch.gap(), batch.gap());

    unmasked = batch.mask.seen_by_all(prefix, size, first_node, last_node);
    if constexpr (Tiling::kGrouped) unmasked.end = min(unmasked.end, tokens.end);  // a block may outrun its table
  }

  __device__ bool empty() const { return tokens.empty(); }
  __device__ bool whole() const { return piece == kWhole; }

  // Where the window of `row` begins, if there is one.
  __device__ int first_token(const Batch<Tiling>& batch, int row) const {
    return row < live_rows ? batch.mask.first_token(this->request, prefix, this->node(batch, row)) : 0;
  }

  // Which tokens `row` sees from `first` on, if its window begins at `first_token`.
  template <int kWords = 1>
  __device__ MaskWords<kWords> visible(const Batch<Tiling>& batch, int row, int first, int first_token = 0) const {
    const int node = this->node(batch, row);
    int end = row < live_rows ? min(batch.mask.sight_end(prefix, size, node), tokens.end) : 0;
    if (batch.strand_bits() && end) end = min(end, batch.mask.far_end(prefix, batch.mask.depth(this->request, node)));
    return batch.mask.template visible<kWords>(this->request, prefix, node, {first_token, end}, first);
  }

 private:
  // The tokens then begin and end in steps of this strand.
  __device__ void keep_to_strand(int strand, int gap) {
    constexpr int kStep = Tiling::kStepTokens;
    const int first = u32(tokens.begin) / kStep, end = ceil_div<u32>(tokens.end, kStep);
    tokens.begin = max(tokens.begin, (first + (strand - first & gap)) * kStep);
    tokens.end = max(min(tokens.end, (end - (end - 1 - strand & gap)) * kStep), 0);
    piece = Piece(kFirstStrand + strand);
  }
};

// What the blocks found out, left in the workspace so that the merge can load it all at once.
template <class Tiling>
struct ScheduleRecord {
  Array<SplitPoint> points;  // [splits + 1]
  Array<int> row_tiles;      // [blocks, 4]: for each block that continues a unit, its RowTilePlace there

  __device__ RowTilePlace<Tiling>& row_tile(u32 split) const {
    return *reinterpret_cast<RowTilePlace<Tiling>*>(row_tiles.data + 4 * (split * gridDim.x + blockIdx.x));
  }
};

// A block's split, in shared memory.
struct Split {
  SplitPoint points[2];

  // Takes its two ends from `plan` if there is one, and else finds them. The merge loads a block's row tile before it
  // knows whether there is one, so that is given a value here.
  template <class Tiling>
  __device__ void load(const Batch<Tiling>& batch, const Array<const SplitPoint>& plan,
                       const ScheduleRecord<Tiling>& record) {
    if (const int end = warp_id(); end < 2) {
      const int split = blockIdx.y + end;
      const SplitPoint point = plan.data ? plan.data[split] : find_split_point(batch, split);
      if (lane_id() == 0) points[end] = point;
      if (lane_id() == 0 && blockIdx.x == 0 && (end == 1 || split == 0)) record.points.data[split] = point;
    } else if (threadIdx.x == 2 * kWarp) {
      record.row_tile(blockIdx.y) = {};
    }
    __syncthreads();
  }

  __device__ int first_unit() const { return points[0].unit; }
  __device__ int end_unit() const { return points[1].unit + (points[1].step > 0); }

  template <class Tiling>
  __device__ Segment<Tiling> segment(const Batch<Tiling>& batch, int unit) const {
    return {batch, unit, points[0], points[1]};
  }

  template <class Tiling, class Body>
  __device__ void for_each_segment(const Batch<Tiling>& batch, Body body) const {
#pragma unroll 1
    for (int unit = first_unit(); unit < end_unit(); ++unit) body(segment(batch, unit));
  }
};

// The same walk for a kernel whose registers are full: its place is in shared memory too, and all threads go together.
template <class Tiling>
struct SharedWalk : Split {
  Segment<Tiling> current;
  int next_unit;

  __device__ void start(const Batch<Tiling>& batch, const Array<const SplitPoint>& plan,
                        const ScheduleRecord<Tiling>& record) {
    load(batch, plan, record);
    if (threadIdx.x == 0) next_unit = first_unit();
    __syncthreads();
  }

  // False once the split is done. No thread passes before all have finished the segment before.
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
