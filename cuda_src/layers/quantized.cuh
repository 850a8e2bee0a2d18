// Quantised weights, on their way from shared memory to the tensor cores.
//
//   8 bits  e4m3 values q. A weight is q * scale
//   4 bits  numbers q from 0 to 15, the first of two in a byte's low half. A weight is (q - zero point) * scale
//
// A weight is rounded to T, as in a dequantised copy of the model. Only a float32 scale in bfloat16 differs: it is
// taken to 16 bits, so a weight that is all but halfway between two numbers may get the other. sm90_quantized.cuh has a
// way with 8 bits that rounds no weight.
//
// Instructions set the pace here, so the terms of a sum go in the order that needs fewest. A *step* is 128 bytes of a
// row. Each of the row's four lanes takes two neighbouring pieces of it, and so needs no other lane's scales. Every 8
// of a lane's weights, an *octet*, make its part of two products. x has to follow that order.
#pragma once

#include "../common/fp8.cuh"
#include "linear.cuh"

namespace rtkernels::layers {

// The bits of a weight. Without zero points, 4 bits take fewer instructions.
template <int kWeightBits, bool kHasZeroPoints = false>
struct Format {
  static constexpr int kBits = kWeightBits, kStep = 1024 / kBits;  // of k
  static constexpr bool kZeroPoints = kHasZeroPoints;
};

// Four bits are made a number where they lie, as the end of a mantissa or the four bits before that. kBase has the
// other bits, and times 2^kGain, the last one is worth 2^-kRest. In bfloat16 the eighth bit is the exponent's. So the
// base is 0 there, from where subnormals and the first normals are evenly spaced.
template <class T>
struct Nibbles {
  static constexpr u32 kBase = 0x64006400;
  static constexpr int kGain = 0, kRest = 0;
  __device__ static constexpr u32 power(int exponent) { return 0x04000400u * (15 + exponent); }  // of 2, as a pair
};

template <>
struct Nibbles<bf16> {
  static constexpr u32 kBase = 0;
  static constexpr int kGain = 127, kRest = 6;
  __device__ static constexpr u32 power(int exponent) { return 0x00800080u * (127 + exponent); }
};

// For each array of W. The outer axes are (rows, experts), and a row has an item for each group of k.
struct Quantization {
  Array<const u16> scales[kParts];       // of T, or float32. One row serves 2^row_bits rows of W
  Array<const u32> zero_points[kParts];  // or null, for 8. One row serves 8 rows of W, 4 bits each
  int row_bits[kParts];
  int group_bits, last_group, is_float;  // a group is at least 32 long
};

// Eight values of x, as the `b` of an octet's two products. One mask takes out nibbles that are four apart.
template <int kBits>
__device__ uint4 as_octet(uint4 x) {
  if (kBits == 8) return x;
  return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
          __byte_perm(x.y, x.w, 0x7632)};
}

// A word's first two bytes, or its second two, each widened with its sign.
__device__ inline u32 signed_halves(u32 word, int second) {
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(second ? 0xb3a2 : 0x9180));
  return word;
#else
  return u16(static_cast<signed char>(word >> 16 * second)) |
         static_cast<signed char>(word >> 16 * second + 8) * 0x10000u;
#endif
}

// The scales of a warp's 16 rows of a tile, of which a lane has two. It needs kGroups of each in a step.
//
// Of a choice of two loads, the one not taken still waits for the other. So where registers are to spare, a float32
// scale comes `kInHalves`, and a 16-bit one twice.
template <class F, int kGroups, bool kInHalves = false>
class Scales {
  const u16* scales[2];
  const u32* zero_points[2];
  int first_k;

 protected:
  struct {
    u32 scale, zero_points, high_half;
  } coming[2][kGroups];

  template <class T>
  __device__ float as_float(const Quantization& format, int half) const {
    const auto& one = coming[half][0];
    return format.is_float ? __uint_as_float(one.high_half << 16 | one.scale) : T::low(one.scale);
  }

 public:
  static constexpr int kOctets = F::kStep / 64;  // in a piece

  // A row that doesn't exist borrows the scales of one that does.
  template <class T>
  __device__ void aim(const Linear<T>& args, const Quantization& format, Tile tile, int first_row, int expert,
                      int first_piece) {
    first_k = (lane_id() % 4 * 2 + first_piece) * 8 * kOctets;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const WeightRow row = tile.row(args, first_row + 8 * half + lane_id() / 4);
      scales[half] = pinned(format.scales[row.array].at(row.index >> format.row_bits[row.array], expert));
      if (F::kZeroPoints) zero_points[half] = pinned(format.zero_points[row.array].at(row.index / 8, expert));
    }
#pragma unroll 1
    for (u32 group = lane_id() % 4 * 16; group <= format.last_group; group += 4 * 16) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        prefetch_to_l2(scales[half] + (group << format.is_float));
        if (F::kZeroPoints) prefetch_to_l2(zero_points[half] + group);
      }
    }
  }

  // Starts the loads for the step that begins at k.
  __device__ void fetch(const Quantization& format, int k) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const u32 half = i % 2, group = min((k + first_k + i / 2 * 32) >> format.group_bits, format.last_group);
      const bool is_float = F::kBits == 8 && format.is_float;
      if constexpr (kInHalves) {
        const u16* scale = scales[half] + (group << format.is_float);
        coming[half][i / 2] = {*scale, 0, scale[format.is_float]};
        continue;
      }
      coming[half][i / 2] = {is_float ? reinterpret_cast<const u32*>(scales[half])[group] : scales[half][group],
                             F::kZeroPoints ? zero_points[half][group] : 0};
    }
  }
};

