// The tiles of listed groups. The host knows their sizes, so schedule.py has cut and numbered the tiles, and a warp
// only looks one up. Worker w takes tiles w, w + workers, and so on.
#pragma once
#include "blackwell/tile.cuh"
#include "unit_search.cuh"

// With GROUPS = 0 the table is in global memory, and ends with the groups' Tilings and each worker's first group.
constexpr bool kIsTableInParameters = GROUPS > 0;

// A group's tiles are numbered along M, then along N.
struct alignas(16) Tiling {
  u32 first_tile, n_blocks;
  u32 reciprocal, reciprocal_shift;  // A product and a shift divide a tile's number by n_blocks.
  u32 block_m, last_m_block, last_block_m;
  u32 first_map;
  u32 k, tokens, n;
  u32 box_tokens;
};

struct alignas(16) ListedSchedule {
  u32 tiles;
  u32 early_workers, prefetched_k_blocks;  // see prefetch.cuh
  u32 first_tiles[8];                      // those of the Tilings in the parameters, then 0xFFFFFFFF
};

// Each 64-byte line of the parameters costs a cache miss, so all that the first load needs lies together.
struct Parameters {
  ListedSchedule schedule;
#if GROUPS
  Tiling tilings[GROUPS];
#endif
  Problem problem;
#if GROUPS
  u8 table[TABLE_BYTES];
#endif
};

struct TilesStorage {};

class Tiles {
 public:
  __device__ __forceinline__ Tiles(const Parameters& parameters, TilesStorage&) : parameters_(parameters) {
    if constexpr (!kIsTableInParameters) pdl_wait();  // The previous kernel may have written the table.
  }

  __device__ __forceinline__ bool next(Tile& tile) {
    if (number_ >= parameters_.schedule.tiles) return false;
    tile = at(number_);
    number_ += gridDim.x / kCtas;
    is_first_ = false;
    return true;
  }

  // The whole warp calls this. If the table is in global memory, only `next` may.
  __device__ __forceinline__ Tile at(u32 number) const {
    Tile tile{};
    const Tiling tiling = find(number, tile);
    const u32 index = number - tiling.first_tile, m_block = u64(index) * tiling.reciprocal >> tiling.reciprocal_shift;
    const bool is_last = m_block == tiling.last_m_block;
    tile.first_n = (index - m_block * tiling.n_blocks) * kBlockN;
    tile.n = tiling.n;
    tile.k = tiling.k;
    tile.token_in_group = m_block * tiling.block_m;
    tile.tokens = is_last ? tiling.tokens - tile.token_in_group : tiling.block_m;
    tile.block_m = is_last ? tiling.last_block_m : tiling.block_m;
    tile.rereads_weights = tiling.last_m_block > 0;
    tile.first_token = tile.token_in_group;
    tile.first_sf_block = tile.token_in_group / kAtomRows;
    // The group's second map, if it has one, is for what the first one's boxes leave of the last tile.
    tile.token_map = kFirstTokenMap + (tile.block_m < tiling.box_tokens);
    tile.box_tokens = tiling.box_tokens;
    tile.rest_token_map = kFirstTokenMap + 1;
    return tile;
  }

 private:
  // Sets the tile's group and maps, and returns the group's Tiling.
  __device__ __forceinline__ Tiling find(u32 number, Tile& tile) const {
#if GROUPS
#pragma unroll
    for (u32 step = GROUPS / 2; step > 0; step /= 2)
      if (parameters_.schedule.first_tiles[tile.group + step] <= number) tile.group += step;
    const Tiling tiling = parameters_.tilings[tile.group];
    tile.maps = reinterpret_cast<const TensorMap*>(parameters_.table) + tiling.first_map;
    return tiling;
#else
    const Problem& problem = parameters_.problem;
    const Tiling* tilings = global_pointer<const Tiling>(problem.table + u64(problem.map_count) * sizeof(TensorMap) +
                                                         u64(problem.group_count) * sizeof(Group));
    const u32* first_groups = reinterpret_cast<const u32*>(tilings + problem.group_count);
    const auto first_tile = [&](u32 group) { return tilings[group].first_tile; };
    tile.group = uniform(is_first_ ? first_groups[number] : find_entry(problem.group_count, number, first_tile));
    const Tiling tiling = tilings[tile.group];
    tile.maps = reinterpret_cast<const TensorMap*>(problem.table) + tiling.first_map;
    return tiling;
#endif
  }

  const Parameters& parameters_;
  u32 number_ = blockIdx.x / kCtas;
  bool is_first_ = true;
};
