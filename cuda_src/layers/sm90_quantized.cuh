// What sm90_linear needs for quantised weights: a copy of x that suits them, and a quicker way with 8 bits.
//
// A wgmma reads x from shared memory as it lies, so the copy is in the order of quantized.cuh. For 8 bits it is also
// in fp16, to which one instruction widens two weights. Each token is first scaled so that its largest value just fits.
// That is exact for values down to 2^-32 of it.
//
//   in      x [tokens, 8 pieces]
//   out     [tokens, whole steps], ending in zeros; for 8 bits also `units` [tokens], what a 1 stands for
//   launch  4 bits: (tokens, any) blocks, with a thread for each piece of the output. 8 bits: a block for each token
//   PDL     triggers before its wait. Only sm90_linear follows it, which lets nothing else start before its own wait
#pragma once

#include <rtkernels/pdl.cuh>

#include "quantized.cuh"

namespace rtkernels::layers {

// Fills the `index`th place of a token's copy. `convert` is applied to the piece of x that belongs there.
template <int kBits, class Convert>
__device__ void place_piece(const u16* x, u16* out, int pieces, int index, Convert convert) {
  constexpr int kPieces = Format<kBits>::kStep / kPiece;  // in a step
  const int step = index / kPieces * kPieces, lane = index % 4, octet = index % kPieces / 4;
  const int piece = step + lane * kPieces / 4 + octet;
  if (step >= pieces) return;
  const uint4 pairs = convert(piece < pieces ? reinterpret_cast<const uint4*>(x)[piece] : uint4{});
  u32* to = reinterpret_cast<u32*>(out) + 4 * (step + 4 * octet) + lane;
  to[0] = pairs.x, to[4] = pairs.y, to[8] = pairs.z, to[12] = pairs.w;
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads) sm90_copy_for_int4(Array<const u16> x, Array<u16> out, int pieces) {
  pdl_trigger();  // lint: allow
  pdl_wait();
  place_piece<4>(x.at(blockIdx.x), out.at(blockIdx.x), pieces, blockIdx.y * kThreads + threadIdx.x,
                 [](uint4 piece) { return as_octet<4>(piece); });
}

template <class T, int kThreads, int kSharedBytes>
__global__ void __launch_bounds__(kThreads)
    sm90_copy_for_fp8(Array<const u16> x, Array<u16> out, int pieces, Array<float> units) {
  auto& partial = shared_memory<u32[kThreads / kWarp], kSharedBytes>();
  const u16* row = x.at(blockIdx.x);
  pdl_trigger();  // lint: allow
  pdl_wait();

  float largest = 0;
#pragma unroll 3
  for (int i = threadIdx.x; i < pieces; i += kThreads) {
    const Piece<T> piece = Piece<T>::load(row + i * kPiece, 0);
#pragma unroll
    for (int j = 0; j < kPiece; ++j) largest = fmaxf(largest, fabsf(piece[j]));
  }
  const u32 bits = ~block_min<kThreads / kWarp>(~__float_as_uint(largest), partial);
  const u32 exponent = max(bits >> 23, 16u) - 15;  // the unit's, with its bias
  const float gain = __uint_as_float(254 - exponent << 23);
  if (threadIdx.x == 0) *units.at(blockIdx.x) = __uint_as_float(exponent << 23);

  const auto scaled = [&](u32 pair) { return fp16::pack(T::low(pair) * gain, T::high(pair) * gain); };
  block_for<kThreads>(0, pieces + Format<8>::kStep / kPiece, [&](int index) {
    place_piece<8>(row, out.at(blockIdx.x), pieces, index, [&](uint4 piece) {
      return uint4{scaled(piece.x), scaled(piece.y), scaled(piece.z), scaled(piece.w)};
    });
  });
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
