// Brings a small problem's dense activations into L2 while a kernel sets itself up. The first `prefetch_ctas` CTAs
// share the work, and that is zero or a power of two.
//
// This needs no PDL wait. Every write goes through L2, so a prefetch cannot make a later load stale.
// Macros: NVFP4.
#pragma once
#include "problem.cuh"
#include "ptx/tma.cuh"

// Prefetches this CTA's part of a dense array, which is divided into 2^part_shift parts.
__device__ __forceinline__ void prefetch_part(u64 array, u32 bytes, u32 part_shift) {
  const u32 skipped = -u32(array) % 16, words = (max(bytes, skipped) - skipped) / 16;
  const u32 first = words * blockIdx.x >> part_shift, end = words * (blockIdx.x + 1) >> part_shift;
  if (first < end) tma_prefetch_1d(array + skipped + 16 * first, 16 * (end - first));
}

// A whole warp calls this, and each lane takes a group. A table in global memory is skipped, because this comes
// before `wait_for_sizes`.
template <class Problem>
__device__ __forceinline__ void prefetch_activations(const Problem& problem) {
  if (blockIdx.x < problem.prefetch_ctas && !problem.table && lane_index() < problem.records()) {
    const Group& record = problem.record(lane_index());
    const u32 part_shift = __ffs(problem.prefetch_ctas) - 1;
    const u32 values = record.tokens * record.k;
    prefetch_part(record.activations, NVFP4 ? values / 2 : values * 2, part_shift);
    if (NVFP4)
      prefetch_part(record.activation_scales,
                    record.activation_scale_stride == kBlockedScales
                        ? ceil_div(record.tokens, kAtomRows) * ceil_div(record.k, kTileK) * kAtomBytes
                        : values / kScaleK,
                    part_shift);
  }
  __syncwarp();
}
