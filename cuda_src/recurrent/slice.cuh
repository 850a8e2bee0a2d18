// The recurrence of Gated DeltaNet, KDA and Mamba-2, for a block's rows of one head's S [V, K]. A token does
//
//   S *= exp(g);   u = beta (v - delta S k);   S += u k';   out = scale S q
//
// The rows of S never meet, so a *team* of eight lanes keeps a few in registers, and takes one token after another. The
// output is worked out from the S before, as scale (S q + u k'q), so a token that nothing follows needn't move S.
// Every product is spelt out, as the compiler might otherwise fuse them differently in each kernel.
#pragma once

#include "../layers/piece.cuh"
#include "requests.cuh"

namespace rtkernels::recurrent {

using layers::kPiece, layers::Packed, layers::Piece;

constexpr int kLanes = 8;  // in a team
constexpr float kNormEps = 1e-6f;

template <class T>
struct Recurrence {
  Array<const T> q, k, v;
  Array<const float> g, beta;
  Array<float> state;
  Array<T> out;
  Array<const int> parents, first_child;
  Array<const u32> mask;
  Requests requests;
  int heads, group, key_size, value_size, channel_decay, delta, normalize;
  float scale;
};

// A token to take.
struct Visit {
  int node;
  bool moves;
};

// A thread has kRows rows, and of each a piece in every round of 64 channels.
template <class T, int kRounds, int kRows, int kThreads>
class Slice {
  static constexpr int kChannels = kRounds * kPiece, kTeams = kThreads / kLanes;

  // A team's lanes are four apart, as neighbouring lanes that read the same from shared memory read it at once.
  __device__ static int team() { return warp_id() * 4 + lane_id() % 4; }
  __device__ static int member() { return lane_id() / 4; }
  __device__ static int piece(int round) { return round * kLanes + member(); }

  // A number for each channel, in shared memory.
  struct Vector {
    Packed<float, 4> fours[kChannels / 4][kLanes];

    __device__ void put(const float (&mine)[kChannels]) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) fours[c / 4][member()].words[c % 4] = __float_as_uint(mine[c]);
    }

