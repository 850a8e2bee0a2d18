// What the kernels of `linear` share: their arguments, their tiles, and the way from float32 sums to the result.
//
//   W       is the rows of up to kParts arrays, one after another. A gated product has two halves, gate and up: both in
//           the first array, or if `paired`, in the first two. Each array has a bias with a value a row, or null
//           Rows of 8 or 4 bits, as in quantized.cuh, are moved as shorter rows of T
//   out     [tokens, features]: x W^T plus the bias, rounded; or activation(gate), rounded, times up
#pragma once

#include "activations.cuh"
#include "piece.cuh"

namespace rtkernels::layers {

constexpr int kParts = 4, kNotGated = -1;

template <class T>
struct Linear {
  int first_tile[kParts + 1];     // of each array, and the end of the last. Also that for one with no tiles of its own
  int first_feature[kParts + 1];  // of each array in `out`, and the end of the last
  int tokens, depth;
  int tile_features;  // a multiple of 8. A gated tile has as many rows of gate, and then of up
  int activation;
  int paired, constant;
  Array<T> out;
  Array<const T> bias[kParts];

  __device__ bool gated() const { return activation != kNotGated; }
  __device__ int features(int part) const { return first_feature[part + 1] - first_feature[part]; }

  // Those of an array or of the gate, or for `half` 1, those of up. Only if there are biases.
  __device__ const T* biases(int part, int half) const {
    return half == 0 ? bias[part].data : paired ? bias[1].data : bias[0].data + features(0);
  }
};

struct WeightRow {
  int array, index;  // a row that doesn't exist names its array's first
  bool exists;
};

// Some rows of W, for some tokens. The rows lie in one array, whose last tile may overhang it.
struct Tile {
  int part, feature;  // the array, and the first row within it
  int token, end;     // the first, and one past the last that it may have
  bool paired;

  // Where W is known to be one array, which spares many instructions.
  __device__ Tile(int feature, int token, int end) : part(0), feature(feature), token(token), end(end), paired(false) {}

  template <class T>
  __device__ Tile(const Linear<T>& args, int tile, int token = 0)
      : token(token), end(args.tokens), paired(args.paired) {
    part = 0, feature = tile * args.tile_features;
#pragma unroll
    for (int later = 1; later < kParts; ++later)
      if (tile >= args.first_tile[later]) part = later, feature = (tile - args.first_tile[later]) * args.tile_features;
  }

  template <class T>
  __device__ WeightRow row(const Linear<T>& args, int row) const {
    const bool up = args.gated() && row >= args.tile_features;
    const int within = row - up * args.tile_features, own = feature + within;
    const bool exists = within < args.tile_features && own < args.features(part);
    const int array = up && paired ? 1 : part, first = up && !paired ? args.features(0) : 0;
    return {array, exists ? first + own : 0, exists};
  }

  // Tiles that run at the same time should share their operands in L2. So the tokens go in bands, and all tiles of a
  // band that take the same rows are neighbours: W comes from DRAM once for each band.
  template <int kTokens, class T>
  __device__ static Tile numbered(const Linear<T>& args, u32 number, u32 token_tiles) {
    constexpr u32 kBand = 2048 / kTokens;
    const u32 in_band = kBand * args.first_tile[kParts], first = number / in_band * kBand, rest = number % in_band;
    const u32 height = min(kBand, token_tiles - first);
    return Tile(args, rest / height, (first + rest % height) * kTokens);
  }
};

template <class T>
using Quad = Packed<T, 4>;

template <class T, int kShares>
__device__ Quad<T> rounded_total(Quad<T> bias, const float4 (&shares)[kShares]) {
  float sum[4];
  bias.unpack(sum);
#pragma unroll
  for (const float4 share : shares) sum[0] += share.x, sum[1] += share.y, sum[2] += share.z, sum[3] += share.w;
  return Quad<T>::round(sum);
}

template <int kActivation, class T>
__device__ Quad<T> activated(Quad<T> gate) {
  float values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = activate<kActivation>(gate[i]);
  return Quad<T>::round(values);
}

template <class T>
__device__ Quad<T> gated(Quad<T> gate, Quad<T> up, int activation) {
  gate = activation == kSilu   ? activated<kSilu>(gate)
         : activation == kGelu ? activated<kGelu>(gate)
                               : activated<kGeluTanh>(gate);
  return {multiply_pairs<T>(gate.words[0], up.words[0]), multiply_pairs<T>(gate.words[1], up.words[1])};
}

// The column of a product that this lane's `i`th sum lies in.
__device__ inline int token_of_lane(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

// A tile's sums in shared memory, turned so that a token's features lie side by side.
template <int kTokens, int kRows>
struct alignas(16) Sums {
  float values[kTokens][kRows + 4];  // with that pitch, a warp's stores meet no bank twice

  // For this lane's `i`th sum, of a warp's 16 rows from `row` on and its tokens from `token` on.
  __device__ float& of_lane(int token, int row, int i) {
    return values[token + token_of_lane(i)][row + i / 2 % 2 * 8 + lane_id() / 4];
  }

  // By all threads of kBlocks blocks, of which this is number `block`, and which each hold a share of the sums.
  // `read(block, four)` gives what that one has in the place of `four`. A thread keeps to one quad of features, and
  // takes kBatch tokens at a time.
  template <int kThreads, int kBlocks, int kHalves, class T, class Read>
  __device__ void finish(const Linear<T>& args, Tile tile, int block, Read read) const {
    constexpr int kBatch = 4 / kHalves;
    const u32 quads = args.tile_features / 4, teams = kThreads / quads, team = threadIdx.x / quads;
    const int row = threadIdx.x % quads * 4, feature = tile.feature + row, stride = teams * kBlocks;
    const int start = args.first_feature[tile.part], tokens = min(tile.end - tile.token, kTokens);
    if (team >= teams || feature >= args.features(tile.part)) return;
    Quad<T> bias[kHalves] = {};
    if (args.bias[0].data) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) bias[half] = Quad<T>::load(args.biases(tile.part, half) + feature, 0);
    }

#pragma unroll 1
    for (int first = block * teams + team; first < tokens; first += kBatch * stride) {
      float4 shares[kBatch][kHalves][kBlocks] = {};
#pragma unroll
      for (int i = 0; i < kBatch * kHalves * kBlocks; ++i) {
        const int token = first + i / (kHalves * kBlocks) * stride, half = i / kBlocks % kHalves, rank = i % kBlocks;
        if (token >= tokens) continue;
        const auto& share = reinterpret_cast<const float4&>(values[token][half * args.tile_features + row]);
        shares[i / (kHalves * kBlocks)][half][rank] = read(rank, share);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * stride >= tokens) break;
        Quad<T> result = rounded_total(bias[0], shares[i][0]);
        if constexpr (kHalves == 2) result = gated(result, rounded_total(bias[1], shares[i][1]), args.activation);
        result.store(args.out.at(tile.token + first + i * stride) + start + feature, 0);
      }
    }
  }
};

}  // namespace rtkernels::layers
