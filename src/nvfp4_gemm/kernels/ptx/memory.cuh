// Loads, stores and fences that C++ cannot spell. Shared memory is named by 32-bit addresses.
// "ISA" gives a section of https://docs.nvidia.com/cuda/parallel-thread-execution/ and its anchor.
#pragma once
#include "integers.cuh"

__device__ __forceinline__ u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Returns the address of the same shared memory location in another CTA of the cluster.
// ISA: mapa, #data-movement-and-conversion-instructions-mapa
__device__ __forceinline__ u32 mapa(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// ISA: ld, #data-movement-and-conversion-instructions-ld
__device__ __forceinline__ u16 ld_shared_u16(u32 address) {
  u16 half;
  asm volatile("ld.shared.u16 %0, [%1];" : "=h"(half) : "r"(address) : "memory");
  return half;
}

// ISA: ld, #data-movement-and-conversion-instructions-ld
__device__ __forceinline__ u32 ld_shared(u32 address) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// ISA: ld, #data-movement-and-conversion-instructions-ld
__device__ __forceinline__ uint2 ld_shared_v2(u32 address) {
  uint2 words;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words.x), "=r"(words.y) : "r"(address) : "memory");
  return words;
}

// ISA: ld, #data-movement-and-conversion-instructions-ld
__device__ __forceinline__ uint4 ld_shared_v4(u32 address) {
  uint4 words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

// ISA: st, #data-movement-and-conversion-instructions-st
__device__ __forceinline__ void st_shared(u32 address, u32 word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

// Stores four 8 x 8 matrices of 16-bit values. Lane l names row l % 8 of matrix l / 8.
// ISA: stmatrix, #warp-level-matrix-instructions-stmatrix
__device__ __forceinline__ void stmatrix_x4(u32 address, uint4 matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(matrices.x),
               "r"(matrices.y), "r"(matrices.z), "r"(matrices.w)
               : "memory");
}

// Stores them transposed.
// ISA: stmatrix, #warp-level-matrix-instructions-stmatrix
__device__ __forceinline__ void stmatrix_x4_trans(u32 address, uint4 matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(matrices.x),
               "r"(matrices.y), "r"(matrices.z), "r"(matrices.w)
               : "memory");
}

// Stores two such matrices. Lanes 0 to 15 name their rows.
// ISA: stmatrix, #warp-level-matrix-instructions-stmatrix
__device__ __forceinline__ void stmatrix_x2_trans(u32 address, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(first), "r"(second)
               : "memory");
}

// The load is predicated, because an `if` would compile to a branch.
// ISA: ld, #data-movement-and-conversion-instructions-ld
__device__ __forceinline__ void ld_shared_v4_if(bool loads, u32 address, uint4& words) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.shared.v4.b32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "r"(u32(loads)), "r"(address)
               : "memory");
}

// Loads two words and a byte, or else returns zeros. It uses predicates, as an `if` would compile to a branch.
// ISA: ld, #data-movement-and-conversion-instructions-ld
__device__ __forceinline__ uint3 ld_global_block_if(bool loads, u64 words, u64 byte) {
  uint3 loaded{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.b32 %0, [%4]; @p ld.global.b32 %1, [%4 + 4]; "
      "@p ld.global.u8 %2, [%5]; }"
      : "+r"(loaded.x), "+r"(loaded.y), "+r"(loaded.z)
      : "r"(u32(loads)), "l"(words), "l"(byte)
      : "memory");
  return loaded;
}

// These return zeros if they do not load.
// ISA: ld, #data-movement-and-conversion-instructions-ld
__device__ __forceinline__ uint2 ld_global_v2_if(bool loads, u64 address) {
  uint2 loaded{};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.v2.b32 {%0, %1}, [%3]; }"
               : "+r"(loaded.x), "+r"(loaded.y)
               : "r"(u32(loads)), "l"(address)
               : "memory");
  return loaded;
}

__device__ __forceinline__ uint4 ld_global_v4_if(bool loads, u64 address) {
  uint4 loaded{};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(loaded.x), "+r"(loaded.y), "+r"(loaded.z), "+r"(loaded.w)
               : "r"(u32(loads)), "l"(address)
               : "memory");
  return loaded;
}

// Stores into a CTA of the cluster, and credits the bytes to a barrier there.
// ISA: st.async, #data-movement-and-conversion-instructions-st-async
__device__ __forceinline__ void st_async(u32 address, uint4 words, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(barrier)
      : "memory");
}

// The store is predicated, because an `if` would compile to a branch.
// ISA: st, #data-movement-and-conversion-instructions-st
__device__ __forceinline__ void store_global_if(bool stores, u64 address, uint4 words) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(u32(stores)),
               "l"(address), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// This form also gives L2 an eviction policy.
// ISA: st, #data-movement-and-conversion-instructions-st
__device__ __forceinline__ void store_global_if(bool stores, u64 address, uint4 words, u64 policy) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.L2::cache_hint.v4.b32 [%1], {%2, %3, %4, %5}, %6; }"
               :
               : "r"(u32(stores)), "l"(address), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "l"(policy)
               : "memory");
}

// ISA: ld, #data-movement-and-conversion-instructions-ld
__device__ __forceinline__ u32 load_acquire(const u32* address) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// Use this for a word that another thread may be polling, where a plain store would be a data race.
// ISA: st, #data-movement-and-conversion-instructions-st
__device__ __forceinline__ void store_relaxed(u32* address, u32 value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

// Adds one, and wraps from `last` to zero.
// ISA: red, #parallel-synchronization-and-communication-instructions-red
__device__ __forceinline__ void red_inc_release(u32* address, u32 last) {
  asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" ::"l"(address), "r"(last) : "memory");
}

// Increments like `red_inc_release`, but also acquires, and returns the previous count.
// ISA: atom, #parallel-synchronization-and-communication-instructions-atom
__device__ __forceinline__ u32 atom_inc_acq_rel(u32* address, u32 last) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(address), "r"(last) : "memory");
  return before;
}

// ISA: membar/fence, #parallel-synchronization-and-communication-instructions-membar
__device__ __forceinline__ void fence_cluster() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }

// Orders this thread's ordinary shared accesses before later ones in the async proxy, which TMA and the MMAs use.
// ISA: membar/fence, #parallel-synchronization-and-communication-instructions-membar
__device__ __forceinline__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders the global writes that this thread has acquired before later TMA loads.
// ISA: membar/fence, #parallel-synchronization-and-communication-instructions-membar
__device__ __forceinline__ void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Stops the compiler from computing a whole series of addresses ahead, in registers that are not free.
__device__ __forceinline__ u64 opaque(u64 address) {
  asm volatile("" : "+l"(address));
  return address;
}

// Stops the compiler from rematerializing a value at each of its uses.
__device__ __forceinline__ u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// ISA: prefetch, prefetchu, #data-movement-and-conversion-instructions-prefetch-prefetchu
__device__ __forceinline__ void prefetch_to_l2(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Lets ptxas use global instructions on an address that came out of a table.
// `__cvta_global_to_generic` would say the same, but NVRTC 13.0 can loop forever on it.
template <class T>
__device__ __forceinline__ T* global_pointer(u64 address) {
  T* pointer = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}