// Widens kPieces of a lane's pieces in each step, for both of its rows.
template <class T, class F, int kPieces>
class Dequantizer : public Scales<F, kPieces> {
  using Base = Scales<F, kPieces>;
  using Nibble = Nibbles<T>;

  // Conversions are slow. In bfloat16, and with no zero points, the bits are a tiny number as they are, and one
  // multiply-add gives a weight. Its factor would overflow, so all weights are made 2^kShrink times too small.
  static constexpr bool kFused = !F::kZeroPoints && Nibble::kBase == 0;
  static constexpr int kShrink = 40;
  static constexpr u32 kMinus = 0x80008000;

  struct {
    u32 common, parts[2];  // `widen` shows what they are
  } held[2][kPieces];

  bool has_nan[2] = {};  // by row. Fused, e4m3's NaN would pass for 480

 public:
  using Base::fetch, Base::kOctets;

  // Begins the step that was fetched, which is the one at k.
  __device__ void begin(const Quantization& format, int k) {
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      const u32 pair = __byte_perm(this->coming[i % 2][i / 2].scale, 0, 0x1010),
                zeros = this->coming[i % 2][i / 2].zero_points;
      auto& to = held[i % 2][i / 2];
      if constexpr (F::kBits == 8) {
        const float whole = this->template as_float<T>(format, i);
        const float factor = whole * (0x1p120f / (1ull << kShrink));
        to.common = __float_as_uint(whole * fp8::kWidenedUnit);
        to.parts[0] = T::pack(factor, factor);
        to.parts[1] = T::pack(factor - T::low(to.parts[0]), factor - T::low(to.parts[0]));
      } else if constexpr (kFused) {
        constexpr int kUnit = Nibble::kGain + Nibble::kRest - kShrink;
        to = {multiply_pairs<T>(pair, Nibble::power(3 - kShrink) | kMinus),
              {multiply_pairs<T>(pair, Nibble::power(kUnit)), multiply_pairs<T>(pair, Nibble::power(kUnit - 4))}};
      } else {
        const u32 zero = (F::kZeroPoints ? zeros >> lane_id() / 4 * 4 & 15 : 8) * 0x10001;
        to = {multiply_pairs<T>(pair, Nibble::power(Nibble::kRest)),
              {multiply_pairs<T>(zero | Nibble::kBase, Nibble::power(Nibble::kGain) | kMinus),
               multiply_pairs<T>(zero << 4 | Nibble::kBase, Nibble::power(Nibble::kGain - 4) | kMinus)}};
      }
    }
    fetch(format, k + F::kStep);
  }

  // The `a` of an octet's two products. `pieces` are by row, and `octet` counts on through them.
  __device__ void widen(u32 (&a)[2][4], const Piece<T> (&pieces)[2][kPieces], int octet) {
#pragma unroll
    for (int half = 0; F::kBits == 8 && kFused && octet % kOctets == 0 && half < 2; ++half)
      has_nan[half] |= !reinterpret_cast<const Packed<kv::e4m3, 16>&>(pieces[half][octet / kOctets]).finite();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int product = i / 4, second = i / 2 % 2, half = i % 2;
      const auto& factors = held[half][octet / kOctets];
      const u32* words = pieces[half][octet / kOctets].words;
      u32& weights = a[product][i % 4];
      if constexpr (F::kBits == 8 && kFused) {
        const u32 pair = signed_halves(words[octet % kOctets * 2 + product], second) << 4 & 0x87f087f0;
        weights = multiply_add_pairs<T>(pair, factors.parts[0], multiply_pairs<T>(pair, factors.parts[1]));
      } else if constexpr (F::kBits == 8) {
        const uint2 four = fp8::widen(words[octet % kOctets * 2 + product]);
        const u32 pair = second ? four.y : four.x;
        const float scale = __uint_as_float(factors.common);
        weights = T::pack(fp16::low(pair) * scale, fp16::high(pair) * scale);
      } else {
        const u32 pair = words[octet % kOctets] >> 8 * product & 0x000f000f << 4 * second | Nibble::kBase;
        const u32 own = factors.parts[second], gain = Nibble::power(Nibble::kGain - 4 * second);
        weights = kFused ? multiply_add_pairs<T>(pair, own, factors.common)
                         : multiply_pairs<T>(multiply_add_pairs<T>(pair, gain, own), factors.common);
      }
    }
  }

  // After the last step.
  template <int kCount>
  __device__ void end(float (&sums)[kCount]) const {
#pragma unroll
    for (int half = 0; kFused && half < 2; ++half) {
      const bool is_nan = F::kBits == 8 && __ballot_sync(kAllLanes, has_nan[half]) >> (lane_id() & -4) & 15;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        if (i / 2 % 2 == half) sums[i] *= is_nan ? infinity() * 0 : float(1ull << kShrink);
    }
  }
};

}  // namespace rtkernels::layers