    __device__ void get(float (&mine)[kChannels]) const {
#pragma unroll
      for (int c = 0; c < kChannels; c += 4) Packed<float, 4>::load(fours[c / 4], member()).unpack(mine + c);
    }
  };

  // All of a token that doesn't depend on S. The norms of k and q are in the factors.
  struct alignas(16) Factors {
    float decay, recall, gain, q_gain, overlap;
    Visit visit;
  };

  struct Token {
    Vector k, q, decays;
    Packed<float, kRows> v[kTeams];
    Factors factors;
  };

  const Recurrence<T>& args;
  const int request, head, first_row, row;
  float s[kRows][kChannels];

 public:
  using Stage = Token[kTeams];

  __device__ explicit Slice(const Recurrence<T>& args)
      : args(args),
        request(blockIdx.z),
        head(blockIdx.x % args.heads),
        first_row(blockIdx.x / args.heads * kTeams * kRows),
        row(first_row + team() * kRows) {}

  // The slot that it reads may be stale.
  __device__ void prefetch() const {
    const u32 slot = args.requests.slots.peek(request, 0);  // lint: allow
    if (slot < args.requests.slot_count) {
      each_piece(slot, [&](const float* stored, float*) { layers::prefetch_to_l2(stored); });
    }
  }

  __device__ void load(i64 slot) {
#pragma unroll
    for (int i = 0; i < kRows * kChannels; ++i) s[i / kChannels][i % kChannels] = 0;
    each_piece(slot, [&](const float* stored, float* held) { Packed<float, kPiece>::load(stored, 0).unpack(held); });
  }

  __device__ void store(i64 slot) const {
    each_piece(slot, [&](float* stored, const float* held) {
      Packed<float, kPiece> values;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) values.words[i] = __float_as_uint(held[i]);
      values.store(stored, 0);
    });
  }

  // By the whole block, for `visit(0)` to `visit(count - 1)`. They get outputs if there is a q. Each team prepares one
  // token, and then all take those in turn.
  template <class Find>
  __device__ void walk(Stage& stage, int count, Find visit) {
#pragma unroll 1
    for (int first = 0; first < count; first += kTeams) {
      if (first > 0) __syncthreads();
      if (first + 4 * warp_id() < count) prepare(stage[team()], visit(min(first + team(), count - 1)));
      __syncthreads();
      const int ready = min(count - first, kTeams);
      if (args.q.data) {
        args.channel_decay ? take<true, true>(stage, ready) : take<false, true>(stage, ready);
      } else {
        args.channel_decay ? take<true, false>(stage, ready) : take<false, false>(stage, ready);
      }
    }
  }

  __device__ void write_zeros(int node) const {
    const float zeros[kRows] = {};
    write(node, zeros);
  }

 private:
  __device__ bool has(int round) const { return piece(round) * kPiece < args.key_size; }

  template <class Work>
  __device__ void each_piece(i64 slot, Work work) const {
    float* stored = args.state.at(slot, head, row) + member() * kPiece;
#pragma unroll
    for (int r = 0; r < kRows; ++r, stored += args.state.stride[2]) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if (row < args.value_size && has(round))
          work(stored + round * kLanes * kPiece, const_cast<float*>(s[r]) + round * kPiece);
      }
    }
  }

  __device__ static float dot(const float* a, const float* b) {
    float even = 0, odd = 0;
#pragma unroll
    for (int c = 0; c < kChannels; c += 2) even = fmaf(a[c], b[c], even), odd = fmaf(a[c + 1], b[c + 1], odd);
    float sum = even + odd;
#pragma unroll
    for (int step = kWarp / kLanes; step < kWarp; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    return sum;
  }

  __device__ void prepare(Token& token, Visit visit) const {
    const u32 node = visit.node, key_head = u32(head) / args.group;
    const float* g = args.g.at(request, node, head);
    const float decay = expf(*g), beta = args.beta.at(request, node)[head];
    Piece<T> pieces[2][kRounds] = {};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (has(round)) pieces[0][round] = Piece<T>::load(args.k.at(request, node, key_head), piece(round));
      if (has(round) && args.q.data)
        pieces[1][round] = Piece<T>::load(args.q.at(request, node, key_head), piece(round));
    }
    constexpr int kValues = kTeams * kRows / kLanes;
    Packed<T, kValues> v = {};
    if (const int mine = first_row + member() * kValues; mine < args.value_size)
      v = v.load(args.v.at(request, node, head) + mine, 0);

    float k[kChannels], q[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      k[c] = pieces[0][c / kPiece][c % kPiece], q[c] = pieces[1][c / kPiece][c % kPiece];
    token.k.put(k), token.q.put(q);
    v.unpack(reinterpret_cast<float*>(token.v) + member() * kValues);
    const float k_norm = args.normalize ? rsqrtf(dot(k, k) + kNormEps) : 1, overlap = dot(k, q);
    const float q_norm = args.normalize ? rsqrtf(dot(q, q) + kNormEps) : 1,
                shared_decay = args.channel_decay ? 1 : decay;
    const float recall = args.delta ? __fmul_rn(shared_decay, k_norm) : 0;
    if (member() == 0)
      token.factors = {shared_decay, recall, __fmul_rn(beta, k_norm), __fmul_rn(args.scale, q_norm), overlap, visit};
    if (!args.channel_decay) return;
    float decays[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      decays[c] = has(c / kPiece) ? expf(g[piece(c / kPiece) * kPiece + c % kPiece]) : 0;
    token.decays.put(decays);
  }

  template <bool kChannelDecay, bool kOutputs>
  __device__ void take(const Stage& stage, int count) {
#pragma unroll 1
    for (const Token* token = stage; token < stage + count; ++token) {
      const Factors factors = token->factors;
      const Packed<float, kRows> v = token->v[team()];
      float k[kChannels], decays[kChannels], recalled[kChannels], q[kChannels], u[kRows], out[kRows];
      token->k.get(k);
      if (kChannelDecay) token->decays.get(decays);
      if (kOutputs) token->q.get(q);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        recalled[c] = kChannelDecay ? __fmul_rn(k[c], decays[c]) : k[c];
        if (kChannelDecay && kOutputs) q[c] = __fmul_rn(q[c], decays[c]);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) u[r] = __fmul_rn(fmaf(-factors.recall, dot(s[r], recalled), v[r]), factors.gain);
      if constexpr (kOutputs) {
#pragma unroll
        for (int r = 0; r < kRows; ++r)
          out[r] = __fmul_rn(fmaf(u[r], factors.overlap, __fmul_rn(dot(s[r], q), factors.decay)), factors.q_gain);
        write(factors.visit.node, out);
        if (!factors.visit.moves) continue;
      }
#pragma unroll
      for (int i = 0; i < kRows * kChannels; ++i) {
        const int r = i / kChannels, c = i % kChannels;
        s[r][c] = fmaf(u[r], k[c], __fmul_rn(s[r][c], kChannelDecay ? decays[c] : factors.decay));
      }
    }
  }

  __device__ void write(u32 node, const float* values) const {
    const auto rounded = Packed<T, kRows>::round(values);
    T* to = pinned(args.out.at(request, node, head) + row);
    if (row < args.value_size && member() == 0) rounded.store(to, 0);
  }
};

}  // namespace rtkernels::recurrent
