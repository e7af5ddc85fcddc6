// Before their first mainloop, the math warps of all CTAs dequantize NVFP4 activations into scratch memory. Unlike a
// separate kernel, this overlaps the scheduling and the first loads of weights.
//
// The units of work (dequant_unit.cuh) are divided into shares, one for each of the first CTAs. A CTA claims
// its own share with an atomic. If other shares are slow to finish, its warp 3 claims and dequantizes any that are
// still free. So no CTA waits for one that is not resident.
//
// Storing everything takes microseconds. The first k-tiles of every token, called the start, are therefore announced
// separately, and the first tiles load them while the rest is being stored.
//
// These global counters follow the ones that the scheduler and the stream-K fixup use:
//
//   progress   counts each finished share, then each CTA that has seen them all; the last CTA clears every counter here
//   starts     counts the shares whose start is stored
//   claims[i]  is 1 once share i is claimed
#pragma once
#include "hopper/dequant_unit.cuh"
#include "hopper/live_units.cuh"
#include "hopper/storage.cuh"

__device__ __forceinline__ bool dequantizes_activations(const Problem& problem) {
  return NVFP4 && problem.dequant.out;
}

class DequantPhase {
 public:
  __device__ __forceinline__ DequantPhase(const Problem& problem, Storage& storage)
      : problem_(problem), storage_(storage), progress_(global_pointer<u32>(problem.counters) + gridDim.x / kCtas) {}

  __device__ __forceinline__ bool has_share() const { return blockIdx.x < shares(); }

  // Every math warp calls this. Neighbouring units go to different CTAs, so that even a few units use many SMs. Only
  // the stores need the claim, so the first loads are issued before the wait for it.
  __device__ __forceinline__ void dequantize_own_share(u32 math_warp) const {
    const LiveUnits live(problem_);
    if (live.end == 0) return cluster_wait();
    const u32 unit_step = kMathWarps * shares(), batch_k_tiles = problem_.dequant.batch_k_tiles;
    const u32 bounce = shared_address(storage_.results[math_warp / 4]) + math_warp % 4 * kBounceBytes;
    const u32 first_unit = live.next(live.first + math_warp * shares() + blockIdx.x, unit_step);
#pragma unroll 1
    for (u32 unit = first_unit; unit == first_unit || unit < live.end;) {
      const DequantUnit own(problem_, min(unit, live.end - 1), bounce);
      u32 next = own.first_k_tile(), end = unit < live.end ? own.end_k_tile() : 0;
      own.prefetch(next + own.step(), end);
      const bool is_first_unit = unit == first_unit;
      unit = live.next(unit + unit_step, unit_step);
      bool owes_start = unit >= live.end;
      pdl_wait();
      // A turn loads one batch and stores the one before. With a second place that loads, ptxas would move its results
      // one by one, and so wait for each load before it issued the next.
      DequantUnit::Batch<DEQUANT_BATCH_K_TILES> batch{};
#pragma unroll 1
      for (bool is_first_turn = true;; is_first_turn = false, next += own.step()) {
        const auto current = batch;
        batch = own.load<DEQUANT_BATCH_K_TILES>(next, min(next + batch_k_tiles, end));
        if (is_first_turn) {
          if (is_first_unit) cluster_wait();
          mbarrier_wait(shared_address(&storage_.share_claimed), 0);
          if (storage_.share_was_taken) end = 0;
          continue;
        }
        own.store(current, next - own.step(), min(next - own.step() + batch_k_tiles, end));
        __syncwarp();
        if (owes_start && next >= min(u32(problem_.dequant_start_k_tiles), end)) {
          owes_start = false;
          mbarrier_arrive_if(lane_index() == 0, shared_address(&storage_.start_stored));
          if (next < end && announces_start()) pause_for_first_loads();
        }
        if (next >= end) break;
      }
    }
    mbarrier_arrive_if(lane_index() == 0, shared_address(&storage_.share_stored));
  }

  // Warp 2 calls this to wait for the start, or for everything. It also polls the barrier, because another CTA may
  // clear the counters before this thread has seen them full.
  __device__ __forceinline__ void wait(bool start_suffices) const {
    while (!mbarrier_test(shared_address(&storage_.activations_dequantized), 0) &&
           load_acquire(start_suffices ? starts() : progress_) < shares()) {
    }
    fence_proxy_async_global();
  }

