// Arithmetic on pairs of 16-bit floats. Each result is rounded, as by PyTorch's elementwise kernels.
#ifndef RTKERNELS_PAIRS_CUH  // the CPU emulator defines this, and brings its own
#define RTKERNELS_PAIRS_CUH

#include "../common/floats.cuh"

namespace rtkernels::layers {

template <class T>
__device__ u32 add_pairs(u32 a, u32 b);

template <class T>
__device__ u32 multiply_pairs(u32 a, u32 b);

template <class T>
__device__ u32 multiply_add_pairs(u32 a, u32 b, u32 c);

// Before sm_90, bfloat16 has only the fused form: a * 1 + b, and a * b + -0.
template <>
__device__ inline u32 add_pairs<bf16>(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3f803f80), "r"(b));
  return a;
}

template <>
__device__ inline u32 multiply_pairs<bf16>(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}

template <>
__device__ inline u32 multiply_add_pairs<bf16>(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

template <>
__device__ inline u32 multiply_add_pairs<fp16>(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

template <>
__device__ inline u32 add_pairs<fp16>(u32 a, u32 b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <>
__device__ inline u32 multiply_pairs<fp16>(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

}  // namespace rtkernels::layers

#endif
