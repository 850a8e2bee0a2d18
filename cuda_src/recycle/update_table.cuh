// update_table_from_tree and update_table_from_text: fold the target's predictions into the recycling table.
//
//   in      texts [B, max_length]; lengths [B]; log_probs and token_ids [B, n, K], descending, of which 8 are read;
//           temperature [B]; and a tree's tokens, parents and sizes, or the text position of each request's first row
//   in out  table [8, slots, 8]
//   launch  a grid of (shards, 8 kinds) blocks of kRound threads, kSharedBytes of shared memory
//   order   row i of request b is number i * B + b, and rows are learned in rounds of kRound. In a round, a slot goes
//   to
//           the context of its first row, and takes in that context's first kMaxRows rows.
//   bad     a row teaches nothing if its request's length is outside the text or its first log-prob isn't finite.
//           A NaN candidate, or a token that doesn't fit the table, is left out. A wrong parent counts as the root.
//   PDL     touches no global memory before its wait
//
// Every block hashes all the rows, and keeps those whose slots are in its shard. So no two blocks touch one entry, and
// the result needs no global atomics and doesn't depend on the number of shards.
#pragma once

#include <rtkernels/pdl.cuh>

#include "table.cuh"

namespace rtkernels::recycle {

constexpr int kRound = 1024, kMaxRows = 15;
constexpr u32 kFollowerShare = 3327;       // of a text row's probability, for the token that did follow
constexpr float kLeastTemperature = 0.5f;  // a greedy target's runners-up are still worth drafting in other contexts

// What both kernels learn from.
struct Predictions {
  Indices texts, lengths;
  Array<float> log_probs;
  Indices token_ids;
  Array<float> temperatures;  // null where `temperature` serves all requests
  float temperature;
  int batch, max_length, rows, candidates;

  __device__ u32 token_at(int request, i64 at) const { return at >= 0 ? u32(texts(request, at)) : ~0u; }
};

// Rows that are the nodes of trees.
struct TreeRows {
  static constexpr bool kHasFollower = false;
  Indices tokens, parents, sizes;

  // False for a row that isn't in use.
  __device__ bool find_history(const Predictions& in, int request, int node, int length, History& history) const {
    if (node >= sizes(request)) return false;
#pragma unroll
    for (int k = 0; k < kHistory; ++k) {
      history.tokens[k] = node > 0 ? u32(tokens(request, node)) : in.token_at(request, length--);
      const i64 parent = parents(request, node);
      node = 0 <= parent && parent < node ? parent : 0;
    }
    return true;
  }
};

// Rows that are consecutive positions of the text.
struct TextRows {
  static constexpr bool kHasFollower = true;
  Indices starts;

  __device__ bool find_history(const Predictions& in, int request, int row, int length, History& history) const {
    const i64 start = starts(request);
    if (start < -row || start >= length - row) return false;
#pragma unroll
    for (int k = 0; k < kHistory; ++k) history.tokens[k] = in.token_at(request, start + row - k);
    return true;
  }

  __device__ u32 follower(const Predictions& in, int request, int row) const {
    return in.token_at(request, starts(request) + row + 1);
  }
};

struct Candidate {
  u32 token, probability;
};

// Eight lanes turn a row into a distribution at its request's temperature. A `number` of -1 is no row.
template <class Rows>
__device__ Candidate read_row(const Predictions& in, const Rows& rows, int number) {
  const int request = max(number, 0) % in.batch, row = max(number, 0) / in.batch, k = lane_id() % kEntryWords;
  const bool is_follower = Rows::kHasFollower && k == kEntryWords - 1;
  i64 token = -1;
  u32 weight = 0;
  if (number >= 0 && k < in.candidates && !is_follower) {
    const float* log_probs = in.log_probs.at(request, row);
    const float temperature = in.temperatures.data ? *in.temperatures.at(request) : in.temperature;
    token = in.token_ids(request, row, k);

    // The softmax's exponential, in 16 straight steps to each halving: NumPy gets the very same bits.
    const float steps_a_nat = __fdiv_rn(23.083f, fmaxf(temperature, kLeastTemperature));
    const float below_first = __fmul_rn(log_probs[0] - log_probs[k], steps_a_nat);
    if (below_first < 256 && fits_table(token)) {
      const int steps = fmaxf(below_first, 0);
      weight = (32 - steps % 16) << 11 >> steps / 16;
    }
  }
  u32 total = weight;
#pragma unroll
  for (int step = 1; step < kEntryWords; step *= 2) total += __shfl_xor_sync(kAllLanes, total, step);

  if constexpr (Rows::kHasFollower) {
    if (number < 0 || !is_follower) return {u32(token), weight * (kCertain - kFollowerShare) / max(total, 1u)};
    const u32 follower = rows.follower(in, request, row);
    return {follower, fits_table(follower) ? kFollowerShare : 0};
  }
  return {u32(token), weight * kCertain / max(total, 1u)};
}

struct Shard {
  static constexpr int kWarps = kRound / kWarp;

