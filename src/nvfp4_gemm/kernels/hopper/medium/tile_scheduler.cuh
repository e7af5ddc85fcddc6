// The medium build's tiles. Their shape is chosen here, because the host may know only the mean of the groups' sizes.
#pragma once
#include "hopper/medium/params.cuh"
#include "hopper/round_robin.cuh"
#include "hopper/warp_epilogue.cuh"

struct Tile {
  u32 group;
  u32 first_token, tokens;
  u32 first_n, end_n, k;
  bool rereads_weights;
};

// From the most tokens by 256 rows down to 16 by 128. Smaller tiles cost more in all, but keep more SMs busy.
constexpr u32 kShapes = 6, kOnePartShape = 4;
__device__ constexpr TileShape tile_shape(u32 index) {
  return {index ? kPartTokens * (index < kOnePartShape ? 5 - index : 1) : MAX_BLOCK_M,
          index <= kOnePartShape ? 8u : 7u};
}
static_assert(MAX_BLOCK_M == tile_shape(0).block_m && BLOCK_N == 1 << tile_shape(0).n_shift);

// For each run of groups.
struct TileCounts {
  u32 tiles[kShapes][32];
  u32 most_tokens[32];

  // Every warp calls it.
  __device__ __forceinline__ void count(const Problem& problem, u32 warp) {
    u32 sums[kShapes] = {}, most = 0;
    const auto add = [&](const Extent& extent) {
#pragma unroll
      for (u32 shape = 0; shape < kShapes; ++shape) sums[shape] += tile_shape(shape).tiles(extent);
      most = max(most, extent.tokens);
    };
    for_each_run(problem, warp, add, [&](u32 run) {
#pragma unroll
      for (u32 shape = 0; shape < kShapes; ++shape) {
        const u32 total = __reduce_add_sync(kAllLanes, sums[shape]);
        if (lane_index() == 0) tiles[shape][run] = total;
        sums[shape] = 0;
      }
      most = __reduce_max_sync(kAllLanes, most);
      if (lane_index() == 0) most_tokens[run] = most;
      most = 0;
    });
  }

  // A whole warp calls it. A tile takes as long as its tokens and `TILE_COST` more, and the last wave as long as the
  // largest tile.
  __device__ __forceinline__ u32 fastest_shape(const Problem& problem) const {
    u32 own_tiles = 0, steps = 0;
#pragma unroll
    for (u32 shape = 0; shape < kShapes; ++shape) {
      const u32 total = __reduce_add_sync(kAllLanes, of_own_run(problem, tiles[shape]));
      if (lane_index() == shape) own_tiles = total;
      if (shape == kOnePartShape) steps = total;
    }
    const u32 most = __reduce_max_sync(kAllLanes, of_own_run(problem, most_tokens));
    const TileShape own = tile_shape(lane_index());
    const float waves = ceil_div(own_tiles, gridDim.x);
    const float largest = round_up(min(most, own.block_m), kPartTokens);
    const float mean = fmaxf(__fdividef(float(steps) * kPartTokens, own_tiles), kPartTokens);
    const float time = (waves * TILE_COST + (waves - 1) * mean + largest) * (own.n_shift == 7 ? 0.7f : 1.0f);
    // Positive floats compare as their bits do. The lowest bits give way to the shape.
    const u32 key = lane_index() < kShapes ? __float_as_uint(time) / 8 * 8 + lane_index() : ~0u;
    return __reduce_min_sync(kAllLanes, key) % 8;
  }
};

// Finds tiles by their numbers, which must rise. `TileFinder` would need a second count once the shape is chosen, which
// delays the first tile. This looks through a run's groups 32 at a time instead. A whole warp uses it.
class WindowFinder {
 public:
  // Lane r gives the tiles of run r.
  __device__ __forceinline__ explicit WindowFinder(u32 run_tiles) : run_end_(warp_inclusive_sum(run_tiles)) {}

  __device__ __forceinline__ u32 tiles() const { return __shfl_sync(kAllLanes, run_end_, 31); }

  __device__ __forceinline__ TilePlace find(const Problem& problem, TileShape shape, u32 number) {
    u32 window_end = __shfl_sync(kAllLanes, own_end_, 31);
    if (number >= window_end) {
      const u32 run = __popc(__ballot_sync(kAllLanes, run_end_ <= number));
      if (const u32 first = 32 * run * groups_per_entry(problem); next_group_ < first) {
        next_group_ = first;
        window_end = __shfl_sync(kAllLanes, run_end_, run - 1);
      }
#pragma unroll 1
      do {
        const u32 group = next_group_ + lane_index();
        const u32 own_tiles = group < problem.group_count ? shape.tiles(load_extent(problem, group)) : 0;
        own_end_ = window_end + warp_inclusive_sum(own_tiles);
        window_end = __shfl_sync(kAllLanes, own_end_, 31);
        next_group_ += 32;
      } while (number >= window_end);
    }
    const u32 owner = __popc(__ballot_sync(kAllLanes, own_end_ <= number)), group = next_group_ - 32 + owner;
    const Extent extent = load_extent(problem, group);
    return shape.place(group, extent, number - (__shfl_sync(kAllLanes, own_end_, owner) - shape.tiles(extent)));
  }

 private:
  const u32 run_end_;
  u32 next_group_ = 0;  // the first after the window
  u32 own_end_ = 0;     // where the tiles of this lane's group in the window end
};

// A whole warp uses it.
class TileScheduler {
 public:
  __device__ __forceinline__ TileScheduler(const Problem& problem, const TileCounts& counts)
      : problem_(problem),
        shape_(counts.fastest_shape(problem)),
        finder_(of_own_run(problem, counts.tiles[shape_])) {}

  __device__ __forceinline__ bool next(Tile& tile) {
    if (number_ >= finder_.tiles()) return false;
    const auto [group, extent, m_block, m_blocks, first_n] = finder_.find(problem_, tile_shape(shape_), number_);
    number_ += gridDim.x;
    const u32 block_m = m_blocks > 1 ? round_up(ceil_div(extent.tokens, m_blocks), kPartTokens) : extent.tokens;
    tile = {group,
            extent.first_token + m_block * block_m,
            min(extent.tokens - m_block * block_m, block_m),
            first_n,
            min(first_n + (1 << tile_shape(shape_).n_shift), extent.n),
            extent.k,
            m_blocks > 1};
    return true;
  }

 private:
  const Problem& problem_;
  const u32 shape_;
  WindowFinder finder_;
  u32 number_ = blockIdx.x;
};
