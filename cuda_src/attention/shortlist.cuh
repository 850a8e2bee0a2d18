// A block finds the k greatest of very many keys, as RadixSelect does, but mostly reads them twice and not six times.
//
// A histogram of their top bits gives a floor that at least k reach. Those that do go to shared memory, and are chosen
// among there. If they are too many, the next bits raise the floor. If they still are, RadixSelect reads them all.
#pragma once

#include "../logits/radix_select.cuh"

namespace rtkernels::attention {

// Lives in shared memory, and serves once: clear(), a barrier, select().
template <int kThreads>
class Shortlist {
  using Keys = logits::Pack<float>;
  static constexpr int kPack = logits::kPack, kRoom = kThreads * kPack, kDigitBits = 12, kBins = 1 << kDigitBits;
  static_assert(kBins == 4 * kThreads);

  // `above` keys exceed every key of the floor's bin, and `reach` aren't below the floor.
  struct Floor {
    u32 key;
    int above, reach;
  };

  alignas(16) int histogram[kBins];  // bin 0 counts the greatest digit
  alignas(32) u32 listed[kRoom];
  int indices[kRoom];
  logits::RadixSelect<float, kThreads> radix;
  int totals[2][kThreads / kWarp];
  Floor found;

 public:
  __device__ void clear() {
    reinterpret_cast<uint4*>(histogram)[threadIdx.x] = {};
    block_for<kThreads>(0, kRoom / 4, [&](int i) { reinterpret_cast<uint4*>(listed)[i] = {}; });
    radix.clear();
  }

  // Leaves their indices in `chosen`, in order.
  __device__ void select(const u32* all, int packs, int k, int* chosen) {
    const Keys* keys = reinterpret_cast<const Keys*>(all);
    Floor floor = {0, 0, packs * kPack};
#pragma unroll 1
    for (int shift = 32 - kDigitBits; shift >= 0 && floor.reach > kRoom; shift -= kDigitBits)
      floor = raise(floor, shift, keys, packs, k);
    const bool fits = floor.reach <= kRoom && floor.reach < packs * kPack;
    if (fits) {
      list(floor.key, keys, packs);
      keys = reinterpret_cast<const Keys*>(listed), packs = ceil_div(floor.reach, kPack);
    }
    radix.run(keys, packs, k, [&](int place, int index) { chosen[place] = fits ? indices[index] : index; });
  }

 private:
  // Calls visit(pack, at) in all threads, while the next packs are on their way. Those past the end are zeros.
  template <class Visit>
  __device__ static void walk(const Keys* keys, int packs, Visit visit) {
    const auto load = [&](int at) { return at < packs ? Keys::load(keys + at) : Keys{}; };
    Keys next = load(threadIdx.x);
#pragma unroll 1
    for (int first = 0; first < packs; first += kThreads) {
      const Keys pack = next;
      next = load(first + kThreads + threadIdx.x);
      visit(pack, first + int(threadIdx.x));
    }
  }

  // By the digit at `shift`, among the keys of the floor's bin.
  __device__ Floor raise(Floor floor, int shift, const Keys* keys, int packs, int k) {
    const u32 greatest = floor.key >> shift | kBins - 1;
    walk(keys, packs, [&](const Keys& pack, int) {
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        if (const u32 bin = greatest - (pack.bits(i) >> shift); bin < kBins) atomicAdd(&histogram[bin], 1);
    });
    __syncthreads();
    uint4& mine = reinterpret_cast<uint4*>(histogram)[threadIdx.x];
    const u32 counts[4] = {mine.x, mine.y, mine.z, mine.w};
    mine = {};
    int above = floor.above + block_exclusive_sum(counts[0] + counts[1] + counts[2] + counts[3], totals[0]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int reach = above + counts[i];
      if (above < k && k <= reach) found = {greatest - 4 * threadIdx.x - i << shift, above, reach};
      above = reach;
    }
    __syncthreads();
    return found;
  }

  __device__ void list(u32 floor, const Keys* keys, int packs) {
    int count = 0;
    walk(keys, packs, [&](const Keys& pack, int at) {
      const u32 reaching = logits::mask_of([&](int i) { return pack.bits(i) >= floor; });
      int* sums = totals[at / kThreads % 2];
      int place = count + block_exclusive_sum(__popc(reaching), sums);
      count += __reduce_add_sync(kAllLanes, sums[lane_id()]);
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        if (reaching >> i & 1) listed[place] = pack.bits(i), indices[place++] = at * kPack + i;
    });
    __syncthreads();
  }
};

}  // namespace rtkernels::attention
