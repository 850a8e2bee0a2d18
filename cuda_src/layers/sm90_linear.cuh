// linear: x W^T for few tokens, where all the time goes in reading W.
//
//   in      w0 to w3 describe the arrays of W as [half][feature][k], and `x` describes [token][k]. A box of any is
//           kDepth deep, and reads zeros outside its array. A step's boxes are `slot_bytes` in all
//           With quantised weights, x and its `units` are as sm90_quantized.cuh leaves them
//           `ahead` holds some rows of each array of the next product's W, or none, for L2 to fetch
//   out     see linear.cuh
//   launch  (splits, tiles) blocks of kConsumers warpgroups and a warp, in clusters of `splits`, from 1 to 3. Quantised
//           weights take any number of tokens, kTokens for each blockIdx.z
//   order   that of sm90_shares.cuh, with a share for each block of a cluster. A step is one box of W, so with
//           quantised weights it is kBoxes times as deep
//   PDL     reads W before its wait if that is `constant`, and else only has L2 fetch it
//
// The weights are the tensor cores' 64-row operand, and the tokens their columns. A cluster takes one tile of one
// array's rows, and each of its blocks a share of k, which a producer warp streams through a ring of slots. The ring
// takes nearly all of an SM's shared memory, and is filled before the PDL wait, so DRAM works while the small kernel
// before it does. While the shares are added it would idle again, so then it fetches the rows `ahead`.
#pragma once

#include <rtkernels/pdl.cuh>

#include "sm90_quantized.cuh"
#include "sm90_shares.cuh"

namespace rtkernels::layers {

constexpr int kLeadSteps = 4;  // about as long as the next kernel takes to start

struct Ahead {
  int rows[kParts], row_bytes;
  Array<const u8> arrays[kParts];
};

template <class T, class F, int kTokens, int kConsumers, int kSlots>
struct LinearBlock {
  static constexpr int kBoxes = 16 / F::kBits;  // of x, for one of W
  static constexpr int kRows = 64 * kConsumers, kThreads = kConsumers * kWarpgroup + kWarp;

  struct alignas(1024) Slot {
    T weights[kRows][kDepth], x[kBoxes][kTokens][kDepth];
  };

  union {
    Slot slots[kSlots];
    Sums<kTokens, kRows> sums;
  };
  Barrier full[kSlots], free[kSlots];
  float units[F::kBits == 8 ? kTokens : 1];

  __device__ static Tile tile(const Linear<T>& args) {
    return Tile(args, blockIdx.y, F::kBits < 16 ? blockIdx.z * kTokens : 0);
  }

  // By one thread, for the steps [first, end). `up` counts only if the halves are paired.
  __device__ void produce(const Linear<T>& args, const TensorMap& weights, const TensorMap& up, const TensorMap& x,
                          int slot_bytes, int first, int end) {
    const int feature = tile(args).feature, filled = min(first + kSlots, end);
    const auto load_weights = [&](int step, u32 slot) {
      const auto load = [&](const TensorMap& map, int row) {
        map.load(shared_address(slots[slot].weights[row]), step * kDepth, feature, 0, 0, full[slot], l2_policy(true));
      };
      full[slot].arrive_and_expect(slot_bytes);
      load(weights, 0);
      if (args.paired) load(up, args.tile_features);
    };
    const auto load_x = [&](int step, u32 slot) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const int k = (step * kBoxes + box) * kDepth;
        x.load(shared_address(slots[slot].x[box]), k, tile(args).token, 0, 0, full[slot], l2_policy(false));
      }
    };

    // 1. While the kernel before this one ends, fetch as much of W as the ring holds.
    x.prefetch();
    if (!args.constant) {
#pragma unroll 1
      for (int step = first; step < filled; ++step) {
        weights.prefetch(step * kDepth, feature, 0, 0);
        if (args.paired) up.prefetch(step * kDepth, feature, 0, 0);
      }
      pdl_wait();
    }
#pragma unroll 1
    for (int step = first; step < filled; ++step) load_weights(step, step - first);  // lint: allow
    pdl_wait();
#pragma unroll 1
    for (int step = first; step < filled; ++step) load_x(step, step - first);

