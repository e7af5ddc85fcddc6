// The GPU's wall clock.
#pragma once
#include "integers.cuh"

// Wraps every 4.3 s, so only differences mean anything.
__device__ __forceinline__ u32 wrapping_nanoseconds() {
  u32 nanoseconds;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(nanoseconds));
  return nanoseconds;
}
