// An array indexed at run time lives on the stack, here that of a function which only `kernel` calls.
__device__ __noinline__ float middle(const float* values, int count) {
  float copy[40];
  for (int i = 0; i < count; ++i) copy[i] = values[i];
  return copy[count / 2];
}

extern "C" __global__ void kernel(float* values, int count) { *values = middle(values, count); }

extern "C" __global__ void neighbour(float* values) { *values = 1.0f; }
