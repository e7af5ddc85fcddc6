// Memory is idle until the scheduler has found the first tile, so the first CTAs use that time to prefetch a small
// problem's activations to L2. With the host's schedule, each CTA prefetches its first weights too.
//
// This needs no PDL wait. Every write goes through L2, so a prefetch cannot make a later load stale.
#pragma once
#include "hopper/listed_schedule.cuh"

// Prefetches this CTA's part of a dense array, which is divided into 2^part_shift parts.
__device__ __forceinline__ void prefetch_part(u64 array, u32 bytes, u32 part_shift) {
  const u32 skipped = -u32(array) % 16, words = (max(bytes, skipped) - skipped) / 16;
  const u32 first = words * blockIdx.x >> part_shift, end = words * (blockIdx.x + 1) >> part_shift;
  if (first < end) tma_prefetch_1d(array + skipped + 16 * first, 16 * (end - first));
}

// A whole warp calls this, and each lane takes a group. A table in global memory is skipped, because the previous
// kernel may still be writing it.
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

// One thread calls it.
__device__ __forceinline__ void prefetch_weights(const Problem& problem) {
  const WorkTile tile = ListedSchedule::first_tile(problem);
  const u32 first_n = tile.first_n + cluster_rank() * kCtaN, k_tile = tile.first_k_tile & -kKTilesPerBlock;
  if (first_n >= tile.n || k_tile >= tile.end_k_tile) return;
  const Group& record = problem.record(tile.group);
  const u64 first_atom = u64(first_n / kAtomRows) * ceil_div(tile.k, kTileK) + k_tile;
  const u32 k_tiles = min(tile.end_k_tile - k_tile, PREFETCHED_K_TILES);
  if (PREPARED) return tma_prefetch_1d(record.weights + first_atom * kRepackedTileBytes, k_tiles * kRepackedTileBytes);
  tma_prefetch(problem.maps() + record.weight_map, k_tile * (kTileK / 2), first_n, 0);
  tma_prefetch_1d(record.weight_scales + first_atom * kAtomBytes, k_tiles * kAtomBytes);
}
