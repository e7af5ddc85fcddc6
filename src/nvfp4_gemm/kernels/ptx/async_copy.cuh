// cp.async: copies from global to shared memory, which a thread waits for in groups.
//
// They take no eviction policy: given one, ptxas 13.0 can encode the descriptor in an odd uniform register.
// "ISA" gives a section of https://docs.nvidia.com/cuda/parallel-thread-execution/ and its anchor.
#pragma once
#include "integers.cuh"

// Copies 16 bytes, or writes zeros, in which case `source` may be any aligned number.
// ISA: cp.async, #data-movement-and-conversion-instructions-cp-async
__device__ __forceinline__ void cp_async_16_zfill(u32 destination, u64 source, bool reads) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(
                   destination),
               "l"(source), "r"(u32(reads))
               : "memory");
}

// The copy is predicated, because an `if` would compile to a branch.
// ISA: cp.async, #data-movement-and-conversion-instructions-cp-async
__device__ __forceinline__ void cp_async_16_zfill_if(bool copies, u32 destination, u64 source, bool reads) {
  asm volatile(
      "{ .reg .pred p, q; setp.ne.u32 q, %0, 0; setp.eq.u32 p, %3, 0; "
      "@q cp.async.cg.shared.global.L2::128B [%1], [%2], 16, p; }"
      :
      : "r"(u32(copies)), "r"(destination), "l"(source), "r"(u32(reads))
      : "memory");
}

// Copies 8 bytes, or writes zeros. A 16-byte copy with a source size of 8 would do, but memcheck counts all 16 as read.
// ISA: cp.async, #data-movement-and-conversion-instructions-cp-async
__device__ __forceinline__ void cp_async_8_zfill(u32 destination, u64 source, bool reads) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, p; }" ::"r"(destination),
               "l"(source), "r"(u32(reads))
               : "memory");
}

// Copies fewer than four bytes, and fills the word with zeros.
// ISA: cp.async, #data-movement-and-conversion-instructions-cp-async
__device__ __forceinline__ void cp_async_4_zfill(u32 destination, u64 source, u32 bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source), "r"(bytes) : "memory");
}

// ISA: cp.async.commit_group, #data-movement-and-conversion-instructions-cp-async-commit-group
__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest `kGroups` groups.
// ISA: cp.async.wait_group, #data-movement-and-conversion-instructions-cp-async-wait-group
template <u32 kGroups>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}
