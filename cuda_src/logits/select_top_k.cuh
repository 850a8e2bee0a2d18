// select_top_k: the second half of topk_log_probs.
//
//   in      logits [requests, middle, inner, vocab]; temperature; masses and maxima from summarize_tiles
//   out     log_probs, token_ids [requests, middle, inner, k], best first
//   launch  a block of kThreads for each row, kSharedBytes of shared memory; k <= vocab, k << group_shift <= kPacks
//   ties    go to the lower token id
//   bad     NaN counts as -inf
//   PDL     touches no global memory before its wait, and lets no kernel start before its stores
//
// Order the groups by their greatest logit, and equal ones by position. A token outside the first k groups has k
// better tokens, one in each of those. So only they are read again, however the row's values lie. Mostly few of their
// tokens reach the k-th group's maximum, and those are simply sorted. Where too many do, a second selection runs.
#pragma once

#include <rtkernels/pdl.cuh>

#include "radix_select.cuh"
#include "softmax.cuh"
#include "sort.cuh"

namespace rtkernels::logits {

// The tokens of the best groups, as packs numbered in the order of the row.
template <class T>
struct Candidates {
  Row<T> row;
  const int* groups;
  int group_shift, packs;

  __device__ int first_token(int pack) const {
    return row.origin() + ((groups[pack >> group_shift] << group_shift) + (pack & ((1 << group_shift) - 1))) * kPack;
  }
};

// Tokens among which are the best k. An entry is a key and then the candidate's index inverted: greater is better.
template <class T, int kThreads, int kPacks>
struct Shortlist {
  using Bits = typename Format<T>::Bits;
  using Entry = typename Format<T>::Wide;
  static_assert(kPacks * kPack < 1 << 16, "an index has to fit beside a 16-bit key");

  union {
    Pack<T> keys[kPacks];
    Entry spare[kPacks];
  };
  alignas(16) Entry entries[kPacks];
  RadixSelect<T, kThreads> selection;
  int count;

  __device__ static Entry entry(u32 key, int index) { return Entry(key) << Pack<T>::kBits | Bits(~index); }
  __device__ static float logit(Entry entry) { return logit_of<T>(entry >> Pack<T>::kBits); }
  __device__ static u32 index(Entry entry) { return Bits(~entry); }

  __device__ void clear() {
    selection.clear();
    block_for<kThreads>(0, sizeof(entries) / 16, [&](int i) { reinterpret_cast<uint4*>(entries)[i] = {}; });
    if (threadIdx.x == 0) count = 0;
  }

  // Lists the candidates that reach `least`, if there are at most `most`, and returns their number.
  __device__ int list_from(const Candidates<T>& candidates, float least, int most) {
    block_for<kThreads>(0, candidates.packs, [&](int pack) {
      const Pack<T> logits = candidates.row.load(candidates.first_token(pack));
      const u32 listed = mask_of([&](int i) { return logits.value(i) >= least; });
      if (listed == 0) return;
      int slot = atomicAdd(&count, __popc(listed));
      if (slot + __popc(listed) > most) return;
      for_each_bit(listed, [&](int i) { entries[slot++] = entry(key_of<T>(logits.pick(i)), pack * kPack + i); });
    });
    __syncthreads();
    return count;
  }

  // Lists exactly the best k.
  __device__ void list_best(const Candidates<T>& candidates, int k) {
    block_for<kThreads>(0, candidates.packs, [&](int pack) {
      const int first = candidates.first_token(pack);
      const Pack<T> logits = candidates.row.load(first);
      keys[pack] = Pack<T>::of([&](int i) { return candidates.row.has(first + i) ? key_of<T>(logits.bits(i)) : 0; });
    });
    if (warp_id() == 0) entries[((k - 1) & -kWarp) + lane_id()] = 0;
    __syncthreads();
    selection.run(keys, candidates.packs, k, [&](int slot, int index) {
      entries[slot] = entry(reinterpret_cast<const Bits*>(keys)[index], index);
    });
    __syncthreads();
  }

  // The best k or more, in order. `cut` is the least of the groups' maxima.
  __device__ const Entry* sorted(const Candidates<T>& candidates, float cut, int k) {
    const int most = min(2 * k + 384, kPacks);  // beyond this, selecting is cheaper than sorting
    int listed = list_from(candidates, fmaxf(cut, -kLargestFloat), most);
    if (listed < k || listed > most) list_best(candidates, listed = k);
    return sort_descending<kThreads, kPacks>(entries, spare, listed);
  }
};

template <class T, int kThreads, int kPacks, int kSharedBytes>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    select_top_k(Array<const T> logits, Axes axes, Temperature temperature, Array<const Mass> masses,
                 Array<const Pack<T>> maxima, int group_shift, Array<float> log_probs, Array<int> token_ids, int k) {
  using List = Shortlist<T, kThreads, kPacks>;
  struct Shared {
    RadixSelect<T, kThreads> selection;
    List shortlist;
    int groups[kPacks];
    Mass masses[kWarp];
    float log_sum;
  };
  auto& shared = shared_memory<Shared, kSharedBytes>();
  const Place place = axes.place(blockIdx.x);
  const int tiles = axes.tiles.divisor, group_packs = tiles * (kTile / kPack / kPack >> group_shift);
  const int groups = min(k, group_packs * kPack);
  const Candidates<T> candidates = {{place.in(logits), axes.vocab}, shared.groups, group_shift, groups << group_shift};
  shared.selection.clear();
  shared.shortlist.clear();
  if (warp_id() == 0) shared.masses[lane_id()] = Mass::none();
  __syncthreads();
  pdl_wait();

  // The denominator is summed by the last warps, as the first have the most other work.
  const Softmax softmax(temperature(place.request));
  if (const int from_end = threadIdx.x ^ (kThreads - kWarp); (from_end & -kWarp) < tiles) {
    const Mass mass = softmax.warp_sum(softmax.sum(masses.data + u64(blockIdx.x) * tiles, from_end, tiles, kThreads));
    if (lane_id() == 0) shared.masses[from_end / kWarp] = mass;
  }
  const u32 cut = shared.selection.run(pinned(maxima.data + u64(blockIdx.x) * group_packs), group_packs, groups,
                                       [&](int slot, int group) { shared.groups[slot] = group; });
  if (warp_id() == kThreads / kWarp - 1) {
    const float sum = softmax.warp_sum(shared.masses[lane_id()]).sum;
    if (lane_id() == 0) shared.log_sum = logf(sum);
  }
  __syncthreads();

  const auto* best = shared.shortlist.sorted(candidates, logit_of<T>(cut), k);
  block_for<kThreads>(0, k, [&](int rank) {
    const u32 index = List::index(best[rank]);
    const float logit = List::logit(best[rank]);
    place.in(log_probs)[rank] = softmax.log_prob(logit, rank == 0, List::logit(best[0]), shared.log_sum);
    place.in(token_ids)[rank] = candidates.first_token(index / kPack) + index % kPack;
  });
}

}  // namespace rtkernels::logits
