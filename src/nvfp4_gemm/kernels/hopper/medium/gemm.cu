// Grouped NVFP4 GEMM on sm_90a for groups of tens of tokens, or a short K, where what a tile costs besides its MMAs
// weighs most. Four warpgroups hide each other's dequantizing and epilogue.
//
// A tile is 256 prepared weight rows by up to 96 tokens, with swap-AB. The results have the same bits as
// hopper/gemm.cu's. NVFP4 tokens are dequantized straight into shared memory, so CTAs know nothing of each other.
//
//   warps  role
//   0-15   four math warpgroups of 64 rows. Each warp stores its own 16
//   16-19  producers: each refills one stage, with weights by TMA and with tokens by cp.async or by dequantizing them
//
//   shared memory (Storage)
//   208 KiB  a pipeline of four stages, each with 128 to 256 k of the weights and of the 16-bit tokens
//   8 KiB    the epilogue's staging buffers, one for each warp
//   2 KiB    each stage's tile, the barriers, and the tiles in each run of groups
//
//   barrier        arrivals                                                   waited on by
//   __syncthreads  all warps, once they have counted the tiles                all warps
//   full[s]        33: warp 16 + s, one lane before and all after; the bytes  warps 0-15
//   empty[s]       512: the lanes of warps 0-15                               warp 16 + s
//
// Macros: PREPARED (always 1), NVFP4, BFLOAT16 or FP8 (activations), THREADS, BLOCK_N, MAX_BLOCK_M, TILE_COST,
// SHARED_BYTES, TABLE_BYTES.
#include "hopper/medium/mainloop.cuh"
#include "hopper/medium/producer.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hopper_medium_gemm(const __grid_constant__ Arguments<Problem, TABLE_BYTES> arguments) {
  Accumulators::declare();
  extern __shared__ __align__(1024) u8 shared[];
  Storage& storage = *reinterpret_cast<Storage*>(shared);
  const Problem& problem = arguments.problem;
  const u32 warp = warp_index();
  if (warp >= kMathWarps && elect_one()) {
    mbarrier_init(shared_address(&storage.full[warp - kMathWarps]), 1 + 32);
    mbarrier_init(shared_address(&storage.empty[warp - kMathWarps]), 32 * kMathWarps);
    fence_mbarrier_init();
  }
  __syncwarp();
#if FP8
  if (threadIdx.x < MagnitudeTable::kEntries) storage.magnitudes.fill(threadIdx.x);
#endif

  wait_for_groups(problem);
  storage.tile_counts.count(problem, warp);
  __syncthreads();
  // In FP8 the math warps also hold the rows' scales, and the producers have registers to spare.
  if (warp < kMathWarps) {
    if (FP8) setmaxnreg_inc<104>();
    pdl_wait();
    pdl_launch_dependents();
    Mainloop(storage, warp).run(problem);
  } else {
    if (FP8) setmaxnreg_dec<64>();
    produce_stages(problem, storage, warp - kMathWarps);
  }
}
