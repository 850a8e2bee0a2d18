// float to fp8 e4m3: to nearest, ties to even, saturating at 448. NaN becomes 0x7f.
#pragma once

#include "../common/types.cuh"

namespace rtkernels::kv {

struct e4m3 {
  static constexpr float kMax = 448;
  u8 bits;

  // Four values, the first in the lowest byte.
  __device__ static u32 pack(const float* values) {
#if __CUDA_ARCH__ >= 890
    u16 low, high;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(values[1]), "f"(values[0]));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(values[3]), "f"(values[2]));
    return low | u32(high) << 16;
#else
    return round(values[0]) | round(values[1]) << 8 | round(values[2]) << 16 | round(values[3]) << 24;
#endif
  }

  // The same rounding, for GPUs that lack the instruction.
  __device__ static u32 round(float value) {
    if (value != value) return 0x7f;
    const float size = fminf(fabsf(value), kMax);
    const u32 bits = __float_as_uint(size);
    const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    const u32 subnormal = __float_as_uint(size + 0x1p14f) & 0xf;  // floats of that size are 2^-9 apart, as these are
    return (__float_as_uint(value) >> 24 & 0x80) | (size < 0x1p-6f ? subnormal : normal);
  }
};

}  // namespace rtkernels::kv
