// A schedule that the host has worked out, for a short list of groups. scheduler.cuh would find much the same one, but
// would take over two microseconds, during which the whole CTA waits. hopper/schedule.py packs these structs.
#pragma once
#include "hopper/storage.cuh"

// Some tokens of a group. Its tiles follow each other along N.
struct alignas(4) MBlock {
  u8 group, last_token;  // the second counts from `first_token`
  u16 first_token;
};

// A worker runs consecutive tiles. It may do only the head of its first one, and only the tail of its last.
struct alignas(16) WorkerTiles {
  MBlock m_block;
  u16 next_m_block;  // in the array that follows the workers
  u16 n_block, tiles;
  u16 end_k_tile, first_k_tile;
};

class ListedSchedule {
 public:
  __device__ __forceinline__ explicit ListedSchedule(const Problem& problem)
      : problem_(problem), own_(workers()[blockIdx.x / kCtas]) {}

  __device__ __forceinline__ bool claims_tiles() const { return false; }

  __device__ __forceinline__ bool next(WorkTile& work) {
    if (own_.tiles == 0) return false;
    const auto [group, last_token, first_token] = own_.m_block;
    const Group& record = reinterpret_cast<const Group*>(table() + problem_.map_count * sizeof(TensorMap))[group];
    const u32 tokens = last_token + 1, first_n = own_.n_block++ * HopperPolicy::kBlockN;
    work = {group,
            first_token,
            tokens,
            first_n,
            record.n,
            record.k,
            --own_.tiles ? 0u : own_.first_k_tile,
            min(u32(own_.end_k_tile), ceil_div(record.k, kTileK)),
            record.tokens > tokens};
    own_.end_k_tile = 0xFFFF;
    if (own_.tiles && first_n + HopperPolicy::kBlockN >= record.n) {
      own_.m_block = reinterpret_cast<const MBlock*>(workers() + gridDim.x / kCtas)[own_.next_m_block++];
      own_.n_block = 0;
    }
    return true;
  }

  // Any thread may look at this. It has no tokens if the worker has no tile.
  static __device__ __forceinline__ WorkTile first_tile(const Problem& problem) {
    WorkTile tile{};
    ListedSchedule(problem).next(tile);
    return tile;
  }

 private:
  __device__ __forceinline__ const u8* table() const { return reinterpret_cast<const u8*>(&problem_ + 1); }
  __device__ __forceinline__ const WorkerTiles* workers() const {
    return reinterpret_cast<const WorkerTiles*>(table() + problem_.schedule_offset);
  }

  const Problem& problem_;
  WorkerTiles own_;
};

// With this schedule, a CTA knows its first weights before the PDL wait, and may prefetch them to L2.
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
