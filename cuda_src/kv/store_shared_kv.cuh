// store_shared_kv: RMSNorm on a token's 512 values, RoPE on the last 64 of them, and the store into its slot.
//
//   in      x [gridDim.y, tokens, 512]; positions, slots [gridDim.y, tokens]; weight [512]; cos_sin [max_position, 64]
//   out     cache [pages, page_size, 512]. The arithmetic is float32, rounded once
//   launch  a warp for each token, in blocks of kThreads
//   bad     a token whose slot is out of range writes nothing. One whose position is stores NaN
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "store.cuh"

namespace rtkernels::kv {

template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads) store_shared_kv(const __grid_constant__ Store<T, T> args) {
  const u32 token = blockIdx.x * (kThreads / kWarp) + warp_id();
  const IndexRow positions(args.positions, blockIdx.y, args.positions.stride[1]);
  const IndexRow slots(args.slots, blockIdx.y, args.slots.stride[1]);
  pdl_wait();
  pdl_trigger();
  if (token >= args.tokens) return;

  const i64 position = positions[token];
  const Place place = Place::of_slot(slots[token], args.page_bits);
  float values[kHeld], weights[kHeld], turned[kGroup];
  Share<T, kWarp>::load(args.x.at(blockIdx.y, token)).unpack(values);
  Weights<kWarp>(args.weight.data, args.weight_type).unpack(weights);
  const Rotation<kGroup> rotation(args.cos_sin.at(args.in_range(position) ? position : 0), args.interleaved);

  const float factor = inverse_rms<kWarp>(values, args.eps);
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    values[i] = args.in_range(position) ? values[i] * factor * weights[i] : infinity() * 0;

  // The last 64 are the second groups of the last lanes, but all lanes must join the shuffles.
#pragma unroll
  for (int i = 0; i < kGroup; ++i) turned[i] = values[kGroup + i];
  rotation.apply(turned);
#pragma unroll
  for (int i = 0; i < kGroup && lane_id() >= kWarp - rotation.kTeam; ++i) values[kGroup + i] = turned[i];
  if (place.within(args.pages)) Share<T, kWarp>::round(values).store(args.cache.at(place.page, place.offset));
}

}  // namespace rtkernels::kv