  Key keys[kRound];  // of this round's rows that fall in the shard, in order
  int numbers[kRound];
  int count, warp_totals[kWarps];
  int members[kWarps][kMaxRows];
  Tally<256> tallies[kWarps];

  // One warp lists the rows with row i's context in `members`, and returns how many. If an earlier row has the same
  // slot, the entry is another warp's to update, and it returns 0.
  __device__ int gather(int i) {
    const Key key = keys[i];
    int found = 0;
    for (int first = 0; first < count && found < kMaxRows; first += kWarp) {
      const int other = first + lane_id();
      const bool same_slot = other < count && keys[other].slot == key.slot;
      if (__any_sync(kAllLanes, same_slot && other < i)) return 0;
      const bool same = same_slot && keys[other].tag == key.tag;
      const u32 lanes = __ballot_sync(kAllLanes, same);
      const int place = found + __popc(lanes & ((1u << lane_id()) - 1));
      if (same && place < kMaxRows) members[warp_id()][place] = numbers[other];
      found += __popc(lanes);
    }
    __syncwarp();
    return min(found, kMaxRows);
  }

  // One warp replaces an entry with the mean of itself and the gathered rows, cut to its likeliest tokens.
  template <class Rows>
  __device__ void merge(u32* entry, const Key& key, const Kind& kind, const Predictions& in, const Rows& rows,
                        int found) {
    constexpr int kPasses = (1 + kMaxRows) / kEntriesAWarp;
    auto& tally = tallies[warp_id()];
    const u32 old = entry[lane_id() % kEntryWords];

    // Eight lanes read each row. The first eight of the first pass stand for the old entry.
    Candidate mine[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kEntriesAWarp > found) break;
      const int member = pass * kEntriesAWarp + lane_id() / kEntryWords - 1;
      mine[pass] = read_row(in, rows, 0 <= member && member < found ? members[warp_id()][member] : -1);
    }
    const u32 seen = seen_by(__shfl_sync(kAllLanes, old, 0), key), remembered = min(seen, kind.memory);
    if (0 < lane_id() && lane_id() < kEntryWords) mine[0] = {old & kTokenMask, remembered * (old >> kTokenBits)};

    // Sum by token. One lane for each token then holds its word of the new entry.
    int held[kPasses];
    u32 words[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) held[pass] = tally.vote(mine[pass].token, mine[pass].probability);
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const u32 probability = min(tally.take(held[pass]) / (remembered + found), kCertain);
      words[pass] = probability > 0 ? probability << kTokenBits | mine[pass].token : 0;
    }

    // Words sort as their probabilities do, so lane k takes the k-th greatest.
    u32 result = key.tag << 8 | min(seen + found, kMaxSeen);
#pragma unroll
    for (int k = 1; k < kEntryWords; ++k) {
      u32 greatest = 0;
#pragma unroll
      for (const u32 word : words) greatest = max(greatest, word);
      greatest = __reduce_max_sync(kAllLanes, greatest);
#pragma unroll
      for (u32& word : words) word = word == greatest ? 0 : word;
      if (lane_id() == k) result = greatest;
    }
    if (lane_id() < kEntryWords) entry[lane_id()] = result;
    __syncwarp();
  }
};

template <class Rows, int kSharedBytes>
__global__ void __launch_bounds__(kRound, 1) update_table(Array<u32> table, const __grid_constant__ Predictions in,
                                                       const __grid_constant__ Rows rows, int slots) {
  auto& shard = shared_memory<Shard, kSharedBytes>();
  const Kind kind = kKindTable[blockIdx.y];
  shard.tallies[warp_id()].clear();
  pdl_wait();
  pdl_trigger();

  for (int first = 0; first < in.batch * in.rows; first += kRound) {
    // A thread for each row finds its context's slot.
    const int number = first + threadIdx.x, request = number % in.batch, row = number / in.batch;
    Key key = {};
    bool ours = false;
    if (row < in.rows) {
      const i64 length = in.lengths(request);
      const float first_log_prob = *in.log_probs.at(request, row);
      History history;
      if (0 <= length && length < in.max_length && rows.find_history(in, request, row, length, history)) {
        key = key_of(history, kind, slots);
        ours = key.slot % gridDim.x == blockIdx.x && fabsf(first_log_prob) < infinity();
      }
    }

    // List this shard's rows, keeping their order.
    const int place = block_exclusive_sum(ours, shard.warp_totals);
    if (ours) shard.keys[place] = key, shard.numbers[place] = number;
    if (threadIdx.x == kRound - 1) shard.count = place + ours;
    __syncthreads();

    // The warp that gets a slot's first row updates it. The next round's first barrier waits for that.
    for (int i = warp_id(); i < shard.count; i += Shard::kWarps) {
      if (const int found = shard.gather(i))
        shard.merge(table.at(blockIdx.y, shard.keys[i].slot), shard.keys[i], kind, in, rows, found);
    }
  }
}

}  // namespace rtkernels::recycle
