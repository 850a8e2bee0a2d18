// From a request's tokens to places in the paged cache.
#pragma once

#include "../common/types.cuh"

namespace rtkernels::kv {

constexpr int kIntMax = 0x7fffffff;

// The page is negative where there is no such place.
struct Place {
  i64 page;
  int offset;

  __device__ static Place of_slot(i64 slot, int page_bits) {
    return {slot >> page_bits, int(slot) & ((1 << page_bits) - 1)};
  }

  __device__ bool within(i64 pages) const { return u64(page) < u64(pages); }
};

// Row i of an Indices. These kernels are chains of dependent loads, so its address is worked out before the PDL wait,
// and a load is then too short for the compiler to branch around, which would keep loads from overlapping.
struct IndexRow {
  const u8* first;
  i64 step, constant;
  int bytes;

  __device__ IndexRow(const Indices& of, u32 i, i64 stride = 1)
      : first(pinned(static_cast<const u8*>(of.data) + i * of.stride[0] * of.bytes)),
        step(stride * of.bytes),
        constant(of.constant),
        bytes(of.bytes) {}

  __device__ i64 operator[](u32 j) const { return load(j, bytes != 0, constant); }

  // -1 unless `wanted`. Not for a constant.
  __device__ i64 load_if(bool wanted, u32 j) const { return load(j, wanted, -1); }

  __device__ i64 load(u32 j, bool wanted, i64 otherwise) const {
    const int* words = pinned(reinterpret_cast<const int*>(first + j * step));
    int low = otherwise, high = otherwise >> 32;
    if (wanted) low = words[0];
    if (wanted && bytes == 8) high = words[1];
    return i64(bytes == 4 ? low >> 31 : high) << 32 | u32(low);
  }
};

struct BlockTable {
  Indices pages;  // [B, max_pages]
  int max_pages;
  int page_bits;

  // How many pages have slots that fit int32.
  __device__ i64 int32_pages() const { return (kIntMax >> page_bits) + 1ll; }

  // Where the token `node` places after the prefix lies. `row`, of `pages`, isn't read if either is negative.
  __device__ Place find(const IndexRow& row, i64 prefix, i64 node) const {
    const Place listed = Place::of_slot(u64(prefix) + u64(node), page_bits);
    return {row.load_if((prefix | node) >= 0 && listed.within(max_pages), listed.page), listed.offset};
  }
};

// A result that the caller may hold as int32 or int64. In int32, a value that doesn't fit saturates.
struct IndexResult {
  void* data;
  i64 stride[2];
  int bytes;

  __device__ void store(i64 i, i64 j, i64 value) const {
    if (bytes == 8) {
      static_cast<i64*>(data)[i * stride[0] + j] = value;
    } else {
      static_cast<int*>(data)[i * stride[0] + j] = clamp(value, -kIntMax - 1, kIntMax);
    }
  }
};

}  // namespace rtkernels::kv