    // 2. Refill each slot as it is freed. The next kernel should start to use DRAM just as this one stops.
    RingPosition<kSlots> ring;
#pragma unroll 1
    for (int step = filled; step < end; ++step, ring.advance()) {
      if (end - step <= kLeadSteps) pdl_trigger();
      free[ring.slot].wait(ring.lap);
      load_weights(step, ring.slot), load_x(step, ring.slot);
    }
    pdl_trigger();
  }

  // By a warpgroup, for its 64 rows.
  __device__ void consume(int consumer, int steps, float (&sum)[kTokens / 2]) {
    RingPosition<kSlots> ring;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const Operand weights(shared_address(slots[ring.slot].weights[64 * consumer]), 16, 1024, true);
      const Operand x(shared_address(slots[ring.slot].x), 16, 1024, true);
      full[ring.slot].wait(ring.lap);
      wgmma_begin(sum);
#pragma unroll
      for (int k = 0; k < kDepth; k += 16) wgmma<T, kTokens, false>(sum, weights.at(2 * k), x.at(2 * k));
      wgmma_commit();
      wgmma_wait(sum);
      free[ring.slot].arrive();
    }
  }

  // The same, with the weights in registers. A box's are worked out while the box before is multiplied.
  __device__ void consume(const Linear<T>& args, const Quantization& format, Array<const float> all_units, int first,
                          int end, float (&sum)[kTokens / 2]) {
    const u32 row = 16 * warp_id() + lane_id() / 4, mine = row * 2 * kDepth + (lane_id() % 4 * 2 ^ row % 8) * 16;
    Dequantizer<T, F, 2> weights;
    weights.aim(args, format, tile(args), 16 * warp_id(), 0, 0);
    pdl_wait();
    weights.fetch(format, first * F::kStep);
    if (const int token = tile(args).token + threadIdx.x; F::kBits == 8 && threadIdx.x < kTokens)
      units[threadIdx.x] = all_units.at(min(token, args.tokens - 1))[blockIdx.x];

    RingPosition<kSlots> ring;
    Piece<T> pieces[2][2];
    const auto take = [&](int step) {
      const u8* bytes = reinterpret_cast<const u8*>(slots[ring.slot].weights);
      full[ring.slot].wait(ring.lap);
#pragma unroll
      for (int i = 0; i < 4; ++i) pieces[i % 2][i / 2] = Piece<T>::load(bytes + (mine ^ i / 2 * 16), i % 2 * kDepth);
      weights.begin(format, step * F::kStep);
    };
    take(first);
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      const u32 slot = ring.slot;
      const Operand x(shared_address(slots[slot].x), 16, 1024, true);
      u32 a[2][2][2][4];
      const auto widen = [&](int box) {
#pragma unroll
        for (int octet = 0; octet < 2; ++octet) weights.widen(a[box % 2][octet], pieces, 2 * box + octet);
      };
      const auto x_at = [&](int box, int i, int token) {
        return x.at(2 * ((box * kTokens + token) * kDepth + 16 * i));
      };
      ring.advance();

      if constexpr (F::kBits == 4) {
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          if (box > 1) wgmma_wait_for_earlier();
          widen(box);
          box ? wgmma_begin() : wgmma_begin(sum);
#pragma unroll
          for (int i = 0; i < 4; ++i) wgmma<T, kTokens, false>(sum, a[box % 2][i / 2][i % 2], x_at(box, i, 0));
          wgmma_commit();
        }
        if (step + 1 < end) take(step + 1);
        wgmma_wait(sum);
      } else {
        constexpr int kRoom = kConsumers < 3 ? 64 : 32, kAtOnce = kTokens < kRoom ? kTokens : kRoom;  // in registers
        const float scale[2] = {weights.scale[0], weights.scale[1]};
#pragma unroll
        for (int token = 0; token < kTokens; token += kAtOnce) {
          float products[kAtOnce / 2];
#pragma unroll
          for (int box = 0; box < kBoxes; ++box) {
            if (token == 0) widen(box);
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < 4; ++i)
              wgmma<fp16, kAtOnce, false>(products, a[box][i / 2][i % 2], x_at(box, i, token), box + i > 0);
            wgmma_commit();
          }
          wgmma_wait(products);
          if (token + kAtOnce == kTokens && step + 1 < end) take(step + 1);
#pragma unroll
          for (int i = 0; i < kAtOnce / 2; ++i)
            sum[token / 2 + i] = fmaf(products[i], scale[i / 2 % 2], sum[token / 2 + i]);
        }
      }
      free[slot].arrive();
    }
    if constexpr (F::kBits == 4) weights.end(sum);
  }

  // The sums take the ring's place.
  __device__ void publish(const float (&sum)[kTokens / 2]) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      sums.of_lane(0, 16 * warp_id(), i) = F::kBits == 8 ? sum[i] * units[token_of_lane(i)] : sum[i];
  }

  // By a warp of each block. Any sooner, and it would compete with the cluster's own last loads.
  __device__ static void fetch_ahead(const Ahead& ahead) {
    const int blocks = gridDim.x * gridDim.y, block = blockIdx.y * gridDim.x + blockIdx.x;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll 1
      for (int row = lane_id() * blocks + block; row < ahead.rows[part]; row += kWarp * blocks)
        prefetch_bytes(ahead.arrays[part].at(row), ahead.row_bytes);
    }
  }

  // By all threads of the cluster.
  template <int kSplits, int kHalves>
  __device__ void finish(const Linear<T>& args) const {
    const auto read = [](int rank, const float4& share) {
      return kSplits == 1 ? share : load_from_block(rank, shared_address(&share));
    };
    sums.template finish<kThreads, kSplits, kHalves>(args, tile(args), blockIdx.x, read);
  }

  template <int kHalves>
  __device__ void finish(const Linear<T>& args) const {
    gridDim.x == 1 ? finish<1, kHalves>(args) : gridDim.x == 2 ? finish<2, kHalves>(args) : finish<3, kHalves>(args);
  }
};

