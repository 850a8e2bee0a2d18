// rope_store_kv: all between the QKV projection and attention. RMSNorm on each head of q and k, RoPE, and the store.
//
//   in      for tokens [gridDim.z, gridDim.x]: q [..., heads, 8 pieces]; k, v [..., kv_heads, 8 pieces]; positions and
//           slots [...]. cos_sin [max_position, width]; q_weight, k_weight [8 pieces], each null for no norm
//           With no KV heads and no pages, only q is touched
//   out     out, like q, which it may be; k_cache, v_cache [pages, page_size, kv_heads, 8 pieces] of T or e4m3
//   launch  a team of 2^team_bits >= pieces / kHeld lanes for each head of q and of k: gridDim.y blocks of kThreads a
//           token. Only a head of 512 has two pieces for each lane, and it is rotated whole, in halves
//   bad     a token whose slot is out of range isn't stored. One whose position is gets zeros for q and v, NaN for k.
//           Infinities and NaNs in v and the rotated k are stored as by store_kv: as zeros in v and NaN in k
//   PDL     touches no global memory before its wait
//
// Every team does the same work, so a warp may mix queries and keys. A key's team also carries its value.
#pragma once

#include <rtkernels/pdl.cuh>

#include "../kv/pages.cuh"
#include "rope.cuh"

namespace rtkernels::layers {

template <class T, class Stored>
struct RopeStoreKv {
  Array<const T> q, k, v;
  Array<T> out;
  Indices positions, slots;
  Array<const float> cos_sin;
  Array<const T> q_weight, k_weight;
  Array<Stored> k_cache, v_cache;
  i64 pages;
  u32 max_position, heads, kv_heads, pieces;
  int team_bits, page_bits;
  float inverse_width, eps;
  Weighting weighting;
  kv::Scale k_scale, v_scale;
  Pairing pairing;
};

template <class T, class Stored, bool kByPieces, int kHeld, int kThreads>
__global__ void __launch_bounds__(kThreads) rope_store_kv(const __grid_constant__ RopeStoreKv<T, Stored> args) {
  // Find this thread's piece. Threads with none stay, as they take part in the shuffles.
  const u32 outer = blockIdx.z, token = blockIdx.x, thread = blockIdx.y * kThreads + threadIdx.x;
  const u32 head = thread >> args.team_bits, member = thread - (head << args.team_bits), kv_head = head - args.heads;
  const bool is_query = head < args.heads && member < args.pieces;
  const bool is_key = kv_head < args.kv_heads && member < args.pieces;
  const T* source = pinned(is_key ? args.k.at(outer, token, kv_head) : args.q.at(outer, token, head));
  const T* v = pinned(args.v.at(outer, token, kv_head));
  const T* weights = is_key ? args.k_weight.data : is_query ? args.q_weight.data : nullptr;
  const kv::IndexRow positions(args.positions, outer, args.positions.stride[1]);
  const kv::IndexRow slots(args.slots, outer, args.slots.stride[1]);
  pdl_wait();

  // Start the loads. Only the angles wait for another: the position.
  Piece<T> piece[kHeld] = {}, value[kHeld] = {}, weight[kHeld] = {};
#pragma unroll
  for (int i = 0, at = member; i < kHeld; ++i, at += kWarp) {
    if (is_query || is_key) piece[i] = Piece<T>::load(source, at);
    if (is_key) value[i] = Piece<T>::load(v, at);
    if (weights) weight[i] = Piece<T>::load(weights, at);
  }
  pdl_trigger();  // here, it keeps the assembler from putting those loads after the first use of the position
  const i64 position = positions.load_if(true, token), slot = slots.load_if(is_key, token);
  const bool placed = u64(position) < args.max_position;
  const Rope<kByPieces> rope(args.pairing, member, args.cos_sin.at(u32(position)), placed);

  // While the angles are on their way, find where the results go, and take the norm.
  const kv::Place place = kv::Place::of_slot(slot, args.page_bits);
  T* out = pinned(args.out.at(outer, token, head));
  u8* k_row = pinned(reinterpret_cast<u8*>(args.k_cache.at(place.page, u32(place.offset), kv_head)));
  u8* v_row = pinned(reinterpret_cast<u8*>(args.v_cache.at(place.page, u32(place.offset), kv_head)));
  if (args.q_weight.data || args.k_weight.data) {
    const float mine =
        kHeld == 1 ? sum_of_squares(piece[0]) : sum_of_squares(piece[0]) + sum_of_squares(piece[kHeld - 1]);
    const float inverse_rms = rsqrtf(sum_over_team(mine, args.team_bits) * args.inverse_width + args.eps);
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      if (weights) piece[i] = normalize(piece[i], inverse_rms, weight[i], args.weighting);
  }
  if constexpr (kHeld == 1) {
    piece[0] = rope.apply(piece[0]);
  } else {
    rope.apply(piece[0], piece[1]);
  }

#pragma unroll
  for (int i = 0, at = member; i < kHeld; ++i, at += kWarp) {
    if (!placed) piece[i].clear(), value[i].clear();
    if (is_query) piece[i].store(out, at);
    if (place.within(args.pages)) {
      auto stored_key = kv::to_cache<Stored>(piece[i], args.k_scale);
      auto stored_value = kv::to_cache<Stored>(value[i], args.v_scale);
      if (!placed) stored_key.fill_with_nan();
      kv::quarantine(stored_key, stored_value);
      stored_key.store(k_row, at), stored_value.store(v_row, at);
    }
  }
}

}  // namespace rtkernels::layers
