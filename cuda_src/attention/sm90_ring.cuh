// The ring of tiles through which a Hopper kernel's producer warpgroup feeds its consumers.
#pragma once

#include "../common/sm90.cuh"
#include "tiles.cuh"

namespace rtkernels::attention {

template <class C>
struct RingBarriers {
  Barrier full[C::kStages], free[C::kStages];

  // By one thread. Two warpgroups free a tile. Each producer thread arrives twice at a full one: once itself, and once
  // for its copies.
  __device__ void init() {
#pragma unroll
    for (int slot = 0; slot < C::kStages; ++slot) full[slot].init(2 * kWarpgroup), free[slot].init(2 * kWarpgroup);
    fence_async_proxy();
  }
};

// The producer's place in the ring. A tile of 16-bit values is full once its copies land. A tile of fp8 must first be
// widened, which the producer does kLag tiles after it started the copy, so that those stay in flight meanwhile.
template <class C, int kLag, int kWidenSteps>
struct Producer {
  using Tokens = Tile<C, C::kTileTokens>;
  static constexpr int kWarpTokens = C::kTileTokens / 4;  // a warp fetches these of each tile

  Tokens (&tiles)[C::kStages];
  RingBarriers<C>& barriers;
  RingPosition<C::kStages> ring = {};
  u32 narrow = 0;  // bit i says whether the tile i places back is still to be widened

  // The next tile, once the consumers have freed it.
  __device__ Tokens& acquire() {
    barriers.free[ring.slot].wait(ring.lap ^ 1);
    return tiles[ring.slot];
  }

  // Waits until the consumers have freed the slot that was filled `back` places before the next.
  __device__ void wait_until_freed(u32 back) {
    const bool this_lap = ring.slot >= back;
    barriers.free[ring.slot - back + (this_lap ? 0 : C::kStages)].wait(this_lap ? ring.lap : ring.lap ^ 1);
  }

  __device__ Barrier& full() { return barriers.full[ring.slot]; }

  // After this thread has started its cp.async copies of E into the tile, and has written whatever goes with it.
  template <class E>
  __device__ void commit_gathered() {
    if constexpr (sizeof(E) == 1) {
      narrow |= 1;
    } else {
      full().arrive_after_copies(), full().arrive();
    }
    advance();
  }

  // After lane 0 has announced and started this warp's TMA copies. That was the first of the warp's arrivals.
  __device__ void commit_boxes() {
    full().arrive_if(lane_id() != 0), full().arrive();
    advance();
  }

  __device__ void finish() {
#pragma unroll 1
    for (int i = 0; C::kFp8 && i < kLag; ++i) advance();
    wait_for_copies();
  }

  // After all this thread's arrivals. The commits call it.
  __device__ void advance() {
    if constexpr (C::kFp8) {
      end_copy_group();
      wait_for_copy_groups<kLag>();
      if (narrow >> kLag & 1) {
        const u32 slot = ring.slot >= kLag ? ring.slot - kLag : ring.slot + C::kStages - kLag;
        tiles[slot].template widen_rows<kWarpTokens, kWidenSteps>(unhoisted(threadIdx.x) / kWarp % 4 * kWarpTokens);
        barriers.full[slot].arrive(2);
      }
      narrow <<= 1;
    }
    ring.advance();
  }
};

}  // namespace rtkernels::attention
