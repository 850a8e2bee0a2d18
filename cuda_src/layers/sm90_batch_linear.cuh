// linear: x W^T for many tokens, where the time goes in the tensor cores. It gives the bits of sm90_linear.cuh.
//
//   in      as for sm90_linear.cuh, with boxes of kTokens tokens and of kRows / 2 rows
//   out     see linear.cuh
//   launch  any number of blocks of three warpgroups, at best one for each SM. Alone, or in clusters of two
//   order   that of sm90_shares.cuh, in `plan.shares` shares. There must be just one if kRows is over kMostSharedRows
//   PDL     before its wait, it only has L2 fetch some of W
//
// A block takes one tile after another, and all of k for each, so it adds up the shares itself. The tokens are the
// tensor cores' 64-row operand here, and the weights their columns. That leaves a feature's gate and up with one
// thread, so the results go out straight from registers, while the producer already fills the ring for the next tile.
//
// Blocks that load for themselves wait for L2. So the two of a cluster take the same rows for different tokens, and
// each loads half of those rows for both. A slot is then free once the consumers of both have left it.
#pragma once

#include <rtkernels/pdl.cuh>

#include "sm90_shares.cuh"

namespace rtkernels::layers {

struct BatchPlan {
  int shares;
  int ranks;        // the blocks in a cluster
  int token_tiles;  // a multiple of `ranks`, so the last may be empty
};

template <class T, int kRows, int kSlots>
struct BatchBlock {
  static constexpr int kConsumers = 2, kTokens = 64 * kConsumers;
  static constexpr int kMostSharedRows = 208;  // for which a share and the total both fit the registers
  using Accumulators = float[kRows / 2];

  struct alignas(1024) Slot {
    T weights[kRows][kDepth], x[kTokens][kDepth];
  };

  Slot slots[kSlots];
  Barrier full[kSlots], free[kSlots];

  // By a thread for each slot. All consumers of this block free it, and a lane for each of the other's warps.
  __device__ void init(int slot, int ranks) {
    full[slot].init(1), free[slot].init(kConsumers * (kWarpgroup + (ranks - 1) * kWarpgroup / kWarp));
    fence_async_proxy();
  }

  // By one thread.
  __device__ void produce(const Linear<T>& args, const BatchPlan& plan, const TensorMap& w0, const TensorMap& w1,
                          const TensorMap& w2, const TensorMap& w3, const TensorMap& x) {
    struct Box {
      const TensorMap& map;
      int feature, half;
    };
    const auto half_of = [&](Tile tile, int half) {
      const int array = args.paired ? half : tile.part;
      const TensorMap& map = array == 0 ? w0 : array == 1 ? w1 : array == 2 ? w2 : w3;
      return args.gated() ? Box{map, tile.feature, args.paired ? 0 : half}
                          : Box{map, tile.feature + half * kRows / 2, 0};
    };
    const int rank = blockIdx.x % 2;

    // 1. While the kernel before this one ends, have L2 fetch the first weights.
    x.prefetch();
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      if (plan.ranks == 2 && half != rank) continue;
      const Box box = half_of(Tile::numbered<kTokens>(args, blockIdx.x, plan.token_tiles), half);
#pragma unroll 1
      for (int k = 0; k < min(args.depth, kSlots * kDepth); k += kDepth) box.map.prefetch(k, box.feature, box.half, 0);
    }
    pdl_wait();

    // 2. Fill each slot as it is freed, with no pause between tiles.
    RingPosition<kSlots> ring;
    const u64 policy = l2_policy(false);
#pragma unroll 1
    for (int number = blockIdx.x; number < args.first_tile[kParts] * plan.token_tiles; number += gridDim.x) {
      const Tile tile = Tile::numbered<kTokens>(args, number, plan.token_tiles);
      const Box own = half_of(tile, rank), other = half_of(tile, 1 - rank);
      const int token = tile.token < args.tokens ? tile.token : 0;  // for an empty tile, as TMA is slow to make zeros
#pragma unroll 1
      for (int k = 0; k < args.depth; k += kDepth, ring.advance()) {
        Slot& slot = slots[ring.slot];
        Barrier& landed = full[ring.slot];
        const auto place = [&](int half) { return shared_address(slot.weights[half * kRows / 2]); };
        free[ring.slot].wait(ring.lap ^ 1);
        landed.arrive_and_expect(sizeof(Slot));
        if (plan.ranks == 2) {
          own.map.load_for_pair(place(rank), k, own.feature, own.half, 0, landed, policy);
        } else {
          own.map.load(place(rank), k, own.feature, own.half, 0, landed, policy);
          other.map.load(place(1 - rank), k, other.feature, other.half, 0, landed, policy);
        }
        x.load(shared_address(slot.x), k, token, 0, 0, landed, policy);
      }
    }
    pdl_trigger();

    // 3. Outlive the other block's last arrivals.
#pragma unroll 1
    for (int slot = 0; slot < kSlots; ++slot, ring.advance()) free[ring.slot].wait(ring.lap ^ 1);
  }

