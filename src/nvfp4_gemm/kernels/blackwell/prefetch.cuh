// L2 prefetches for a CTA that has started while the previous kernel still runs. They are safe before the PDL wait.
#pragma once
#include "blackwell/storage.cuh"
#include "ptx/cache_hints.cuh"

constexpr u32 kScaleElementBytes = 8;  // a box has at most 256 elements along an axis

__device__ __forceinline__ u32 data_coordinate(u32 k_block) { return k_block * kRowBytes; }
__device__ __forceinline__ u32 scale_coordinate(u32 k_block) { return k_block * (kSfBlockBytes / kScaleElementBytes); }

// One thread calls this, for this CTA's rows of the tile.
__device__ __forceinline__ void prefetch_weights(const Tile& tile, u32 k_block) {
  const u32 first_n = tile.first_n + pair_rank() * kCtaN;
  tma_prefetch(tile.maps + kWeightMap, data_coordinate(k_block), first_n, tile.expert);
  tma_prefetch(tile.maps + kWeightScaleMap, scale_coordinate(k_block), first_n / kAtomRows, tile.expert);
}

#if LISTED
// One warp calls this. A CTA fills its SM, so only the first few workers find idle SMs and start early. They share out
// the first tiles of all workers, and any other worker takes only its own. Prefetches queue in front of loads, so they
// stop as soon as the previous kernel has ended.
__device__ __forceinline__ void prefetch_first_tiles(const Parameters& parameters, const Storage& storage,
                                                     const Tiles& tiles) {
  const ListedSchedule& schedule = parameters.schedule;
  const u32 worker = blockIdx.x / kCtas, workers = gridDim.x / kCtas;
  const u32 step = worker < schedule.early_workers ? schedule.early_workers : workers;
#pragma unroll 1
  for (u32 k_block = 0; k_block < schedule.prefetched_k_blocks; ++k_block) {
#pragma unroll 1
    for (u32 number = worker; number < workers; number += step) {
      if (__any_sync(kAllLanes, mbarrier_test(shared_address(&storage.previous_ended), 0))) return;
      const Tile tile = tiles.at(number);
      if (k_block < tile.k_blocks() && elect_one()) {
        prefetch_weights(tile, k_block);
        if (tile.first_n == 0) {  // The other tiles along N have the same tokens.
          tile.for_each_token_box([&](u32 row, u32 map) {
            tma_prefetch(tile.maps + map, data_coordinate(k_block), tile.token_in_row(row), 0);
          });
#pragma unroll 1
          for (u32 sf_block = pair_rank(); sf_block < tile.token_sf_blocks(); sf_block += kCtas)
            tma_prefetch(tile.maps + kTokenScaleMap, scale_coordinate(k_block), tile.first_sf_block + sf_block, 0);
        }
      }
    }
  }
}
#endif