  // Warp 3 does the claiming and the signalling, so that the math warps never wait for a device-wide fence.
  __device__ __forceinline__ void coordinate() const {
    const LiveUnits live(problem_);
    if (live.end == 0) return cluster_wait();
    pdl_wait();
    const bool leads = lane_index() == 0, was_taken = has_share() && claim(blockIdx.x);
    cluster_wait();
    if (leads && has_share()) {
      storage_.share_was_taken = was_taken;
      mbarrier_arrive(shared_address(&storage_.share_claimed));
      if (announces_start() && !was_taken) {
        mbarrier_wait(shared_address(&storage_.start_stored), 0);
        red_inc_release(starts(), shares());
      }
      mbarrier_wait(shared_address(&storage_.share_stored), 0);
      if (!was_taken) red_inc_release(progress_, last_progress());
    }
    __syncwarp();
    for (u32 share; (share = wait_or_find_free()) != kNone;)
      if (!claim(share)) dequantize_alone(live, share);
    if (leads) {
      mbarrier_arrive(shared_address(&storage_.activations_dequantized));
      leave();
    }
    __syncwarp();
  }

 private:
  static constexpr u32 kNone = ~0u, kMaxPolls = 48, kMaxPauses = 200;

  __device__ __forceinline__ u32 shares() const { return problem_.dequant_shares; }
  __device__ __forceinline__ u32 last_progress() const { return shares() + gridDim.x - 1; }
  __device__ __forceinline__ u32* starts() const { return progress_ + 1; }
  __device__ __forceinline__ u32* claims() const { return progress_ + 2; }
  __device__ __forceinline__ bool announces_start() const { return problem_.dequant_start_k_tiles; }

  // Stops storing until the first tile's loads are issued, because they would queue behind the stores. The pause is
  // bounded, since those loads may be waiting for a CTA that is not resident.
  __device__ __forceinline__ void pause_for_first_loads() const {
#pragma unroll 1
    for (u32 polls = min(u32(problem_.spin_limit), kMaxPauses); polls; --polls)
      if (mbarrier_test(shared_address(&storage_.rest_wanted), 0)) break;
    __syncwarp();
  }

  // Claims a share, and returns whether it was taken already.
  __device__ __forceinline__ bool claim(u32 share) const {
    return uniform(lane_index() == 0 && atomicExch(claims() + share, 1));
  }

  // Returns kNone once every share is dequantized, or a share that nobody has claimed.
  __device__ __forceinline__ u32 wait_or_find_free() const {
    u32 polls = 0;
#pragma unroll 1
    for (u32 tried = 0; uniform(load_acquire(progress_)) < shares(); ++polls) {
      if (polls < min(u32(problem_.spin_limit), kMaxPolls) || tried >= shares()) continue;
      // The search goes from the last share down, because those CTAs are the last to start.
      const u32 share = shares() - 1 - tried - lane_index();
      const u32 free = __ballot_sync(kAllLanes, share < shares() && load_acquire(claims() + share) == 0);
      if (free) return __shfl_sync(kAllLanes, share, __ffs(free) - 1);
      tried += 32;
    }
    return kNone;
  }

  __device__ __forceinline__ void dequantize_alone(const LiveUnits& live, u32 share) const {
#pragma unroll 1
    for (u32 unit = live.first + share; (unit = live.next(unit, shares())) < live.end; unit += shares()) {
      const DequantUnit own(problem_, unit, shared_address(storage_.bounce));
      const u32 end = own.end_k_tile();
      own.prefetch(own.first_k_tile(), end);
#pragma unroll 1
      for (u32 first = own.first_k_tile(); first < end; first += own.step()) {
        const u32 batch_end = min(first + problem_.dequant.batch_k_tiles, end);
#pragma unroll 1
        for (u32 k_tile = first; k_tile < batch_end; k_tile += 2)
          own.store(own.load<2>(k_tile, batch_end), k_tile, batch_end);
      }
      __syncwarp();
    }
    if (lane_index() == 0) red_inc_release(progress_, last_progress());
    __syncwarp();
  }

  __device__ __forceinline__ void leave() const {
    if (atom_inc_acq_rel(progress_, last_progress()) != last_progress()) return;
    store_relaxed(starts(), 0);
#pragma unroll 4
    for (u32 share = 0; share < shares(); ++share) claims()[share] = 0;
  }

  const Problem& problem_;
  Storage& storage_;
  u32* const progress_;
};
