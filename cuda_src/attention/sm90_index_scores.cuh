// select_tokens.cuh's index_scores for Hopper, with that contract but for:
//
//   launch  (any, groups of 8 nodes, B) blocks of kIndexGroups warpgroups
//
// The queries stay in shared memory, two nodes' heads as the columns of one product. Each warpgroup takes its own tiles
// of keys, from the cache straight to its registers, so nothing waits for another. While one sums its heads, the others
// keep the tensor cores busy.
#pragma once

#include "../common/sm90.cuh"
#include "select_tokens.cuh"

namespace rtkernels::attention {

constexpr int kIndexGroups = 3, kIndexNodes = 8, kIndexHeads = 16 * kHeadTiles;

struct alignas(1024) SharedQueries {
  u32 words[kIndexNodes / 2][2][2 * kIndexHeads][32];  // by pair of nodes, half of a row, and head. They are swizzled
  float weights[kIndexNodes][4][kIndexHeads / 4];      // by the lane, of four, that has those heads' products

  // A lane has a quarter of a key, and gives each product two pairs of it. The queries' terms go in that order.
  __device__ void load(const Selection& args, int request, int first_node, int count) {
    constexpr int kThreads = kIndexGroups * kWarpgroup;
    const int rows = (count + count % 2) * kIndexHeads;
    const auto exists = [&](int row) { return row / kIndexHeads < count && row % kIndexHeads < args.heads; };
#pragma unroll 2
    for (int row = threadIdx.x / 4; row < rows; row += kThreads / 4) {
      const int node = row / kIndexHeads, head = row % kIndexHeads, quarter = threadIdx.x % 4;
      const uint4* from = reinterpret_cast<const uint4*>(args.q.at(request, first_node + node, head)) + 4 * quarter;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 piece = exists(row) ? from[i] : uint4{};
        const u32 pairs[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
        for (int j = 0; j < 4; ++j)
          words[node / 2][i / 2][row % (2 * kIndexHeads)][(i % 2 * 4 + j ^ row % 8) * 4 + quarter] = pairs[j];
      }
    }
    block_for<kThreads>(0, rows, [&](int row) {
      const int node = row / kIndexHeads, head = row % kIndexHeads;
      weights[node][head / 2 % 4][head / 8 * 2 + head % 2] =
          exists(row) ? args.weights.at(request, first_node + node)[head] : 0;
    });
    fence_async_proxy();
    __syncthreads();
  }

  // Of a lane's two keys for two nodes. Of a key's four lanes, number i gets that of key i % 2 for node i / 2.
  __device__ float score(const u32 (&keys)[kIndexWidth / 16][4], int pair) const {
    const Operand queries(shared_address(words[pair]), 16, 1024, true);
    float products[kIndexHeads], sums[4] = {};
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < kIndexWidth / 16; ++k)
      wgmma<bf16, 2 * kIndexHeads, false>(products, keys[k], queries.at(k / 4 * sizeof(words[0][0]) + k % 4 * 32),
                                          k > 0);
    wgmma_commit();
    wgmma_wait(products);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float *own = weights[2 * pair + i / 2][lane_id() % 4], *first = products + i / 2 * 32 + i % 2 * 2;
#pragma unroll
      for (int j = 0; j < kIndexHeads / 4; ++j) sums[i] = fmaf(own[j], fmaxf(first[j / 2 * 4 + j % 2], 0), sums[i]);
    }
    const auto trade = [](float low, float high, int bit) {  // each lane gives up the sum that the other keeps
      return (lane_id() & bit ? high : low) + __shfl_xor_sync(kAllLanes, lane_id() & bit ? low : high, bit);
    };
    return trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2);
  }
};

template <class Stored, int kSharedBytes>
__global__ void __launch_bounds__(kIndexGroups* kWarpgroup, 1)
    sm90_index_scores(const __grid_constant__ Selection args) {
  auto& queries = shared_memory<SharedQueries, kSharedBytes>();
  pdl_wait();
  pdl_trigger();

  const auto uniform = [](int value) { return __shfl_sync(kAllLanes, value, 0); };  // as the assembler can't tell
  const int request = blockIdx.z, prefix = args.prefix(request), size = uniform(args.size(request));
  const int first_node = blockIdx.y * kIndexNodes, count = min(size - first_node, kIndexNodes);
  const int end = uniform(min(prefix + size, args.room())), step = gridDim.x * kIndexGroups * kIndexTile;
  if (count <= 0 || blockIdx.x * kIndexTile >= end) return;
  int first = (uniform(threadIdx.x / kWarpgroup) * gridDim.x + blockIdx.x) * kIndexTile;
  const int row = warp_id() % 4 * 16 + lane_id() / 4;
  QuarterKey<Stored> coming[2];
  const auto fetch = [&](int tile) {
    coming[0].load(args, request, tile + row), coming[1].load(args, request, tile + row + 8);
  };
  fetch(first);
  queries.load(args, request, first_node, count);

#pragma unroll 1
  for (; first < end; first += step) {
    u32 keys[kIndexWidth / 16][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 piece = coming[i % 2].piece(i / 2);
      u32(&early)[4] = keys[i / 2 * 2], (&late)[4] = keys[i / 2 * 2 + 1];
      early[i % 2] = piece.x, early[i % 2 + 2] = piece.y, late[i % 2] = piece.z, late[i % 2 + 2] = piece.w;
    }
    const float scale = lane_id() % 2 ? coming[1].scale : coming[0].scale;
    const int token = first + row + lane_id() % 2 * 8;
    if (first + step < end) fetch(first + step);

    float scores[kIndexNodes / 2] = {};
#pragma unroll
    for (int pair = 0; pair < kIndexNodes / 2; ++pair)
      if (2 * pair < count) scores[pair] = queries.score(keys, pair) * scale;

    const int node = first_node + lane_id() / 2 % 2;
    u32* to = args.keys.at(request, node) + token;
#pragma unroll
    for (int pair = 0; pair < kIndexNodes / 2; ++pair, to += 2 * args.keys.stride[1])
      if (node + 2 * pair < size) *to = args.key_of(request, node + 2 * pair, token, prefix, end, scores[pair]);
    __syncwarp();
  }
}

}  // namespace rtkernels::attention
