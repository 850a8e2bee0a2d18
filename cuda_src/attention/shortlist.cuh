// A block finds the k greatest of very many keys, as RadixSelect does, but mostly reads them once and not six times.
//
// A histogram of a sample's top bits gives a floor that a few more than k should reach. Those that do go to shared
// memory, and are chosen among there. If the sample misled, all the keys give the floor. If even then too many reach
// it, RadixSelect reads them all. The result is the same in each case.
#pragma once

#include "../logits/radix_select.cuh"

namespace rtkernels::attention {

// Lives in shared memory, and serves once: clear(), a barrier, select().
template <int kThreads>
class Shortlist {
  using Keys = logits::Pack<float>;
  static constexpr int kPack = logits::kPack, kRoom = kThreads * kPack, kDigitBits = 12, kBins = 1 << kDigitBits;
  static constexpr int kRun = 32 / kPack;  // packs whose marks fill a word
  static_assert(kBins == 4 * kThreads);

  // `above` keys exceed every key of the floor's bin, and `reach` aren't below the floor.
  struct Floor {
    u32 key;
    int above, reach;
  };

  alignas(16) int histogram[kBins + 1];  // bin 0 counts the greatest digit, and the last those ruled out
  alignas(32) u32 listed[kRoom];
  int indices[kRoom];
  u32 marks[kThreads];  // a bit for each key of one round of list()
  logits::RadixSelect<float, kThreads> radix;
  int totals[2][kThreads / kWarp];
  Floor found;

 public:
  __device__ void clear() {
    reinterpret_cast<uint4*>(histogram)[threadIdx.x] = {};
    radix.clear();
  }

  // Leaves name_of(index) for each in `chosen`, in order.
  template <class Name>
  __device__ void select(const u32* all, int packs, int k, int* chosen, Name name_of) {
    const Keys* keys = reinterpret_cast<const Keys*>(all);
    const bool is_long = packs > kThreads;
    int count = packs * kPack;
#pragma unroll 1
    for (int stride = ceil_div(packs, kThreads); is_long && k <= kRoom; stride = 1) {
      const int wanted = stride == 1 ? k : min((k + k / 4) / stride + 32, kRoom / 2);
      count = list(floor_of({keys, packs / stride, stride}, wanted), keys, packs);
      if (stride == 1 || (k <= count && count <= kRoom)) break;
    }
    const bool fits = count <= kRoom;
    if (fits) {
      keys = reinterpret_cast<const Keys*>(listed), packs = ceil_div(count, kPack);
#pragma unroll 1
      for (int first = 0; first < count; first += kRun * kThreads) gather(all, first, count, is_long, name_of);
      __syncthreads();
    }
    radix.run(keys, packs, k, [&](int place, int index) { chosen[place] = fits ? indices[index] : name_of(index); });
  }

 private:
  // Every stride-th pack.
  struct Sample {
    const Keys* keys;
    int packs, stride;
  };

  // A key that at least `wanted` of the sample reach, and if it can be, few enough for the list.
  __device__ u32 floor_of(const Sample& sample, int wanted) {
    Floor floor = {0, 0, kRoom + 1};
#pragma unroll 1
    for (int shift = 32 - kDigitBits; shift >= 0 && floor.reach > kRoom * 3 / 4 / sample.stride; shift -= kDigitBits)
      floor = raise(floor, shift, sample, wanted);
    return floor.key;
  }

  // By the digit at `shift`, among the keys of the floor's bin.
  __device__ Floor raise(Floor floor, int shift, const Sample& sample, int k) {
    const u32 greatest = floor.key >> shift | kBins - 1;
    block_for<kThreads>(0, sample.packs, [&](int at) {
      const Keys pack = Keys::load(sample.keys + at * sample.stride);
#pragma unroll
      for (int i = 0; i < kPack; ++i) atomicAdd(&histogram[min(greatest - (pack.bits(i) >> shift), u32(kBins))], 1);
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

  // Counts the keys that reach the floor, and leaves their indices if there is room.
  __device__ int list(u32 floor, const Keys* keys, int packs) {
    const int own = warp_id() * kWarp * kRun + lane_id();
    Keys loaded[kRun];
    const auto fetch = [&](int first) {
#pragma unroll
      for (int j = 0; j < kRun; ++j) loaded[j] = Keys::load(keys + min(first + own + j * kWarp, packs - 1));
    };
    fetch(0);
    int count = 0;
#pragma unroll 1
    for (int first = 0, round = 0; first < packs && count <= kRoom; first += kThreads * kRun, ++round) {
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const u32 reaching = logits::mask_of([&](int i) { return loaded[j].bits(i) >= floor; });
        reinterpret_cast<u8*>(marks)[own + j * kWarp] = first + own + j * kWarp < packs ? reaching : 0;
      }
      fetch(first + kThreads * kRun);
      __syncwarp();
      const u32 reaching = marks[threadIdx.x];
      int place = count + block_exclusive_sum(__popc(reaching), totals[round % 2]);
      count += __reduce_add_sync(kAllLanes, totals[round % 2][lane_id()]);
      if (count <= kRoom)
        logits::for_each_bit(reaching, [&](int i) { indices[place++] = (first + threadIdx.x * kRun) * kPack + i; });
    }
    __syncthreads();
    return count;
  }

  // Some of the list's keys, and their names in place of their indices. Zeros follow the last.
  template <class Name>
  __device__ void gather(const u32* all, int first, int count, bool is_listed, Name name_of) {
    u32 keys[kRun];
    int names[kRun];
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const int i = first + j * kThreads + threadIdx.x, index = i >= count ? 0 : is_listed ? indices[i] : i;
      keys[j] = all[index], names[j] = name_of(index);
    }
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const int i = first + j * kThreads + threadIdx.x;
      listed[i] = i < count ? keys[j] : 0, indices[i] = names[j];
    }
  }
};

}  // namespace rtkernels::attention
