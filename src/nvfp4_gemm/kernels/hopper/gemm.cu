// Grouped NVFP4 GEMM for sm_90a: persistent and warp-specialized, in clusters of two CTAs, with stream-K and PDL.
//
// A cluster's tile is 256 weight rows by up to 256 tokens. With swap-AB, the weights are wgmma's A operand, and are
// dequantized on their way into registers. The 16-bit activations are its B operand, in shared memory.
// In FP8 the same pipelines carry E4M3 (precision.cuh). For smaller groups, see medium/, narrow/ and relay/.
//
//   warps  role
//   0      schedules tiles for the cluster (first CTA only)
//   1      loads this CTA's 128 weight rows and their scales by TMA, 256 k to a stage
//   2      loads activations by TMA multicast to both CTAs, 64 to 256 k to a stage
//   3      signals other clusters when converted activations or stream-K partials are stored
//   4-11   two math warpgroups of 64 rows each, which run the mainloop and the epilogue.
//          First they may convert a share of the activations from NVFP4, or to FP8 (conversion.cuh)
//
//   shared memory (Storage)
//   72 KiB   weight pipeline, four stages
//   135 KiB  activation pipeline (a little less in FP8), four to eight stages sized by the tile
//   16 KiB   the epilogue's staging buffers, one for each warpgroup
//   1 KiB    tile queue, barriers, the scheduler's totals
//
//   barrier                  arrivals                            waited on by
//   weights_full[s]          warp 1, and the bytes               math warps
//   weights_empty[s]         256: this CTA's math threads        warp 1
//   activations_full[s]      warp 2 of both CTAs, and the bytes  math warps
//   activations_empty[s]     16: the math warps of both CTAs     warp 2
//   tile_wanted              warp 1, near the end of a tile      warp 0
//   partials_stored          8: this CTA's math warps            warp 3
//   share_claimed            warp 3                              math warps
//   start_stored             8: this CTA's math warps            warp 3
//   share_stored             8: this CTA's math warps            warp 3
//   share_announced          warp 3, after its first fence       warp 1, and math warps that have stored a start
//   activations_converted    warp 3, once every share is done    warp 2, and in FP8 the math warps
//   named barriers 1, 2      a math warpgroup, in its epilogue   the same
//   named barrier 3          the math warps, before the tiles    the same
//   queue                    see tile_queue.cuh
//
// Before it exits, a CTA waits for every arrival that its peer still owes it.
//
// Macros: PREPARED (weights in the repacked layout, not raw), NVFP4, BFLOAT16 or FP8 (activations), CTAS,
// THREADS, MATH_WARPS, BLOCK_M_STEP, MIN_BLOCK_M, MAX_BLOCK_M, BOX_TOKENS, DEQUANT_UNIT_TOKENS, PREFETCHED_K_TILES,
// SHARED_BYTES, TABLE_BYTES.
#include "hopper/epilogue.cuh"
#include "hopper/listed_schedule.cuh"
#include "hopper/mainloop.cuh"
#include "hopper/prefetch_activations.cuh"
#include "hopper/producers.cuh"

// Warp 3 needs 64 registers to convert activations. With 72 and 216, ptxas serializes the wgmmas. Starting with 160
// also leaves room on the SM for a CTA of fp8/quantize_rows.cu.
constexpr bool kConverts = NVFP4 || FP8;
constexpr u32 kRegisters = kConverts ? 160 : 168;
constexpr u32 kProducerRegisters = kConverts ? 64 : 56, kMathRegisters = kConverts ? 208 : 224;
static_assert(kProducerRegisters + 2 * kMathRegisters == 3 * kRegisters);

__device__ __forceinline__ void compute_tiles(const Problem& problem, Storage& storage) {
  const u32 thread = threadIdx.x - 128;
  Mainloop mainloop(storage, thread);
  for (u32 iter = 0;; ++iter) {
    const Tile& tile = storage.queue.wait_tile(iter);
    const u32 tokens = uniform(tile.tokens);
    if (tokens == 0) return;
    const u32 first_k_tile = uniform(tile.first_k_tile), end_k_tile = uniform(tile.end_k_tile);
    if (FP8 && converts_activations(problem)) mbarrier_wait(shared_address(&storage.activations_converted), 0);
    const float2 row_scales = load_row_scales(tile, problem, thread);

    if (end_k_tile == 0) {
      const float zeros[Accumulators::kCount] = {};
      Accumulators::write<0, Accumulators::kCount>(zeros);
    } else {
      if (first_k_tile > 0) Fixup::load(problem, tokens, thread);
      mainloop.run(tokens, first_k_tile, end_k_tile);
    }

    const Destination& destination = storage.queue.wait_destination(iter);
    const bool stores_partials = end_k_tile < uniform(tile.k_tiles());
    if (stores_partials)
      Fixup::store(problem, tokens, thread);
    else
      store_tile(tile, destination, row_scales, problem, storage, thread);
    __syncwarp();
    if (lane_index() == 0) {
      if (stores_partials) mbarrier_arrive(shared_address(&storage.partials_stored));
      storage.queue.release(iter);
    }
  }
}

