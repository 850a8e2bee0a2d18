#include <assert.h>

__global__ void look_up(const float* table, int rows, const int* tokens, float* values) {
  const int token = tokens[threadIdx.x];
  assert(token < rows && "a token is outside the table");  // BUG: it fails
  values[threadIdx.x] = table[token];
}
