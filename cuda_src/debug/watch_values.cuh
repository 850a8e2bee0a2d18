// The kernels around a launch that is checked for NaNs or for writes into guard bands. They note what they find in a
// Note in device memory, so they can be captured, and the host reads it whenever it likes.
//
// A *place* is an argument's number in the top byte, and an index below it. Poison has the top bit set, so that any
// other bad element comes first.
#pragma once

#include "elements.cuh"

namespace rtkernels::debug {

// All ones when new. Row 0 of the table counts the findings instead, down from all ones.
struct Note {
  u64 seen_before, seen_after;  // in the run that is under way: the first bad place in the inputs, and in the outputs
  u64 order, before, after;     // of the first run that had a finding
};

// -inf is a legitimate score.
__device__ inline bool is_bad(double value) { return !(value < infinity()); }

// What the canary check fills new memory with.
__device__ inline bool is_poison(const Elements& array, u64 bits) { return array.as_signed(bits) == -1; }

// That, or the NaN that NumPy and torch fill with. A kernel's arithmetic makes neither.
__device__ inline bool is_planted(const Elements& array, u64 bits) {
  constexpr u64 kQuietNans[] = {0x7ff8ull << 48, 0x7fc00000, 0x7e00, 0x7fc0, 0x7f, 0x7e};
  bool planted = is_poison(array, bits);
#pragma unroll
  for (int i = 0; i < 6; ++i) planted |= int(array.kind) == int(Kind::kFloat64) + i && bits == kQuietNans[i];
  return planted;
}

__global__ void find_bad_input(const __grid_constant__ Elements array, u64 argument, Note* note) {
  pdl_wait();
  u64 first = kNone;
  array.for_each([&](u64 index, u64 bits) {
    if (is_bad(array.value(bits))) first = min(first, u64(is_poison(array, bits)) << 63 | argument << 56 | index);
  });
  if (first != kNone) atomicMin(&note->seen_before, first);
}

// A planted NaN that the launch leaves alone doesn't count. One byte stands for each
// element: 0 for a good one, and else a digest of its bits.
__device__ inline u8 digest(const Elements& array, u64 bits) { return is_bad(array.value(bits)) ? 1 + bits % 251 : 0; }

__global__ void remember_output(const __grid_constant__ Elements array, u8* digests, u64 argument, Note* note) {
  pdl_wait();
  u64 first = kNone;
  array.for_each([&](u64 index, u64 bits) {
    digests[index] = digest(array, bits);
    if (digests[index] != 0 && !is_planted(array, bits)) first = min(first, argument << 56 | index);
  });
  if (first != kNone) atomicMin(&note->seen_before, first);
}

__global__ void find_bad_output(const __grid_constant__ Elements array, const u8* digests, u64 argument, Note* note) {
  pdl_wait();
  u64 first = kNone;
  array.for_each([&](u64 index, u64 bits) {
    const u8 now = digest(array, bits);
    if (now != 0 && (now != digests[index] || !is_planted(array, bits))) first = min(first, argument << 56 | index);
  });
  if (first != kNone) atomicMin(&note->seen_after, first);
}

// The band below `buffer` is indices [0, guard), and the one above it the next `guard`. A band is mended once noted,
// so that no later launch is blamed.
__global__ void check_guards(u8* buffer, i64 bytes, int guard, u8 pattern, u64 argument, Note* note) {
  pdl_wait();
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * guard; i += blockDim.x) {
    u8& byte = buffer[i - guard + (i < guard ? 0 : bytes)];
    if (byte != pattern) atomicMin(&note->seen_after, argument << 56 | i), byte = pattern;
  }
}

// One thread ends a run. A finding from clean inputs replaces one from bad inputs.
__global__ void close_note(Note* table, int row) {
  pdl_wait();
  Note& note = table[row];
  if (note.seen_after != kNone && (note.order == kNone || (note.before != kNone && note.seen_before == kNone))) {
    note.order = ~atomicAdd(&table->order, kNone);
    note.before = note.seen_before, note.after = note.seen_after;
  }
  note.seen_before = note.seen_after = kNone;
}

}  // namespace rtkernels::debug