// Initializing a barrier takes a thread tens of cycles, so warps 1 and 2 share the work.
__device__ __forceinline__ void init_weight_barriers(Storage& storage) {
#pragma unroll
  for (u32 stage = 0; stage < kWeightStages; ++stage) {
    mbarrier_init(shared_address(&storage.weights_full[stage]), 1);
    mbarrier_init(shared_address(&storage.weights_empty[stage]), kMathThreads);
  }
#pragma unroll
  for (u32 stage = 0; stage < storage.queue.kStages; ++stage) storage.queue.init_stage(stage, kMathWarps + 3);
  fence_mbarrier_init();
}

__device__ __forceinline__ void init_other_barriers(Storage& storage) {
#pragma unroll
  for (u32 stage = 0; stage < kMaxActivationStages; ++stage) {
    mbarrier_init(shared_address(&storage.activations_full[stage]), kCtas);
    mbarrier_init(shared_address(&storage.activations_empty[stage]), kCtas * kMathWarps);
  }
  mbarrier_init(shared_address(&storage.tile_wanted), 1);
  mbarrier_init(shared_address(&storage.partials_stored), kMathWarps);
  mbarrier_init(shared_address(&storage.share_claimed), 1);
  mbarrier_init(shared_address(&storage.start_stored), kMathWarps);
  mbarrier_init(shared_address(&storage.share_stored), kMathWarps);
  mbarrier_init(shared_address(&storage.share_announced), 1);
  mbarrier_init(shared_address(&storage.activations_converted), 1);
  fence_mbarrier_init();
}

// Each warp does the matching cluster_wait as late as it can, just before it first touches an mbarrier. For that reason
// schedule_tiles, coordinate and convert_own_share each contain one.
__device__ __forceinline__ void begin_with_producers(const Problem& problem, Storage& storage, u32 warp) {
  prefetch_sizes(problem);
  if (warp == 1 && elect_one()) init_weight_barriers(storage);
  if (warp == 2 && elect_one()) init_other_barriers(storage);
  __syncwarp();
  cluster_arrive_relaxed();
  if (warp == 2) prefetch_activations(problem);
  if (warp == 1 && problem.schedule_offset && elect_one()) prefetch_weights(problem);
  __syncwarp();
  // Under PDL, sizes that travel in the parameters are scheduled while the previous kernel is still running.
  wait_for_sizes(problem);
  pdl_launch_dependents();
}

extern "C" __global__ void __maxnreg__(kRegisters) __cluster_dims__(kCtas, 1, 1)
    hopper_gemm(const __grid_constant__ Arguments<Problem, TABLE_BYTES> arguments) {
  Accumulators::declare();
  extern __shared__ __align__(1024) u8 shared[];
  Storage& storage = *reinterpret_cast<Storage*>(shared);
  const Problem& problem = arguments.problem;
  const u32 warp = warp_index();
  if (shared_address(shared) % 1024) __trap();
  const Conversion conversion(problem, storage);

  // The scheduler needs the math warps only for over 32 groups. Every instruction that they skip brings the first MMA
  // nearer.
  if (warp >= 4 && problem.group_count <= 32 && !problem.table) {
    cluster_arrive_relaxed();
  } else {
    begin_with_producers(problem, storage, warp);
    const bool schedules = warp == 0 && cluster_rank() == 0;
    TileScheduler scheduler(problem, storage.schedule, blockIdx.x / kCtas, gridDim.x / kCtas,
                            schedules && !problem.schedule_offset);
    if (warp < 4) {
      setmaxnreg_dec<kProducerRegisters>();
      if (schedules && problem.schedule_offset) return schedule_tiles(problem, storage, ListedSchedule(problem));
      if (schedules) return schedule_tiles(problem, storage, scheduler);
      if (warp == 3 && converts_activations(problem))
        conversion.coordinate();
      else
        cluster_wait();
      if (elect_one()) {
        if (warp == 1) load_weights(problem, storage);
        if (warp == 2) load_activations(problem, storage);
        if (warp == 3) release_tiles(problem, storage);
      }
      return;
    }
  }

  if (converts_activations(problem) && conversion.has_share())
    conversion.convert_own_share(warp - 4);
  else
    cluster_wait();
#if FP8
  static_assert(kMathThreads == MagnitudeTable::kEntries);
  storage.magnitudes.fill(threadIdx.x - 128);
  named_barrier_sync(kMathBarrier, kMathThreads);
#endif
  pdl_wait();
  pdl_launch_dependents();
  setmaxnreg_inc<kMathRegisters>();
  compute_tiles(problem, storage);
}
