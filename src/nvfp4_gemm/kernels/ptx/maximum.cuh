// A maximum that NaN does not hide from.
#pragma once

// NaN if either is. `fmaxf` would return the other.
__device__ __forceinline__ float max_or_nan(float left, float right) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(left), "f"(right));
  return larger;
}
