// Accesses to data that passes through once. L2 gives such lines up first, and so keeps tables that are read again.
#pragma once

#include "../common/types.cuh"

namespace rtkernels::kv {

// The `index`th T of a row.
template <class T>
__device__ T load_once(const void* row, int index) {
  static_assert(alignof(T) == sizeof(uint4));
  const T* from = static_cast<const T*>(row) + index;
#ifdef __CUDA_ARCH__
  T value;
#pragma unroll
  for (int i = 0; i < sizeof(T) / sizeof(uint4); ++i) {
    reinterpret_cast<uint4*>(&value)[i] = __ldcs(reinterpret_cast<const uint4*>(from) + i);
  }
  return value;
#else
  return *from;
#endif
}

template <class T>
__device__ void store_once(void* row, int index, const T& value) {
  static_assert(alignof(T) == sizeof(T) && sizeof(T) >= sizeof(uint2));
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == sizeof(uint4)) {
    __stcs(static_cast<uint4*>(row) + index, reinterpret_cast<const uint4&>(value));
  } else {
    __stcs(static_cast<uint2*>(row) + index, reinterpret_cast<const uint2&>(value));
  }
#else
  static_cast<T*>(row)[index] = value;
#endif
}

__device__ inline void prefetch_to_l2(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

__device__ inline void prefetch_to_l1(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

}  // namespace rtkernels::kv
