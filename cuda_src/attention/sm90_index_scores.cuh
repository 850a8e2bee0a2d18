// select_tokens.cuh's index_scores for Hopper, with that contract but for:
//
//   launch  (any, groups of 2^node_bits nodes, B) blocks of kGroups warpgroups. A group has up to 8 nodes, or 16 in fp8
//   fp8     the tensor cores keep about 14 bits of a head's sum
//
// The queries stay in shared memory, two nodes' heads as the columns of one product. Each warpgroup takes its own tiles
// of keys, from the cache straight to its registers, so nothing waits for another. While one sums its heads, the others
// keep the tensor cores busy.
#pragma once

#include "../common/sm90.cuh"
#include "select_tokens.cuh"

namespace rtkernels::attention {

constexpr int kIndexHeads = 16 * kHeadTiles;

template <class Stored>
struct alignas(1024) SharedQueries {
  static constexpr int kWords = QuarterRow<Stored>::kWords, kNodes = 16 / sizeof(Stored);
  u32 words[kNodes / 2][kWords / 8][2 * kIndexHeads][32];  // by pair of nodes, 128 bytes of a row, and head. Swizzled
  float weights[kNodes][kIndexHeads / 16][4][4];  // by 16 heads, and the lane, of four, that has their products

  // Each product takes two words from each of a key's four lanes. The queries' terms go in that order.
  template <int kThreads>
  __device__ void load(const Selection& args, int request, int first_node, int count) {
#pragma unroll 2
    for (int row = threadIdx.x / 4; row < (count + count % 2) * kIndexHeads; row += kThreads / 4) {
      const int node = row / kIndexHeads, head = row % kIndexHeads, quarter = threadIdx.x % 4;
      const bool exists = node < count && head < args.heads;
      const float weight = exists ? args.weights.at(request, first_node + node)[head] : 0;
      QuarterRow<Stored> query;
      query.load_query(args.q.at(request, first_node + node, head), exists);
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        words[node / 2][i / 8][row % (2 * kIndexHeads)][(i % 8 ^ row % 8) * 4 + quarter] = query.words[i];
      if (quarter == 0) weights[node][head / 16][head / 2 % 4][head / 8 % 2 * 2 + head % 2] = weight * query.scale;
    }
    fence_async_proxy();
    __syncthreads();
  }

  // Of a lane's two keys for two nodes. Of a key's four lanes, number i gets that of key i % 2 for node i / 2.
  __device__ float score(const u32 (&keys)[kWords / 2][4], int pair) const {
    const Operand queries(shared_address(words[pair]), 16, 1024, true);
    float products[kIndexHeads], sums[4] = {};
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < kWords / 2; ++k)
      wgmma<Stored, 2 * kIndexHeads, false>(products, keys[k], queries.at(k / 4 * sizeof(words[0][0]) + k % 4 * 32),
                                            k > 0);
    wgmma_commit();
    wgmma_wait(products);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* first = products + i / 2 * 32 + i % 2 * 2;
#pragma unroll
      for (int j = 0; j < kIndexHeads / 4; ++j) {
        const float weight = weights[2 * pair + i / 2][j / 4][lane_id() % 4][j % 4];
        sums[i] = fmaf(weight, fmaxf(first[j / 2 * 4 + j % 2], 0), sums[i]);
      }
    }
    const auto trade = [](float low, float high, int bit) {  // each lane gives up the sum that the other keeps
      return (lane_id() & bit ? high : low) + __shfl_xor_sync(kAllLanes, lane_id() & bit ? low : high, bit);
    };
    return trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2);
  }
};

template <class Stored, int kGroups, int kSharedBytes>
__global__ void __launch_bounds__(kGroups* kWarpgroup, 1) sm90_index_scores(const __grid_constant__ Selection args) {
  constexpr int kWords = QuarterRow<Stored>::kWords, kStep = kGroups * kIndexTile;
  auto& queries = shared_memory<SharedQueries<Stored>, kSharedBytes>();
  pdl_wait();
  pdl_trigger();

  // A block's tiles are neighbours, so it mostly finds their pages' numbers in L1.
  const auto uniform = [](int value) { return __shfl_sync(kAllLanes, value, 0); };  // as the assembler can't tell
  const int request = blockIdx.z, prefix = args.prefix(request), size = uniform(args.size(request));
  const int first_node = blockIdx.y << args.node_bits, count = min(size - first_node, 1 << args.node_bits);
  const int end = uniform(min(prefix + size, args.room()));
  const int share = ceil_div<u32>(end, gridDim.x * kIndexTile) * kIndexTile,
            own_end = min(int(blockIdx.x + 1) * share, end);
  if (count <= 0 || blockIdx.x * share >= end) return;
  int first = blockIdx.x * share + uniform(threadIdx.x / kWarpgroup) * kIndexTile;
  const int row = warp_id() % 4 * 16 + lane_id() / 4;
  u32* const results = args.keys.at(request, first_node + lane_id() / 2 % 2) + row + lane_id() % 2 * 8;
  QuarterRow<Stored> coming[2];
  const auto fetch = [&](int tile) {
    coming[0] = args.index_key<Stored>(request, tile + row),
    coming[1] = args.index_key<Stored>(request, tile + row + 8);
  };
  fetch(first);
  queries.template load<kGroups * kWarpgroup>(args, request, first_node, count);

#pragma unroll 1
  for (; first < own_end; first += kStep) {
    u32 keys[kWords / 2][4];
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) keys[i / 4][i % 4] = coming[i % 2].words[i / 2];
    const float scale = lane_id() % 2 ? coming[1].scale : coming[0].scale;
    if (first + kStep < own_end) fetch(first + kStep);

    u32* to = results + first;
#pragma unroll 2
    for (int pair = 0; 2 * pair < count; ++pair, to += 2 * args.keys.stride[1]) {
      const u32 rank = rank_of(queries.score(keys, pair) * scale);
      if (2 * pair + lane_id() / 2 % 2 < count) *to = rank;
      __syncwarp();
    }
  }
}

}  // namespace rtkernels::attention
