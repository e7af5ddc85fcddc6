// How the warps of a CTA, or of a pair, wait for and signal each other. The pair's first CTA is its leader.
#pragma once
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"
#include "ptx/timer.cuh"
#include "ptx/warp.cuh"

constexpr u32 kCtas = CTAS;
constexpr u64 kPatienceNanoseconds = 30'000'000'000;
// A longer gap between two polls means that the whole kernel was suspended, as by a debugger.
constexpr u32 kLongestPollNanoseconds = 100'000'000;

__device__ __forceinline__ u32 pair_rank() { return kCtas == 1 ? 0 : cluster_rank(); }

// For a whole warp that is past `wait_for_previous_kernel`, so that the time counted is this kernel's own.
// A wait that would never end traps, which frees the GPU and reports an error.
__device__ __forceinline__ void await(const u64& barrier, u32 parity) {
  const u32 address = shared_address(&barrier);
  if (!barrier_try_wait(address, parity)) {
    u64 waited = 0;
    for (u32 before = wrapping_nanoseconds(); !barrier_try_wait(address, parity);) {
      const u32 now = wrapping_nanoseconds();
      waited += min(now - before, kLongestPollNanoseconds);
      before = now;
      if (waited > kPatienceNanoseconds) __trap();
    }
  }
  __syncwarp();
}

// The leader's copy of a barrier.
struct LeaderBarrier {
  u32 address;

  explicit __device__ __forceinline__ LeaderBarrier(const u64& own_copy)
      : address(kCtas == 1 ? shared_address(&own_copy) : in_cta(shared_address(&own_copy), 0)) {}

  __device__ __forceinline__ void arrive() const {
    kCtas == 1 ? barrier_arrive(address) : remote_barrier_arrive(address);
  }

  __device__ __forceinline__ void arrive_expecting(u32 bytes) const {
    kCtas == 1 ? barrier_arrive_expecting(address, bytes) : remote_barrier_arrive_expecting(address, bytes);
  }
};
