// The kernels around a launch that is checked for NaNs or for writes into guard bands. They gather what they find in a
// Note in device memory, so they can be captured. A finding then goes to a log in host memory, where it outlives a
// fault.
#pragma once

#include "elements.cuh"

namespace rtkernels::debug {

// A *place* is a bad element. Of several, the least is kept: so a NaN comes before an infinity, and poison last.
constexpr u64 kPoison = 1ull << 63, kInfinity = 1ull << 62;
constexpr int kIndexBits = 55;  // the argument's number lies between the index and those two flags

// All ones when new, so its counts run downwards. Row 0 of the table only counts the log's entries.
struct Note {
  u64 before, after;  // in the run that is under way: the first place in the inputs, and in the outputs
  u64 count;          // of the blocks that have scanned the inputs
  u64 doubt;          // of the best finding so far
};

struct Entry {
  u64 row, before, after;
};

enum Rules : int {
  kChangesOnly = 1,  // a bad element that the launch leaves alone never counts
  kNansOnly = 2,     // for logits, where an infinity has a meaning
  kEitherSign = 4,   // the launch may turn an input's -inf into +inf
};

struct Scanned {
  Elements array;
  u8* digests;  // a byte for each element, if the launch writes into an array that existed before it
  u64 argument;
  u64 is_input;

  // kNone for a good element. -inf is a legitimate score.
  __device__ u64 place(u64 index, u64 bits, int rules) const {
    const double value = rules & kEitherSign ? fabs(array.value(bits)) : array.value(bits);
    if (value < infinity() || (rules & kNansOnly && (value == value || is_poison(bits)))) return kNone;
    return (is_poison(bits) ? kPoison : value == value ? kInfinity : 0) | argument << kIndexBits | index;
  }

  // What the checks put in memory that nothing has written yet.
  __device__ bool is_poison(u64 bits) const { return array.as_signed(bits) == -1; }

  // That, or the NaN that NumPy and torch fill with. A kernel's arithmetic makes neither.
  __device__ bool is_planted(u64 bits) const {
    constexpr u64 kQuietNans[] = {0x7ff8ull << 48, 0x7fc00000, 0x7e00, 0x7fc0, 0x7f, 0x7e};
    bool planted = is_poison(bits);
#pragma unroll
    for (int i = 0; i < 6; ++i) planted |= int(array.kind) == int(Kind::kFloat64) + i && bits == kQuietNans[i];
    return planted;
  }
};

struct Scan {
  static constexpr int kMaxArrays = 4;

  Note* table;
  Entry* log;
  i64 row, count, rules;
  i64 closes;  // whether this is the run's last scan
  Scanned arrays[kMaxArrays];

  // The least place that body(scanned, index, bits) gives goes to `least`.
  template <class Body>
  __device__ void find(u64& least, Body body) const {
    u64 first = kNone;
#pragma unroll 1
    for (int i = 0; i < count; ++i)
      arrays[i].array.for_each([&](u64 index, u64 bits) { first = min(first, body(arrays[i], index, bits)); });
    if (first != kNone) atomicMin(&least, first);
  }
};

__device__ inline u8 digest(u64 bits) { return 1 + bits % 251; }

// Before the launch, for the arrays that it will write into.
__global__ void remember_arrays(const __grid_constant__ Scan scan) {
  pdl_wait();
  scan.find(scan.table[scan.row].before, [&](const Scanned& one, u64 index, u64 bits) {
    const u64 place = one.place(index, bits, scan.rules);
    if (one.digests) one.digests[index] = place == kNone ? 0 : digest(bits);
    return one.is_input || !(scan.rules & kChangesOnly || one.is_planted(bits)) ? place : kNone;
  });
}

__global__ void find_bad_outputs(const __grid_constant__ Scan scan) {
  pdl_wait();
  scan.find(scan.table[scan.row].after, [&](const Scanned& one, u64 index, u64 bits) {
    const u64 place = one.place(index, bits, scan.rules & ~kEitherSign);
    const bool left_alone = place != kNone && one.digests && one.digests[index] == digest(bits);
    return left_alone && (scan.rules & kChangesOnly || one.is_planted(bits)) ? kNone : place;
  });
}

// Ends a run. Only if an output was bad are the inputs scanned, as most of their bytes are weights.
__global__ void close_note(const __grid_constant__ Scan scan) {
  pdl_wait();
  Note& note = scan.table[scan.row];
  if (note.after == kNone) {
    note.before = kNone;
    return;
  }
  scan.find(note.before, [&](const Scanned& one, u64 index, u64 bits) { return one.place(index, bits, scan.rules); });
  __threadfence();
  __syncthreads();
  if (!scan.closes || threadIdx.x != 0 || ~atomicAdd(&note.count, kNone) != gridDim.x - 1) return;

  // A run is logged if it is the first with a bad output, or leaves less doubt than any before it about who is guilty.
  const u64 before = atomicExch(&note.before, kNone), after = atomicExch(&note.after, kNone);
  const bool made_it = before == kNone || (before & kInfinity && !(after & kInfinity));
  const u64 doubt = made_it ? 0 : before & kPoison ? 1 : 2;
  note.count = kNone;
  if (doubt >= note.doubt) return;
  note.doubt = doubt;
  volatile Entry& entry = scan.log[~atomicAdd(&scan.table->count, kNone)];
  entry.before = before, entry.after = after;
  __threadfence_system();
  entry.row = scan.row;
}

// For new memory of another library's: its stale NaNs become poison. Another stream may be writing there already.
__global__ void poison_stale_nans(const __grid_constant__ Scan scan) {
  pdl_wait();
  const Elements& array = scan.arrays[0].array;
  array.for_each([&](u64 index, u64 bits) {
    if (array.value(bits) < infinity()) return;
    u8* at = const_cast<u8*>(array.data) + index * array.width;
    if (array.width == 8) atomicCAS(reinterpret_cast<u64*>(at), bits, kNone);
    if (array.width == 4) atomicCAS(reinterpret_cast<u32*>(at), u32(bits), u32(kNone));
    if (array.width == 2) atomicCAS(reinterpret_cast<u16*>(at), u16(bits), u16(kNone));
    if (array.width == 1) *at = u8(kNone);
  });
}

// The band below `buffer` is indices [0, guard), and the one above it the next `guard`. A band is mended once noted,
// so that no later launch is blamed.
__global__ void check_guards(u8* buffer, i64 bytes, int guard, u8 pattern, Note* note) {
  pdl_wait();
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * guard; i += blockDim.x) {
    u8& byte = buffer[i - guard + (i < guard ? 0 : bytes)];
    if (byte != pattern) atomicMin(&note->after, u64(i)), byte = pattern;
  }
}

}  // namespace rtkernels::debug
