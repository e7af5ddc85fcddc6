// Ways to stop NVVM and ptxas from reordering the source's instructions.
// "ISA" gives a section of https://docs.nvidia.com/cuda/parallel-thread-execution/ and its anchor.
#pragma once
#include "integers.cuh"

// `pmevent` only signals a profiler's counter, but ptxas moves no instruction across it.
// ISA: pmevent, #miscellaneous-instructions-pmevent
__device__ __forceinline__ void scheduling_fence() { asm volatile("pmevent 0;"); }

// Runs every iteration of `body` before any later work.
template <u32 kCount, class Body>
__device__ __forceinline__ void in_lockstep(Body body) {
#pragma unroll
  for (u32 i = 0; i < kCount; ++i) body(i);
  scheduling_fence();
}

// Stops NVVM from sinking the computation of a value down to its first use.
__device__ __forceinline__ float pinned(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

// Keeps a constant in a register, where ptxas would rematerialize it for each use. Our CTAs are one-dimensional, so
// threadIdx.z is zero, but the compiler cannot know that.
__device__ __forceinline__ u32 held(u32 constant) { return constant + threadIdx.z; }
