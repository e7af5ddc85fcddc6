// Before their first mainloop, the math warps of all CTAs convert the activations into scratch memory: from NVFP4 to
// float16 (dequant_unit.cuh), or from 16 bits to FP8 (fp8/row_unit.cuh). Unlike a separate kernel, this overlaps the
// scheduling and the first loads of weights.
//
// The units of work are divided into shares, one for each of the first CTAs. A CTA claims its own share with an atomic.
// If other shares are slow to finish, its warp 3 claims and converts any that are still free. So no CTA waits for one
// that is not resident.
//
// Storing everything takes microseconds. Where a warp has only one unit of NVFP4, the first k-tiles of every token,
// called the start, are therefore announced separately. The first tiles load them while the rest is being stored.
//
// These global counters follow the ones that the scheduler and the stream-K fixup use:
//
//   progress   counts each finished share, then each CTA that has seen them all; the last CTA clears every counter here
//   starts     counts the shares whose start is stored
//   claims[i]  is 1 once share i is claimed
#pragma once
#include "hopper/dequant_unit.cuh"
#include "hopper/fp8/row_unit.cuh"
#include "hopper/live_units.cuh"
#include "hopper/storage.cuh"

#if FP8
using Unit = RowUnit<Problem>;
#else
using Unit = DequantUnit;
#endif
using Live = LiveUnits<Unit::kTokens>;

__device__ __forceinline__ bool converts_activations(const Problem& problem) {
  return (NVFP4 || FP8) && problem.dequant_shares;
}

class Conversion {
 public:
  __device__ __forceinline__ Conversion(const Problem& problem, Storage& storage)
      : problem_(problem), storage_(storage), progress_(global_pointer<u32>(problem.counters) + gridDim.x / kCtas) {}

  __device__ __forceinline__ bool has_share() const { return blockIdx.x < shares(); }

  // Every math warp calls this. Neighbouring units go to different CTAs, so that even a few units use many SMs.
  __device__ __forceinline__ void convert_own_share(u32 math_warp) const {
    // A warp stays in its own warpgroup's buffer, since the other warpgroup's epilogue does not wait for it.
    constexpr u32 kWarpBytes = sizeof(Storage::results) / kMathWarps;
    static_assert(kBounceBytes <= kWarpBytes);
    u8* bounce = storage_.results[0] + math_warp * kWarpBytes;
    const u32 first_unit = math_warp * shares() + blockIdx.x;
    if (FP8 || problem_.dequant_units > math_warps())
      convert_units(first_unit, bounce);
    else
      convert_only_unit(first_unit, bounce);
    __syncwarp();
    mbarrier_arrive_if(lane_index() == 0, shared_address(&storage_.share_stored));
  }

  // Warp 2 calls this to wait for the start, or for everything. It also polls the barrier, because another CTA may
  // clear the counters before this thread has seen them full.
  __device__ __forceinline__ void wait(bool start_suffices) const {
    while (!mbarrier_test(shared_address(&storage_.activations_converted), 0) &&
           load_acquire(start_suffices ? starts() : progress_) < shares()) {
    }
    fence_proxy_async_global();
  }

  // Warp 3 does the claiming and the signalling, so that one device-wide fence serves all of the math warps.
  __device__ __forceinline__ void coordinate() const {
    const Live live = Live::find(problem_);
    pdl_wait();
    const bool leads = lane_index() == 0, owns_share = live.end && has_share() && !claim(blockIdx.x);
    cluster_wait();
    if (leads) {
      storage_.own_units = {live.first, owns_share ? live.end : 0};
      mbarrier_arrive(shared_address(&storage_.share_claimed));
      const auto announce_share = [&] {
        mbarrier_wait(shared_address(&storage_.share_stored), 0);
        red_inc_release(progress_, last_progress());
      };
      if (owns_share && announces_start()) {
        mbarrier_wait(shared_address(&storage_.start_stored), 0);
        red_inc_release(starts(), shares());
      } else if (owns_share) {
        announce_share();
      }
      mbarrier_arrive(shared_address(&storage_.share_announced));
      if (owns_share && announces_start()) announce_share();
    }
    __syncwarp();
    if (live.end == 0) return;
    for (u32 share; (share = wait_or_find_free()) != kNone;)
      if (!claim(share)) convert_alone(live, share);
    if (leads) {
      mbarrier_arrive(shared_address(&storage_.activations_converted));
      leave();
    }
    __syncwarp();
  }