template <class T, class F, int kTokens, int kConsumers, int kSlots, int kSharedBytes>
__global__ void __launch_bounds__(kConsumers* kWarpgroup + kWarp, 1)
    sm90_linear(const __grid_constant__ Linear<T> args, const __grid_constant__ Ahead ahead, int slot_bytes,
                const __grid_constant__ TensorMap w0, const __grid_constant__ TensorMap w1,
                const __grid_constant__ TensorMap w2, const __grid_constant__ TensorMap w3,
                const __grid_constant__ TensorMap x, const __grid_constant__ Quantization format,
                const Array<const float> units) {
  const int part = Tile(args, blockIdx.y).part;
  const TensorMap& weights = part == 0 ? w0 : part == 1 ? w1 : part == 2 ? w2 : w3;
  auto& block = shared_memory<LinearBlock<T, F, kTokens, kConsumers, kSlots>, kSharedBytes>();
  if (threadIdx.x < kSlots) {
    block.full[threadIdx.x].init(1), block.free[threadIdx.x].init(kConsumers * kWarpgroup);
    fence_async_proxy();
  } else if (threadIdx.x == kWarp) {
    weights.prefetch();
    if (args.paired) w1.prefetch();
  }
  __syncthreads();

  const int first = first_step<F::kStep>(args.depth, blockIdx.x, gridDim.x),
            end = first_step<F::kStep>(args.depth, blockIdx.x + 1, gridDim.x);
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  float sum[kTokens / 2] = {};
  if (warpgroup < kConsumers) {
    if constexpr (F::kBits == 16) {
      block.consume(warpgroup, end - first, sum);
    } else {
      block.consume(args, format, units, first, end, sum);
    }
  } else if (lane_id() == 0) {
    block.produce(args, weights, w1, x, slot_bytes, first, end);
  }
  __syncthreads();
  if (warpgroup < kConsumers) block.publish(sum);
  pdl_wait();
  sync_cluster();
  if (warpgroup == kConsumers) block.fetch_ahead(ahead);
  args.gated() ? block.template finish<2>(args) : block.template finish<1>(args);
  leave_cluster();
}

}  // namespace rtkernels::layers
