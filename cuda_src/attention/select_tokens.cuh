// select_tokens: the k tokens that a sparse-attention indexer gives each node, in two launches.
//
//   in      q [B, nodes, heads, 128] of bf16 and weights [B, nodes, heads], with up to 64 heads; keys as store_index_k
//           leaves them; the block table; prefix_lens [B]; a tree's mask and sizes, or no mask for a causal block
//           A "token" may be an entry for 2^rate_bits of them, stored as pool_entries says. With no q, all scores are 0
//   out     slots [B, nodes, k], in the order of the text and then -1; lasts [B, nodes], their count less one
//   launch  index_scores: (any, groups of 2^node_bits nodes, B) blocks of eight warps. take_best: (nodes, B) blocks
//   fp8     with such keys, each head's query is rounded to e4m3 too, by a scale that is a power of two
//   order   a score is summed in one order, wherever its token and its node lie
//   ties    go to the earlier token
//   bad     a head's NaN counts as 0, and in fp8 so does its infinity.
//           A token on no page of the cache has a key of zeros, and the slot -1
//   PDL     neither touches global memory before its wait. take_best writes a table, so it doesn't trigger
//
// A warp keeps one node's queries in registers, as the rows of its products, so the heads are summed at once. Only one
// number for each node and token reaches memory: the score as an integer key. take_best applies the tree's mask.
#pragma once

#include <rtkernels/pdl.cuh>

#include "../common/mma.cuh"
#include "../kv/pages.cuh"
#include "index_rows.cuh"
#include "mask.cuh"
#include "shortlist.cuh"

namespace rtkernels::attention {

constexpr int kIndexTile = 64, kIndexWarps = 8, kHeadTiles = 4;

struct Selection {
  Array<const bf16> q;
  Array<const float> weights;
  Array<const u8> cache;  // its strides are in bytes
  kv::BlockTable table;
  Indices prefix_lens, sizes;
  Array<const u32> mask;
  Array<u32> keys;  // [B, nodes, the table's tokens in whole tiles]
  Array<int> slots, lasts;
  int nodes, heads, pages, k, page_stride, node_bits, rate_bits;

  __device__ int room() const { return table.max_pages << table.page_bits; }
  __device__ int prefix(int request) const { return clamp(prefix_lens(request) >> rate_bits, -1, room()); }
  __device__ int size(int request) const { return prefix(request) < 0 ? 0 : clamp(sizes(request), 0, nodes); }

  __device__ kv::Place place_of(int request, int token) const {
    return table.find(kv::IndexRow(table.pages, request), 0, token);
  }

  template <class Stored>
  __device__ QuarterRow<Stored> index_key(int request, int token) const {
    const kv::Place place = place_of(request, token);
    QuarterRow<Stored> key;
    if (!place.within(pages)) return key;
    key.load_key(cache.at(place.page, place.offset));
    if (key.kFp8)
      key.scale = reinterpret_cast<const float*>(cache.at(place.page) + (kIndexWidth << table.page_bits))[place.offset];
    return key;
  }
};

__device__ inline u32 rank_of(float score) { return logits::key_of<float>(__float_as_uint(score)); }

struct IndexQueries {
  uint4 pieces[kHeadTiles][2][4];
  float weights[kHeadTiles][2];

  template <class Stored>
  __device__ IndexQueries(const Selection& args, int request, int node, Stored) {
#pragma unroll
    for (int i = 0; i < 2 * kHeadTiles; ++i) {
      const int head = 8 * i + lane_id() / 4;
      QuarterRow<Stored> query;
      query.load_query(args.q.at(request, node, head), head < args.heads);
      weights[i / 2][i % 2] = head < args.heads ? args.weights.at(request, node)[head] * query.widened_scale() : 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) pieces[i / 2][i % 2][j] = query.widened(j);
    }
  }

