// Grouped NVFP4 GEMM on sm_90a for groups of a few tokens, where reading the weights takes nearly all the time.
//
// A tile is 128 weight rows by up to MAX_BLOCK_M tokens, with swap-AB, and a stage is 256 k of it. mma.sync
// adds the same products in the same order as wgmma, so the results have the same bits as hopper/gemm.cu's. A CTA needs
// half an SM, so under PDL the next kernel can wait in the other half.
//
//   warps  role
//   0-7    math warps: each multiplies 16 rows, and stores them after a tile's last stage
//   8-11   producers: each refills one stage, with weights by TMA and with tokens by TMA or by dequantizing them
//
//   shared memory (Storage)
//   105 KiB  a pipeline of four stages, each with weights, 16-bit tokens and a description of the tile
//   5 KiB    the barriers, and the prefix sum of the tiles
//
//   barrier        arrivals                                                  waited on by
//   __syncthreads  all warps, once they have counted the tiles               all warps
//   full[s]        33: warp 8 + s, one lane before and all after; the bytes  warps 0-7
//   empty[s]       256: the lanes of warps 0-7                               warp 8 + s
//
// Macros: PREPARED (or else NVFP4), NVFP4 or BFLOAT16 (activations), THREADS, MAX_BLOCK_M, SHARED_BYTES,
// TABLE_BYTES.
#include "hopper/narrow/mainloop.cuh"
#include "hopper/narrow/producer.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    hopper_narrow_gemm(const __grid_constant__ Arguments<Problem, TABLE_BYTES> arguments) {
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

  wait_for_groups(problem);
  storage.tile_sums.count(problem, tile_shape(), warp);
  __syncthreads();
  if (warp < kMathWarps) {
    pdl_wait();
    pdl_launch_dependents();
    Mainloop(storage).run(problem, warp);
  } else {
    produce_stages(problem, storage, warp - kMathWarps);
  }
}
