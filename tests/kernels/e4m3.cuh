// Both of the library's conversions to fp8: the one that this GPU uses, and the one that older GPUs do.
#pragma once

#include "../../cuda_src/kv/e4m3.cuh"

__global__ void to_e4m3(const float* values, unsigned* packed, unsigned char* rounded) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  packed[i] = rtkernels::kv::e4m3::pack(values + 4 * i);
  for (int k = 4 * i; k < 4 * i + 4; ++k) rounded[k] = rtkernels::kv::e4m3::round(values[k]);
}
