// Maxima and minima. Those of floats propagate NaN, whereas `fmaxf` and `fminf` return the other operand.
// "ISA" gives a section of https://docs.nvidia.com/cuda/parallel-thread-execution/ and its anchor.
#pragma once
#include "integers.cuh"

constexpr float kLargestFloat = 0x1.FFFFFEp127f;

// ISA: max, #floating-point-instructions-max
__device__ __forceinline__ float max_or_nan(float left, float right) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(left), "f"(right));
  return larger;
}

// ISA: min, #floating-point-instructions-min
__device__ __forceinline__ float min_or_nan(float left, float right) {
  float smaller;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(left), "f"(right));
  return smaller;
}

// Takes each half by itself. It needs sm_90.
// ISA: max, #integer-arithmetic-instructions-max
__device__ __forceinline__ u32 max_u16x2(u32 left, u32 right) {
  u32 larger;
  asm("max.u16x2 %0, %1, %2;" : "=r"(larger) : "r"(left), "r"(right));
  return larger;
}
