// Before they multiply, the math warps of all CTAs decode NVFP4 activations into scratch memory.
// That overlaps the scheduling and the first weights' loads, as a kernel of its own would not.
//
// There is a share of the units for each CTA, and whoever claims a share decodes it. A CTA claims its own.
// If the rest are slow to come it claims any that are free, so it never waits for a CTA that is not running.
//
// The counters after the scheduler's: progress, then a claim for each share. Progress goes up once for
// each share decoded, then once for each CTA that has seen them all. The last of those clears everything.
#pragma once
#include "activation_run.cuh"
#include "hopper/storage.cuh"

class DecodePhase {
 public:
  __device__ __forceinline__ DecodePhase(const Problem& problem, Storage& storage)
      : problem_(problem), storage_(storage), progress_(global_pointer<u32>(problem.counters) + gridDim.x / kCtas) {}

  // Every math warp calls it.
  __device__ __forceinline__ void run(u32 math_warp) const {
    for (u32 share = blockIdx.x; share != kNone; share = uniform(storage_.free_share)) {
      const bool leads = math_warp == 0 && lane_index() == 0;
      const bool was_claimed = leads && atomicExch(claims() + share, 1);
      if (decode_unless_claimed(share, math_warp, was_claimed)) {
        named_barrier_sync(kMathBarrier, kMathThreads);
        if (leads) count_release(progress_, last_progress());
        __syncwarp();
      }
      if (math_warp == 0) {
        const u32 free_share = await_or_find_free();
        if (leads) storage_.free_share = free_share;
        if (leads && free_share == kNone) barrier_arrive(shared_address(&storage_.activations_decoded));
        __syncwarp();
      }
      named_barrier_sync(kMathBarrier, kMathThreads);
    }
  }

  // One thread calls it, after `activations_decoded`.
  __device__ __forceinline__ void leave() const {
    if (count_in_order(progress_, last_progress()) != last_progress()) return;
#pragma unroll 4
    for (u32 share = 0; share < gridDim.x; ++share) claims()[share] = 0;
  }

 private:
  using Run = ActivationRun<kDecodeUnitTokens>;
  static constexpr u32 kNone = ~0u, kStepSlabs = 8, kMostPolls = 24;

  static __device__ __forceinline__ u32 last_progress() { return 2 * gridDim.x - 1; }
  __device__ __forceinline__ u32* claims() const { return progress_ + 1; }

  // Returns kNone once every share is decoded, or a share that nobody has claimed.
  __device__ __forceinline__ u32 await_or_find_free() const {
    u32 polls = 0;
#pragma unroll 1
    for (u32 tried = 0; uniform(load_acquire(progress_)) < gridDim.x; ++polls) {
      if (polls < min(problem_.patience, kMostPolls) || tried >= gridDim.x) continue;
      // From the last share down, as those CTAs start last.
      const u32 share = gridDim.x - 1 - tried - lane_index();
      const u32 free = __ballot_sync(kAllLanes, share < gridDim.x && load_acquire(claims() + share) == 0);
      if (free) return __shfl_sync(kAllLanes, share, __ffs(free) - 1);
      tried += 32;
    }
    return kNone;
  }

  // The answer to the claim is not needed until the first store, so the first unit's data travels meanwhile.
  __device__ __forceinline__ bool decode_unless_claimed(u32 share, u32 math_warp, bool was_claimed) const {
    // Neighbouring units go to different CTAs, so that a few units still spread over all of them.
    const u32 first_unit = math_warp * gridDim.x + share, units = problem_.decode_units;
#pragma unroll 1
    for (u32 unit = first_unit; unit == first_unit || unit < units; unit += kMathWarps * gridDim.x) {
      const Run run(problem_, min(unit, units - 1), problem_.decode_unit_slabs);
      const bool has_work = unit < units && run.has_token(problem_);
      if (has_work) run.prefetch();
      __syncwarp();
      if (unit == first_unit && named_barrier_any(kMathBarrier, kMathThreads, was_claimed)) return false;
#pragma unroll 1
      for (u32 slab = 0; has_work && slab < run.slabs(); slab += kStepSlabs) run.decode<kStepSlabs>(slab);
      __syncwarp();
    }
    return true;
  }

  const Problem& problem_;
  Storage& storage_;
  u32* const progress_;
};
