#include "hang.cuh"  // for its clock

// Each block waits until all have arrived. So as not to hold the GPU, it gives up after `seconds`.
__global__ void __launch_bounds__(1024) meet(int* arrived, int seconds) {
  const long long deadline = nanoseconds() + seconds * 1'000'000'000ll;
  if (threadIdx.x == 0) {
    atomicAdd(arrived, 1);
    while (atomicAdd(arrived, 0) < gridDim.x && nanoseconds() < deadline);  // BUG: the last blocks can't start
  }
  __syncthreads();
}
