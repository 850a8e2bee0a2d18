// store_mla_kv: RMSNorm on a token's 512 latent values, RoPE on its other 64, and the store into its slot.
//
//   in      x [gridDim.y, tokens, 576]; positions, slots [gridDim.y, tokens]; weight [512]; cos_sin [max_position, 64]
//   out     cache [pages, page_size, 576]. The arithmetic is float32, rounded once
//   launch  a warp for each token, in blocks of kThreads
//   bad     a token whose slot or position is out of range writes nothing
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "store.cuh"

namespace rtkernels::kv {

template <class X, class Stored, int kThreads>
__global__ void __launch_bounds__(kThreads) store_mla_kv(const __grid_constant__ Store<X, Stored> args) {
  constexpr int kLatent = kWarp * kHeld;
  const u32 token = blockIdx.x * (kThreads / kWarp) + warp_id();
  const IndexRow positions(args.positions, blockIdx.y, args.positions.stride[1]);
  const IndexRow slots(args.slots, blockIdx.y, args.slots.stride[1]);
  const X* x = args.x.at(blockIdx.y, token);
  pdl_wait();
  pdl_trigger();
  if (token >= args.tokens) return;

  // Only the angles wait for another load.
  const i64 position = positions[token], slot = slots[token];
  const auto raw_latent = Share<X, kWarp>::load(x);
  const auto raw_rope = Packed<X, 2>::load(x + kLatent, lane_id());
  float weights[kHeld];
  Weights<kWarp>(args.weight.data, args.weight_type).unpack(weights);
  const Rotation<2> rotation(args.cos_sin.at(args.in_range(position) ? position : 0), args.interleaved);

  float latent[kHeld], rope[2];
  raw_latent.unpack(latent);
  const float factor = inverse_rms<kWarp>(latent, args.eps);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) latent[i] = latent[i] * factor * weights[i];
  raw_rope.unpack(rope);
  rotation.apply(rope);

  const Place place = Place::of_slot(slot, args.page_bits);
  if (!place.within(args.pages) || !args.in_range(position)) return;
  Stored* row = args.cache.at(place.page, place.offset);
  Share<Stored, kWarp>::round(latent).store(row);
  Packed<Stored, 2>::round(rope).store(row + kLatent, lane_id());
}

}  // namespace rtkernels::kv