  // Of eight keys, the scores of 2 (lane % 4) and the next. `key` is this lane's first piece of key lane / 4.
  __device__ void score(const uint4* key, float (&scores)[2]) const {
    float products[kHeadTiles][4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint4 b = key[4 * j];
#pragma unroll
      for (int m = 0; m < kHeadTiles; ++m) {
        const uint4 upper = pieces[m][0][j], lower = pieces[m][1][j];
        mma(bf16{}, products[m], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        mma(bf16{}, products[m], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
      }
    }
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 2 * kHeadTiles; ++i)
        sum = fmaf(weights[i / 2][i % 2], fmaxf(products[i / 2][i % 2 * 2 + column], 0), sum);
#pragma unroll
      for (int step = 4; step < kWarp; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
      scores[column] = sum;
    }
  }
};

template <class Stored, int kSharedBytes>
__global__ void __launch_bounds__(kIndexWarps* kWarp, 1) index_scores(const __grid_constant__ Selection args) {
  struct Tile {
    uint4 keys[kIndexTile][kIndexWidth / 8 + 4];  // so that two rows' pieces lie in different banks
    float scales[kIndexTile];
  };
  auto& tile = shared_memory<Tile, kSharedBytes>();
  pdl_wait();
  pdl_trigger();

  // With fewer nodes than warps, several warps share a node's tokens.
  const int request = blockIdx.z, prefix = args.prefix(request), size = args.size(request);
  const int first_node = blockIdx.y << args.node_bits, node = first_node + warp_id() % (1 << args.node_bits);
  const int end = min(prefix + size, args.room()), step = gridDim.x * kIndexTile, copied = threadIdx.x / 4;
  int first = blockIdx.x * kIndexTile;
  if (first_node >= size || first >= end) return;
  const IndexQueries queries(args, request, min(node, size - 1), Stored{});
  auto coming = args.index_key<Stored>(request, first + copied);

#pragma unroll 1
  for (; first < end; first += step) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) tile.keys[copied][4 * i + threadIdx.x % 4] = coming.widened(i);
    if (threadIdx.x % 4 == 0) tile.scales[copied] = coming.widened_scale();
    __syncthreads();
    if (first + step < end) coming = args.index_key<Stored>(request, first + step + copied);
    if (node >= size) continue;

#pragma unroll 1
    for (int row = 8 * (warp_id() >> args.node_bits); row < kIndexTile; row += 8 * (kIndexWarps >> args.node_bits)) {
      float scores[2];
      queries.score(&tile.keys[row + lane_id() / 4][lane_id() % 4], scores);
      if (lane_id() >= 8) continue;
      const int mine = row + lane_id() % 4 * 2 + lane_id() / 4;
      const float score = (lane_id() < 4 ? scores[0] : scores[1]) * tile.scales[mine];
      args.keys.at(request, node)[first + mine] = rank_of(score);
    }
  }
}

template <int kThreads, int kSharedBytes>
__global__ void __launch_bounds__(kThreads, 1) take_best(const __grid_constant__ Selection args) {
  auto& shortlist = shared_memory<Shortlist<kThreads>, kSharedBytes>();
  shortlist.clear();
  __syncthreads();
  pdl_wait();

  const int request = blockIdx.y, node = blockIdx.x, prefix = args.prefix(request);
  const int end = min(prefix + node + 1, args.room()), rate = 1 << args.rate_bits;
  const int open = args.prefix_lens(request) & (rate - 1);  // tokens of the prefix's unfinished group
  const auto depth_of = [&](int one) { return args.mask.data ? depth_on(args.mask.at(request, one), one) : one; };
  const int seen = node < args.size(request) ? min(prefix + ((open + depth_of(node) + 1) >> args.rate_bits), end) : 0;
  const int count = min(seen, args.k);
  int* slots = args.slots.at(request, node);
  block_for<kThreads>(count, args.k, [&](int i) { slots[i] = -1; });
  if (threadIdx.x == 0) args.lasts.at(request)[node] = count - 1;
  if (count == 0) return;
  const auto slot_of = [&](int token) -> int {
    const kv::Place place = args.place_of(request, token);
    return place.within(args.pages) ? place.page * args.page_stride + place.offset : -1;
  };

  // Often there is nothing to choose.
  if (count == seen || !args.q.data) {
    return block_for<kThreads>(0, count, [&](int i) {
      const int depth = (i - prefix + 1) * rate - 1 - open;
      slots[i] = slot_of(i < prefix || !args.mask.data ? i : prefix + ancestor_on(args.mask.at(request, node), depth));
    });
  }

  // After the prefix it sees its own path. Only a node that ends a group has an entry, and a chain's lie together.
  u32* keys = args.keys.at(request, node);
  const int packs = ceil_div(end, logits::kPack);
  const auto sees = [&](int other) {
    if (!args.mask.data) return prefix + other < seen;
    return (args.mask.at(request, node)[other / 32] >> other % 32 & 1) &&
           (rate == 1 || ((open + depth_of(other) + 1) & (rate - 1)) == 0);
  };
  block_for<kThreads>(prefix, packs * logits::kPack, [&](int token) {
    if (token >= end || !sees(token - prefix)) keys[token] = 0;
  });
  __syncthreads();
  shortlist.select(keys, packs, count, slots, slot_of);
}

}  // namespace rtkernels::attention
