// A block finds the k greatest of many keys. Of equal keys the earlier win. The work is the same whatever they are.
#pragma once

#include "../common/warp.cuh"
#include "pack.cuh"

namespace rtkernels::logits {

// Lives in shared memory, and serves once: clear(), a barrier, run().
template <class T, int kThreads>
class RadixSelect {
 public:
  __device__ void clear() {
    block_for<kThreads>(0, sizeof(histograms) / 16, [&](int i) { reinterpret_cast<uint4*>(histograms)[i] = {}; });
  }

  // Calls take(slot, index) for each of the k, with slots from 0 in the order of the indices. Returns their least key.
  template <class Take>
  __device__ u32 run(const Pack<T>* keys, int packs, int k, Take take) {
    const int span = ceil_div<u32>(packs, kThreads) * kWarp;
    const Share share = {keys, warp_id() * span, min(warp_id() * span + span, packs)};
    const Cut cut = find_cut(share, k);
    take_in_order(share, cut, take);
    return cut.key;
  }

 private:
  static constexpr int kDigits = sizeof(T), kBins = 256, kLaneBins = kBins / kWarp, kWarps = kThreads / kWarp;

  // A warp's packs, which are neighbours.
  struct Share {
    const Pack<T>* keys;
    int begin, end;
  };

  // All keys above `key` are taken, and the first `ties` of those that equal it.
  struct alignas(8) Cut {
    u32 key;
    int ties;
  };

  // A bit for each key of a pack.
  struct Marks {
    u32 above, equal;
  };

  // Settles the cut a byte at a time, from the top. Bin 0 counts the greatest digit.
  __device__ Cut find_cut(const Share& share, int k) {
    Cut cut = {0, k};
#pragma unroll 1
    for (int digit = kDigits - 1; digit >= 0; --digit) {
      const u32 greatest = cut.key << 8 | 0xff;
#pragma unroll 1
      for (int at = share.begin + lane_id(); at < share.end; at += kWarp) {
        const Pack<T> pack = Pack<T>::load(share.keys + at);
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          atomicAdd(&histograms[digit][min(greatest - (pack.bits(i) >> 8 * digit), u32(kBins))], 1);
        }
      }
      __syncthreads();
      if (warp_id() == 0) narrow(histograms[digit], greatest, cut.ties);
      __syncthreads();
      cut = narrowed;
    }
    return cut;
  }

  // By one warp: finds the bin of the `wanted`-th key.
  __device__ void narrow(const int* histogram, u32 greatest, int wanted) {
    const auto counts = Pack<float>::load(histogram + lane_id() * kLaneBins);
    int running[kLaneBins], sum = 0;
#pragma unroll
    for (int i = 0; i < kLaneBins; ++i) running[i] = sum += counts.bits(i);
    wanted -= warp_inclusive_sum(sum) - sum;
    Cut cut = {greatest - lane_id() * kLaneBins, wanted};
#pragma unroll
    for (int i = 0; i < kLaneBins - 1; ++i) {
      if (running[i] < wanted) cut = {cut.key - 1, wanted - running[i]};
    }
    if (0 < wanted && wanted <= sum) narrowed = cut;
  }

  __device__ static Marks mark(const Share& share, int at, u32 key) {
    if (at >= share.end) return {};
    const Pack<T> pack = Pack<T>::load(share.keys + at);
    return {mask_of([&](int i) { return pack.bits(i) > key; }), mask_of([&](int i) { return pack.bits(i) == key; })};
  }

  template <class Take>
  __device__ void take_in_order(const Share& share, Cut cut, Take take) {
    Marks marks = {};
    int above = 0, equal = 0;
#pragma unroll 1
    for (int first = (share.end - 1) & -kWarp; first >= share.begin; first -= kWarp) {
      marks = mark(share, first + lane_id(), cut.key);  // backwards, so that the first marks needn't be made again
      above += __popc(marks.above), equal += __popc(marks.equal);
    }
    above = __reduce_add_sync(kAllLanes, above), equal = __reduce_add_sync(kAllLanes, equal);
    if (lane_id() == 0) warp_above[warp_id()] = above, warp_equal[warp_id()] = equal;
    __syncthreads();
    if (above + equal == 0) return;

    // From here on they count the keys before this warp's next 32 packs.
    above = __reduce_add_sync(kAllLanes, lane_id() < warp_id() ? warp_above[lane_id()] : 0);
    equal = __reduce_add_sync(kAllLanes, lane_id() < warp_id() ? warp_equal[lane_id()] : 0);
#pragma unroll 1
    for (int first = share.begin;;) {
      const int counts = __popc(marks.above) << 16 | __popc(marks.equal);
      const int before = warp_inclusive_sum(counts) - counts;
      int ties = equal + (before & 0xffff), slot = above + (before >> 16) + min(ties, cut.ties);
      for_each_bit(marks.above | (ties < cut.ties ? marks.equal : 0), [&](int i) {
        if (marks.above >> i & 1 || ties++ < cut.ties) take(slot++, (first + lane_id()) * kPack + i);
      });
      if ((first += kWarp) >= share.end) return;
      const int all = __reduce_add_sync(kAllLanes, counts);
      above += all >> 16, equal += all & 0xffff;
      marks = mark(share, first + lane_id(), cut.key);
    }
  }

  alignas(16) int histograms[kDigits][kBins + 4];  // bin kBins takes the keys that an earlier digit ruled out
  int warp_above[kWarps], warp_equal[kWarps];
  Cut narrowed;
};

}  // namespace rtkernels::logits
