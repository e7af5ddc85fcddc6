// The launch bounds leave 32 registers for 64 live values.
extern "C" __global__ void __launch_bounds__(1024, 2) kernel(volatile float* values) {
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = values[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) values[i] = held[63 - i];
}
