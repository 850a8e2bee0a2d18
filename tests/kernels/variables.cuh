// Kernels that talk through variables.
__device__ int counter = 5;
__constant__ float weights[4] = {1, 2, 3, 4};
static __device__ int hidden;

namespace tables {
__device__ long wide[2][3];
}

__global__ void bump(int by) {
  counter += by;
  hidden += 1;
}

__global__ void weigh(float* out) { *out = counter * weights[1] + hidden; }

template <class T>
__global__ void bump_and_weigh(T* out, int at) {
  tables::wide[1][at] += 7;
  *out = ++counter * weights[1] + ++hidden;
}
