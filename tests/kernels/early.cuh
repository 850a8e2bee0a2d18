// Kernels for the lint. Each line marked "early: KERNEL ACCESS" should be reported, and no other.
#pragma once

#include <rtkernels/pdl.cuh>

using rtkernels::pdl_trigger, rtkernels::pdl_wait;

__global__ void trigger_before_store(const int* in, int* out) {
  pdl_wait();
  pdl_trigger();
  *out = *in;
}

__global__ void never_waits(const int* in, int* out) { *out = *in; }

// Shared memory, parameters, a warp reduction, a prefetch and division's slow path: none is a global access.
__global__ void harmless_prologue(const float* in, float* out, float scale) {
  __shared__ float staged[32];
  staged[threadIdx.x] = __reduce_add_sync(~0u, threadIdx.x) / scale;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(in));
  __syncthreads();
  const float other = staged[threadIdx.x ^ 1];
  pdl_wait();
  out[threadIdx.x] = other + in[threadIdx.x];
}

__global__ void leaves_early(const int* in, int* out, int count) {
  if (threadIdx.x >= count) return;
  pdl_wait();
  out[threadIdx.x] = in[threadIdx.x];
}

__global__ void allowed(const int* weights, int* out) {
  const int weight = *weights;  // lint: allow
  pdl_wait();
  *out = weight;
}

// The source is in the right order.
__global__ void hoisted(const float* __restrict__ in, float* __restrict__ out) {
  __shared__ float staged[128];
  staged[threadIdx.x] = 0;
  pdl_wait();
  const float value = in[threadIdx.x];  // early: hoisted load
  __syncthreads();
  out[threadIdx.x] = value + staged[threadIdx.x ^ 1];
}

__global__ void writes(int* out, int* count) {
  *out = 0;             // early: writes store
  atomicAdd(count, 1);  // early: writes atomic
  pdl_wait();
}

// Keeps its statement on one line. NVRTC's versions disagree on which line a longer one has.
#define BULK_STORE "cp.async.bulk.global.shared::cta.bulk_group"

__global__ void copies(const int* in, int* out) {
  __shared__ alignas(16) int staged[8];
  const unsigned to = __cvta_generic_to_shared(staged);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(in));  // early: copies load
  asm volatile(BULK_STORE " [%0], [%1], 16;" ::"l"(out), "r"(to));              // early: copies store
  pdl_wait();
}

// The wait comes first in the listing, but a branch goes round it.
__global__ void skips_the_wait(int* out, int rounds) {
  for (int i = 0; i < rounds; ++i) pdl_wait();
  *out = 1;  // early: skips_the_wait store
}

__device__ __noinline__ int fetch(const int* from) {
  return from[threadIdx.x];  // early: calls_before load
}

__device__ __noinline__ void wait_elsewhere() { pdl_wait(); }

__global__ void calls_before(const int* in, int* out) {
  const int value = fetch(in);  // the caller
  wait_elsewhere();
  *out = value + fetch(in + 32);
}

__global__ void calls_after(const int* in, int* out) {
  wait_elsewhere();
  *out = fetch(in);
}

__global__ void jump_table(const int* in, int* out, int choice) {
  int value = 0;
  switch (choice) {
    case 0:
      value = clock();
      break;
    case 1:
      __nanosleep(3);
      break;
    case 2:
      value = *in;  // early: jump_table load
      break;
    case 3:
      __syncthreads();
      break;
    case 4:
      __nanosleep(30);
      break;
    case 5:
      value = clock64() >> 7;
      break;
  }
  pdl_wait();
  *out = value;
}

__device__ int constant(const int*) { return 2; }

__device__ int dereference(const int* from) {
  return *from;  // early: through_a_pointer load
}

__global__ void through_a_pointer(const int* in, int* out, int choice) {
  auto* function = choice ? constant : dereference;
  asm volatile("" : "+l"(function));
  const int value = function(in);
  pdl_wait();
  *out = value;
}

__global__ void after_printf(int* out) {
  printf("starting\n");
  *out = 1;  // early: after_printf store
  pdl_wait();
}
