// store_kv: a grouped-query model's keys and values go into their slots, bit for bit.
//
//   in      k, v [gridDim.y, tokens, heads, 8 pieces] of any 16-bit type; slots [gridDim.y, tokens]
//   out     k_cache, v_cache [pages, page_size, heads, 8 pieces]
//   launch  a thread for each 16-byte piece of a key, and that of its value, in blocks of kThreads
//   bad     a token whose slot is out of range writes nothing
//   PDL     touches no global memory before its wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "pages.cuh"
#include "streaming.cuh"

namespace rtkernels::kv {

struct StoreKv {
  Array<const u16> k, v;
  Indices slots;
  Array<u16> k_cache, v_cache;
  i64 pages;
  u32 tokens, heads, pieces;
  int page_bits;
};

template <int kThreads>
__global__ void __launch_bounds__(kThreads) store_kv(const __grid_constant__ StoreKv args) {
  const u32 thread = blockIdx.x * kThreads + threadIdx.x, row = thread / args.pieces, piece = thread % args.pieces;
  const u32 token = row / args.heads, head = row % args.heads;
  const IndexRow slots(args.slots, blockIdx.y, args.slots.stride[1]);
  const u16 *k = pinned(args.k.at(blockIdx.y, token, head)), *v = pinned(args.v.at(blockIdx.y, token, head));
  pdl_wait();
  pdl_trigger();
  if (token >= args.tokens) return;

  const i64 slot = slots[token];
  const uint4 key = load_once<uint4>(k, piece), value = load_once<uint4>(v, piece);
  __syncwarp();  // or the assembler moves those two loads below the test, where they wait for the slot
  const Place place = Place::of_slot(slot, args.page_bits);
  if (!place.within(args.pages)) return;
  reinterpret_cast<uint4*>(args.k_cache.at(place.page, place.offset, head))[piece] = key;
  reinterpret_cast<uint4*>(args.v_cache.at(place.page, place.offset, head))[piece] = value;
}

}  // namespace rtkernels::kv
