// A kernel without faults that has nested headers, a macro, C++17, a division and shared memory.
#include "ptx/divide.cuh"

extern "C" __global__ void kernel(float* values) {
  __shared__ float staged[WORDS];
  if constexpr (WORDS > 0) staged[threadIdx.x] = values[threadIdx.x];
  __syncthreads();
  values[threadIdx.x] = divide(staged[WORDS - 1 - threadIdx.x], staged[0]);
}
