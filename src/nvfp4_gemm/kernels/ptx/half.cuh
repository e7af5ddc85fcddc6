// 16-bit floats, two to a register with the first in the low half. NVRTC has no <cuda_fp16.h>.
#pragma once
#include "integers.cuh"

__device__ __forceinline__ u32 multiply_float16(u32 left, u32 right) {
  u32 product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(left), "r"(right));
  return product;
}

__device__ __forceinline__ u32 multiply_bfloat16(u32 left, u32 right) {
  u32 product;
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(left), "r"(right));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(left), "r"(right), "r"(0x80008000u));
#endif
  return product;
}

__device__ __forceinline__ u32 add_bfloat16(u32 left, u32 right) {
  u32 sum;
#if __CUDA_ARCH__ >= 900
  asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(sum) : "r"(left), "r"(right));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(left), "r"(0x3F803F80u), "r"(right));
#endif
  return sum;
}

__device__ __forceinline__ u32 pack_float16(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

__device__ __forceinline__ u32 pack_bfloat16(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

__device__ __forceinline__ float widen_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ float widen_bfloat16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

// ptxas folds this into the conversion that uses it, which it does not do with a shift.
__device__ __forceinline__ u16 half_of(u32 pair, bool is_high) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  return is_high ? high : low;
}

// Both halves set to one half of `pair`. ptxas folds this into the multiply that uses it.
template <u32 kHalf>
__device__ __forceinline__ u32 repeat_half(u32 pair) {
  u32 repeated;
  if constexpr (kHalf == 0)
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(repeated) : "r"(pair));
  else
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(repeated) : "r"(pair));
  return repeated;
}

// Two E4M3 bytes as float16, exactly. 0x7F gives NaN.
__device__ __forceinline__ u32 widen_e4m3(u16 bytes) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
#else
  const u32 spread = __byte_perm(bytes, 0, 0x4140) & 0x007F007Fu;
  const u32 nan_exponents = ((spread + 0x00010001u) & 0x00800080u) << 7;
  return multiply_float16(spread << 7 | nan_exponents, 0x5C005C00u);  // 2^8 mends the exponent bias
#endif
}

// The bits of `chosen` where `kMask` is set and of `other` elsewhere, in one instruction.
template <u32 kMask>
__device__ __forceinline__ u32 select_bits(u32 chosen, u32 other) {
  u32 merged;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(merged) : "r"(chosen), "r"(other), "n"(kMask));
  return merged;
}