  // By a warpgroup, for its 64 tokens of each tile.
  __device__ void consume(const Linear<T>& args, const BatchPlan& plan, int consumer) {
    RingPosition<kSlots> ring;
    const auto add_share = [&](int share, Accumulators& sum) {
      const int steps = first_step(args.depth, share + 1, plan.shares) - first_step(args.depth, share, plan.shares);
      multiply(consumer, steps, plan.ranks, ring, sum);
    };
    pdl_wait();
#pragma unroll 1
    for (int number = blockIdx.x; number < args.first_tile[kParts] * plan.token_tiles; number += gridDim.x) {
      const Tile tile = Tile::numbered<kTokens>(args, number, plan.token_tiles);

      // 1. The first share, and the bias.
      Accumulators total = {};
      add_share(0, total);
      add_bias(args, tile, total);

      // 2. The other shares, each from zero.
      if constexpr (kRows <= kMostSharedRows) {
#pragma unroll 1
        for (int share = 1; share < plan.shares; ++share) {
          Accumulators sum = {};
          add_share(share, sum);
#pragma unroll
          for (int i = 0; i < kRows / 2; ++i) total[i] += sum[i];
        }
      }

      // 3. Round, gate and store.
      args.gated() ? store<2>(args, tile, total) : store<1>(args, tile, total);
    }
  }

 private:
  // For one step or more. Each step's products are queued before those of the last have ended.
  __device__ void multiply(int consumer, int steps, int ranks, RingPosition<kSlots>& ring, Accumulators& sum) {
    u32 last = 0;
    const auto free_last_if = [&](bool condition) {
      free[last].arrive_if(condition);
      free[last].arrive_in_block_if(condition && ranks == 2 && lane_id() == 0, 1 - blockIdx.x % 2);
    };
    pin(sum);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const Operand x(shared_address(slots[ring.slot].x[64 * consumer]), 16, 1024, true);
      const Operand weights(shared_address(slots[ring.slot].weights), 16, 1024, true);
      full[ring.slot].wait(ring.lap);
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < kDepth; k += 16) wgmma<T, kRows, false>(sum, x.at(2 * k), weights.at(2 * k));
      wgmma_commit();
      wgmma_wait_for_earlier();
      free_last_if(step > 0);
      last = ring.slot;
    }
    wgmma_wait(sum);
    free_last_if(true);
  }

  // Of each 8 rows of W, a lane has two neighbours, for two tokens.
  __device__ static void add_bias(const Linear<T>& args, Tile tile, Accumulators& sum) {
    const int first = tile.feature + lane_id() % 4 * 2, end = args.bias[0].data ? args.features(tile.part) : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int feature = args.gated() ? first : first + half * kRows / 2;
      const T* biases = args.biases(tile.part, args.gated() ? half : 0) + feature;
#pragma unroll
      for (int row = 0; row < kRows / 2; row += 8) {
        const auto pair = feature + row < end ? Packed<T, 2>::load(biases + row, 0) : Packed<T, 2>{};
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[half * kRows / 4 + row / 2 + i] += pair[i % 2];
      }
    }
  }

  // For 16 features of a token, neighbouring lanes swap a pair, so that each has 4 in a row and a store fills sectors.
  template <int kHalves>
  __device__ static void store(const Linear<T>& args, Tile tile, const Accumulators& total) {
    constexpr int kFeatures = kRows / kHalves;  // the last 16 may be only 8
    const bool odd = lane_id() % 2;
    const int feature = tile.feature + odd * 8 + lane_id() % 4 / 2 * 4;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int token = tile.token + 16 * warp_id() + 8 * lower + lane_id() / 4;
      const int end = token < args.tokens ? min(args.features(tile.part), tile.feature + kFeatures) : 0;
      T* out = args.out.at(token) + args.first_feature[tile.part] + feature;
      const auto rounded = [&](int row) {
        const float* sum = total + row / 2 + 2 * lower;
        return Quad<T>{T::pack(sum[0], sum[1]), row + 8 < kRows ? T::pack(sum[4], sum[5]) : 0};
      };
#pragma unroll
      for (int row = 0; row < kFeatures; row += 16) {
        Quad<T> result = rounded(row);
        if constexpr (kHalves == 2) result = gated(result, rounded(kRows / 2 + row), args.activation);
        const u32 other = __shfl_xor_sync(kAllLanes, odd ? result.words[0] : result.words[1], 1);
        result = {odd ? other : result.words[0], odd ? result.words[1] : other};
        if (feature + row < end) result.store(out + row, 0);
      }
    }
  }
};

template <class T, int kRows, int kSlots, int kSharedBytes>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    sm90_batch_linear(const __grid_constant__ Linear<T> args, const __grid_constant__ BatchPlan plan,
                      const __grid_constant__ TensorMap w0, const __grid_constant__ TensorMap w1,
                      const __grid_constant__ TensorMap w2, const __grid_constant__ TensorMap w3,
                      const __grid_constant__ TensorMap x) {
  using Block = BatchBlock<T, kRows, kSlots>;
  auto& block = shared_memory<Block, kSharedBytes>();
  if (threadIdx.x < kSlots) block.init(threadIdx.x, plan.ranks);
  sync_cluster();

  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == Block::kConsumers) {
    shrink_registers<40>();
    if (threadIdx.x % kWarpgroup == 0) block.produce(args, plan, w0, w1, w2, w3, x);
  } else {
    grow_registers<232>();
    block.consume(args, plan, warpgroup);
  }
}

}  // namespace rtkernels::layers
