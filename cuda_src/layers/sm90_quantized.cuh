// What sm90_linear needs for quantised weights: a copy of x that suits them, and a quicker way with 8 bits.
//
// A wgmma reads x from shared memory as it lies, so the copy is in the order of quantized.cuh. For 8 bits it is also
// in fp16, to which one instruction widens two weights. Each share of a token is first scaled so that its largest value
// just fits. That is exact for values down to 2^-32 of it.
//
//   in      x [tokens, 8 pieces]
//   out     [tokens, whole steps], ending in zeros; for 8 bits also `units` [tokens, shares], what a 1 stands for
//   launch  4 bits: (tokens, any) blocks, with a thread for each piece of the output. 8 bits: (tokens, shares)
//   PDL     triggers before its wait. Only sm90_linear follows it, which lets nothing else start before its own wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "quantized.cuh"
#include "sm90_shares.cuh"

namespace rtkernels::layers {

// The copy is written a piece at a time. This is the piece of x that its `index`th needs.
template <int kBits>
__device__ uint4 piece_for(const u16* x, int pieces, int index) {
  constexpr int kPieces = Format<kBits>::kStep / kPiece;  // in a step
  const int piece = index / kPieces * kPieces + index % 4 * kPieces / 4 + index % kPieces / 4;
  return piece < pieces ? reinterpret_cast<const uint4*>(x)[piece] : uint4{};
}

__device__ inline void put_piece(u16* out, int index, uint4 pairs) {
  u32* to = reinterpret_cast<u32*>(out) + index / 4 * 16 + index % 4;
  to[0] = pairs.x, to[4] = pairs.y, to[8] = pairs.z, to[12] = pairs.w;
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads) sm90_copy_for_int4(Array<const u16> x, Array<u16> out, int pieces) {
  constexpr int kPieces = Format<4>::kStep / kPiece;
  const int index = blockIdx.y * kThreads + threadIdx.x;
  pdl_trigger();  // lint: allow
  pdl_wait();
  if (index / kPieces * kPieces < pieces)
    put_piece(out.at(blockIdx.x), index, as_octet<4>(piece_for<4>(x.at(blockIdx.x), pieces, index)));
}

// With more registers, it would keep the blocks of sm90_linear from starting beside it.
template <class T, int kThreads, int kSharedBytes>
__global__ void __launch_bounds__(kThreads, 2048 / kThreads)
    sm90_copy_for_fp8(Array<const u16> x, Array<u16> out, int pieces, Array<float> units) {
  constexpr int kPieces = Format<8>::kStep / kPiece, kHeld = 4;
  auto& partial = shared_memory<u32[kThreads / kWarp], kSharedBytes>();
  const auto start_of = [&](u32 share) { return first_step<kPieces>(pieces, share, gridDim.y) * kPieces; };
  const int begin = start_of(blockIdx.y), end = start_of(blockIdx.y + 1);
  uint4 held[kHeld];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      held[i] = piece_for<8>(x.at(blockIdx.x), min(pieces, end), first + i * kThreads + threadIdx.x);
  };
  pdl_trigger();  // lint: allow
  pdl_wait();

  // 1. Find the largest value. Most shares fit the registers, and the rest are read again on the way back.
  float largest = 0;
  int first = begin;
#pragma unroll 1
  for (;; first += kHeld * kThreads) {
    load(first);
#pragma unroll
    for (int i = 0; i < kHeld * kPiece; ++i)
      largest = fmaxf(largest, fabsf(reinterpret_cast<const Piece<T>&>(held[i / kPiece])[i % kPiece]));
    if (first + kHeld * kThreads >= end) break;
  }
  const u32 bits = ~block_min<kThreads / kWarp>(~__float_as_uint(largest), partial);
  const u32 exponent = max(bits >> 23, 16u) - 15;  // the unit's, with its bias
  if (threadIdx.x == 0) units.at(blockIdx.x)[blockIdx.y] = __uint_as_float(exponent << 23);

  // 2. Scale and store.
  const float gain = __uint_as_float(254 - exponent << 23);
  const auto scaled = [&](u32 pair) { return fp16::pack(T::low(pair) * gain, T::high(pair) * gain); };
#pragma unroll 1
  for (;; load(first -= kHeld * kThreads)) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const auto [a, b, c, d] = held[i];
      if (const int index = first + i * kThreads + threadIdx.x; index < end)
        put_piece(out.at(blockIdx.x), index, {scaled(a), scaled(b), scaled(c), scaled(d)});
    }
    if (first == begin) return;
  }
}

// Weights of 8 bits are multiplied as they are, and a step's sums are scaled. So a group is at least a step long.
template <class T>
class Dequantizer<T, Format<8>, 2> : public Scales<Format<8>, 1, true> {
 public:
  float scale[2];  // of the step that has begun, by row

  __device__ void begin(const Quantization& format, int k) {
#pragma unroll
    for (int half = 0; half < 2; ++half) scale[half] = as_float<T>(format, half) * fp8::kWidenedUnit;
    fetch(format, k + Format<8>::kStep);
  }

  __device__ void widen(u32 (&a)[2][4], const Piece<T> (&pieces)[2][2], int octet) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int product = i / 2, half = i % 2;
      const uint2 four = fp8::widen(pieces[half][octet / 2].words[octet % 2 * 2 + product]);
      a[product][half] = four.x, a[product][half + 2] = four.y;
    }
  }
};

}  // namespace rtkernels::layers
