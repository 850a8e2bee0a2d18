// Short names for types, and the two forms in which the library's kernels take arrays.
#pragma once

namespace rtkernels {

using i16 = short;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// An array whose outer axes have any strides, in elements. Its last axis is dense, unless it is the only one.
template <class T>
struct Array {
  T* data;
  i64 stride[3];

  // The start of row (i, j, k). For an array of one axis, that is element i.
  __device__ T* at(i64 i, i64 j = 0, i64 k = 0) const { return data + i * stride[0] + j * stride[1] + k * stride[2]; }
};

// Integers as the caller holds them: int32, int64, or one number for all elements.
struct Indices {
  union {
    const void* data;
    i64 constant;
  };
  i64 stride[2];
  int bytes;  // of an element; 0 for a constant

  __device__ i64 operator()(i64 i) const { return load(i * stride[0]); }
  __device__ i64 operator()(i64 i, i64 j) const { return load(i * stride[0] + j); }
  __device__ i64 operator()(i64 i, i64 j, i64 k) const { return load(i * stride[0] + j * stride[1] + k); }

  __device__ void prefetch(i64 i, i64 j, i64 k) const {
#ifdef __CUDA_ARCH__
    asm volatile(
        "prefetch.global.L1 [%0];" ::"l"(static_cast<const u8*>(data) + (i * stride[0] + j * stride[1] + k) * bytes));
#endif
  }

  // The low word of element (i, j), as it is in L2 at this moment. For a guess before the PDL wait.
  __device__ int peek(i64 i, i64 j) const {
    return bytes == 0 ? constant : static_cast<const volatile int*>(data)[(i * stride[0] + j) * (bytes >> 2)];
  }

  // Without branches, so that several loads can be in flight. An int32 is read twice, the second time for its sign.
  __device__ i64 load(i64 at) const {
    const int* words = static_cast<const int*>(data) + at * (bytes >> 2);
    int low = constant, high = constant >> 32;
    if (bytes != 0) low = words[0];
    if (bytes != 0) high = words[bytes >> 3];
    return i64(high >> (bytes == 4 ? 31 : 0)) << 32 | u32(low);
  }
};

static_assert(sizeof(Array<float>) == 32 && sizeof(Indices) == 32, "ops/plan.py packs both as four words");

template <class T>
__device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

__device__ inline int clamp(i64 value, int low, int high) { return value < low ? low : value > high ? high : value; }

__device__ inline float infinity() { return __uint_as_float(0x7f800000); }

// One instruction each, good to about 2 ulp. Numbers too small for a normal float count as 0.
#ifdef __CUDA_ARCH__
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_log2(float x) { return log2f(x); }
#endif

// Keeps an address in a register. The compiler would else work it out again at each use.
template <class T>
__device__ T* pinned(T* pointer) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

// The opposite: what is worked out from the result isn't lifted out of loops, where it would hold registers.
__device__ inline u32 unhoisted(u32 value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(value));
#endif
  return value;
}

// The block's dynamic shared memory. The launch gives kBytes of it.
template <class T, int kBytes>
__device__ T& shared_memory() {
  static_assert(sizeof(T) <= kBytes, "the variant asks for too little shared memory");
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

}  // namespace rtkernels
