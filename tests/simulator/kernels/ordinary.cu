// Plain C++, so that the compiler chooses the instructions. test_compiled_code.py does the same in Python.
typedef unsigned int u32;
typedef long long i64;

__constant__ short kSteps[5] = {3, -1, 400, -32768, 7};

struct Arguments {
  const int* x;
  i64* out;
  int divisors[4];
};

extern "C" __global__ void ordinary(const __grid_constant__ Arguments arguments) {
  __shared__ int histogram[8];
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const int x = arguments.x[index], divisor = arguments.divisors[index % 4];
  const u32 bits = x;
  i64* out = arguments.out + 12 * index;

  out[0] = x / 7 + x % divisor;
  out[1] = i64(x) * x * -3 / 1000003 % divisor;
  out[2] = (signed char)x + (unsigned short)(x >> 9) * kSteps[bits % 5];
  out[3] = __popc(bits) + 100 * __clz(bits) + 10000 * __ffs(x);
  out[4] = bits << (index & 31) | bits >> (-index & 31);

  u32 steps = 0;
  for (u32 n = bits % 200 + 1; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
  out[5] = steps;

  int digits[8];
  for (int i = 0; i < 8; ++i) digits[i] = bits >> 4 * i & 15;
  for (int i = 1; i < 8; ++i)
    for (int j = i; j > 0 && digits[j] < digits[j - 1]; --j) {
      const int larger = digits[j - 1];
      digits[j - 1] = digits[j], digits[j] = larger;
    }
  out[6] = digits[index % 8];

  switch (bits % 6) {
    case 0: out[7] = abs(x / 2); break;
    case 1: out[7] = min(x, divisor); break;
    case 2: out[7] = __umulhi(bits, bits); break;
    case 4: out[7] = x >> 31; break;
    default: out[7] = -1;
  }
  out[8] = __float_as_int(fmaxf(fabsf(float(x)) / divisor, -1e6f));
  out[9] = i64(floorf(float(x) * 0.001f)) + i64(double(x) / 3.0);

  if (threadIdx.x < 8) histogram[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&histogram[bits % 8], 1);
  const int negatives = __syncthreads_count(x < 0);
  out[10] = histogram[index % 8] + 1000 * negatives;

  i64 sum = x;
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  out[11] = sum;
}
