// store_mla_kv: RMSNorm on a token's 512 latent values, RoPE on its other 64, and the store into its slot.
//
//   in      x [gridDim.y, tokens, 576]; positions, slots [gridDim.y, tokens]; weight [512]; cos_sin [max_position, 64]
//   out     cache [pages, page_size, 576]. The arithmetic is float32, rounded once. An e4m3 cache holds value / scale
//   launch  a warp for each token, in blocks of kThreads
//   bad     a token whose slot is out of range writes nothing. One whose position is, or whose row would hold
//           an infinity or a NaN, stores zeros for the latents, and NaN for the other 64
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "store.cuh"

namespace rtkernels::kv {

template <class X, class Stored, int kThreads>
__global__ void __launch_bounds__(kThreads) store_mla_kv(const __grid_constant__ Store<X, Stored> args, Scale scale) {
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

  float latent[kHeld], rope[4] = {};
  raw_latent.unpack(latent);
  const float factor = inverse_rms<kWarp>(latent, args.eps);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) latent[i] = latent[i] * factor * weights[i];
  raw_rope.unpack(rope);
  rotation.apply(rope);

  const Place place = Place::of_slot(slot, args.page_bits);
  if (!place.within(args.pages)) return;
  Stored* row = args.cache.at(place.page, place.offset);
  if constexpr (sizeof(Stored) == 1) {
#pragma unroll
    for (float& value : latent) value = scale.divide(value);
    rope[0] = scale.divide(rope[0]), rope[1] = scale.divide(rope[1]);
  }
  auto stored_latent = Share<Stored, kWarp>::round(latent);
  auto stored_rope = Packed<Stored, 4>::round(rope);

  // The latents are the values too, so as in `quarantine` only the rest of the key may hold NaN.
  auto& [low, high] = stored_latent.groups;
  if (__any_sync(kAllLanes, !low.finite() | !high.finite() | !stored_rope.finite() | !args.in_range(position)))
    stored_rope.fill_with_nan(), low.clear(), high.clear();
  stored_latent.store(row);
  if constexpr (sizeof(Stored) == 1) {
    reinterpret_cast<u16*>(row + kLatent)[lane_id()] = stored_rope.words[0];
  } else {
    reinterpret_cast<u32*>(row + kLatent)[lane_id()] = stored_rope.words[0];
  }
}

}  // namespace rtkernels::kv
