// 16-bit floats, two to a register with the first in the low half. NVRTC has no <cuda_fp16.h>.
// "ISA" gives a section of https://docs.nvidia.com/cuda/parallel-thread-execution/ and its anchor.
#pragma once
#include "integers.cuh"

// ISA: mul, #half-precision-floating-point-instructions-mul
__device__ __forceinline__ u32 multiply_float16(u32 left, u32 right) {
  u32 product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(left), "r"(right));
  return product;
}

// ISA: mul, #half-precision-floating-point-instructions-mul
__device__ __forceinline__ u32 multiply_bfloat16(u32 left, u32 right) {
  u32 product;
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(left), "r"(right));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(left), "r"(right), "r"(0x80008000u));
#endif
  return product;
}

// ISA: add, #half-precision-floating-point-instructions-add
__device__ __forceinline__ u32 add_bfloat16(u32 left, u32 right) {
  u32 sum;
#if __CUDA_ARCH__ >= 900
  asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(sum) : "r"(left), "r"(right));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(left), "r"(0x3F803F80u), "r"(right));
#endif
  return sum;
}

// ISA: cvt, #data-movement-and-conversion-instructions-cvt
__device__ __forceinline__ u32 pack_float16(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

// ISA: cvt, #data-movement-and-conversion-instructions-cvt
__device__ __forceinline__ u32 pack_bfloat16(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

// ISA: cvt, #data-movement-and-conversion-instructions-cvt
__device__ __forceinline__ float widen_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ float widen_bfloat16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

// Extracts one half with `mov`, which ptxas folds into the conversion that uses it. It would not fold a shift.
// ISA: mov, #data-movement-and-conversion-instructions-mov-2
__device__ __forceinline__ u16 half_of(u32 pair, bool is_high) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  return is_high ? high : low;
}

// Broadcasts one half of `pair` to both halves. ptxas folds this into the multiply that uses it.
// ISA: mov, #data-movement-and-conversion-instructions-mov-2
template <u32 kHalf>
__device__ __forceinline__ u32 repeat_half(u32 pair) {
  u32 repeated;
  if constexpr (kHalf == 0)
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(repeated) : "r"(pair));
  else
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(repeated) : "r"(pair));
  return repeated;
}

// Converts two E4M3 bytes to float16, exactly. 0x7F gives NaN.
// ISA: cvt, #data-movement-and-conversion-instructions-cvt
__device__ __forceinline__ u32 widen_e4m3(u16 bytes) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
#else
  const u32 spread = __byte_perm(bytes, 0, 0x4140) & 0x007F007Fu;
  const u32 nan_exponents = ((spread + 0x00010001u) & 0x00800080u) << 7;
  return multiply_float16(spread << 7 | nan_exponents, 0x5C005C00u);  // 2^8 corrects the exponent bias
#endif
}

// Converts two float16 values to E4M3 bytes, from sm_89 on. NaN gives 0x7F.
// ISA: cvt, #data-movement-and-conversion-instructions-cvt
__device__ __forceinline__ u16 narrow_to_e4m3(u32 pair) {
  u16 bytes;
  asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(bytes) : "r"(pair));
  return bytes;
}

// Rounds four floats to E4M3 bytes, with the first in the lowest, from sm_89 on. NaN gives 0x7F.
// ISA: cvt, #data-movement-and-conversion-instructions-cvt
__device__ __forceinline__ u32 pack_e4m3(float first, float second, float third, float fourth) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; "
      "mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return bytes;
}

// Picks four of eight bytes by the low four nibbles of `picks`, which are under 8. `__byte_perm` would mask them again.
// ISA: prmt, #data-movement-and-conversion-instructions-prmt
__device__ __forceinline__ u32 pick_bytes(uint2 bytes, u32 picks) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(bytes.x), "r"(bytes.y), "r"(picks));
  return picked;
}

// Takes the bits of `chosen` where `kMask` is set and those of `other` elsewhere, in one instruction.
// ISA: lop3, #logic-and-shift-instructions-lop3
template <u32 kMask>
__device__ __forceinline__ u32 select_bits(u32 chosen, u32 other) {
  u32 merged;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(merged) : "r"(chosen), "r"(other), "n"(kMask));
  return merged;
}

// Returns (word ^ flipped) & kMask, in one instruction.
// ISA: lop3, #logic-and-shift-instructions-lop3
template <u32 kMask>
__device__ __forceinline__ u32 flip_and_mask(u32 word, u32 flipped) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x28;" : "=r"(result) : "r"(word), "r"(flipped), "n"(kMask));
  return result;
}