 private:
  static constexpr u32 kNone = ~0u, kMaxPolls = 48;

  __device__ __forceinline__ u32 shares() const { return problem_.dequant_shares; }
  __device__ __forceinline__ u32 math_warps() const { return kMathWarps * shares(); }
  __device__ __forceinline__ u32 last_progress() const { return shares() + gridDim.x - 1; }
  __device__ __forceinline__ u32* starts() const { return progress_ + 1; }
  __device__ __forceinline__ u32* claims() const { return progress_ + 2; }
  __device__ __forceinline__ bool announces_start() const { return NVFP4 && problem_.dequant_start_k_tiles; }

  // A math warp calls this once, to learn which of its CTA's units are to be converted.
  __device__ __forceinline__ Live wait_for_claim() const {
    cluster_wait();
    mbarrier_wait(shared_address(&storage_.share_claimed), 0);
    return {storage_.own_units.x, storage_.own_units.y};
  }

  // The first MMA waits for every instruction here. So batches are short, and the warp sets its unit up before it knows
  // whether that is claimed, or belongs to a group.
  __device__ __forceinline__ void convert_only_unit(u32 index, u8* bounce) const {
    const u32 existing = min(index, problem_.dequant_units - 1);
    const auto is_due = [&] {
      const Live live = wait_for_claim();
      return index < live.end && live.next(problem_, index, math_warps()) == index;
    };
    Unit(problem_, activations_of_unit(problem_, existing), existing, bounce).convert<1>(is_due, [&] {
      if (!announces_start()) return;
      mbarrier_arrive_if(lane_index() == 0, shared_address(&storage_.start_stored));
      // More stores would hold up the fence that announces the start.
      mbarrier_wait(shared_address(&storage_.share_announced), 0);
    });
  }

  // Batches of NVFP4 are longer here, to keep more loads in flight.
  __device__ __forceinline__ void convert_units(u32 index, u8* bounce) const {
    Live live;
    const auto learn_live = [&] {
      live = wait_for_claim();
      return index < live.end ? live.next(problem_, index, math_warps()) : index;
    };
    // In FP8 a warp has few rows, so it sets up the first before the claim. But a large buffer is either mostly unused,
    // or so much work that this head start gains nothing.
    bool knows_live = NVFP4 || (problem_.sizes && problem_.dequant_units > 2 * math_warps());
    if (knows_live) index = learn_live();
#pragma unroll 1
    while (!knows_live || index < live.end) {
      const u32 existing = min(index, problem_.dequant_units - 1);
      const auto is_due = [&] { return knows_live || (learn_live() == index && index < live.end); };
      Unit(problem_, activations_of_unit(problem_, existing), existing, bounce).convert<2>(is_due, [] {});
      knows_live = true;
      index += math_warps();
      if (index < live.end) index = live.next(problem_, index, math_warps());
    }
  }

  // Claims a share, and returns whether it was taken already.
  __device__ __forceinline__ bool claim(u32 share) const {
    return uniform(lane_index() == 0 && atomicExch(claims() + share, 1));
  }

  // Returns kNone once every share is converted, or a share that nobody has claimed.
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

  __device__ __forceinline__ void convert_alone(const Live& live, u32 share) const {
#pragma unroll 1
    for (u32 index = share; (index = live.next(problem_, index, shares())) < live.end; index += shares()) {
      const Group& record = problem_.record(find_group(problem_, index));
      Unit(problem_, record, index, storage_.bounce).convert_in_few_registers();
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
