// Accesses that say how the caches should treat them.
// "ISA" gives a section of https://docs.nvidia.com/cuda/parallel-thread-execution/ and its anchor.
#pragma once
#include "ptx/tma.cuh"

// Every write to global memory goes through L2, so this is safe while an earlier kernel may still write the box.
// ISA: cp.async.bulk.prefetch.tensor, #data-movement-and-conversion-instructions-cp-async-bulk-prefetch-tensor
__device__ __forceinline__ void tma_prefetch(const TensorMap* map, u32 x, u32 y, u32 z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map), "r"(x), "r"(y), "r"(z)
               : "memory");
}

// ISA: prefetch, prefetchu, #data-movement-and-conversion-instructions-prefetch-prefetchu
__device__ __forceinline__ void prefetch_to_l1(u64 address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// Makes this thread's later loads see what has reached L2, whatever an earlier kernel left in this SM's L1.
// ISA: membar/fence, #parallel-synchronization-and-communication-instructions-membar
__device__ __forceinline__ void invalidate_l1() {
#if __CUDA_ARCH__ >= 900  // Earlier GPUs have no PDL, and there every launch invalidates L1.
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

// ISA: st, #data-movement-and-conversion-instructions-st
__device__ __forceinline__ void store_past_l1(u64 address, uint4 words) {
  asm volatile("st.global.L1::no_allocate.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w)
               : "memory");
}
