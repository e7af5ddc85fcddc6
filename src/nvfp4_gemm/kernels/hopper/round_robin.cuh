// The static tile scheduler of all builds but the wide one. It numbers tiles by group, then along N, then along M, and
// CTAs take them round-robin. So tiles that share weights run at the same time, and find them in L2.
//
// It needs none of scheduler.cuh's estimates, and so starts sooner. A warp looks at a window of 32 groups at a time,
// and the windows form up to 32 equal runs. The CTA first counts each run's tiles, so that a search can skip whole
// runs.
#pragma once
#include "problem.cuh"
#include "warp_scan.cuh"

// A tile has up to `block_m` tokens, and 2^n_shift weight rows.
struct TileShape {
  u32 block_m, n_shift;

  __device__ __forceinline__ u32 m_blocks(const Extent& extent) const { return ceil_div(extent.tokens, block_m); }
  __device__ __forceinline__ u32 tiles(const Extent& extent) const {
    return m_blocks(extent) * ((extent.n + (1 << n_shift) - 1) >> n_shift);
  }
};

template <class Problem>
__device__ __forceinline__ u32 groups_per_run(const Problem& problem) {
  return 32 * ceil_div(problem.group_count, 32 * 32);
}

// Every warp of the CTA calls this. It gets `add(extent)` for each group of a run, in the group's lane, and then
// `finish(run)`.
template <class Problem, class Add, class Finish>
__device__ __forceinline__ void for_each_run(const Problem& problem, u32 warp, Add add, Finish finish) {
  const u32 run_groups = groups_per_run(problem);
#pragma unroll 1
  for (u32 run = warp; run * run_groups < problem.group_count; run += THREADS / 32) {
    const u32 end = min((run + 1) * run_groups, problem.group_count);
#pragma unroll 1
    for (u32 group = run * run_groups + lane_index(); group < end; group += 32) add(load_extent(problem, group));
    __syncwarp();
    finish(run);
  }
}

// Every warp calls it.
template <class Problem>
__device__ __forceinline__ void count_tiles(const Problem& problem, TileShape shape, u32 warp, u32 (&run_tiles)[32]) {
  u32 tiles = 0;
  for_each_run(
      problem, warp, [&](const Extent& extent) { tiles += shape.tiles(extent); },
      [&](u32 run) {
        const u32 total = __reduce_add_sync(kAllLanes, tiles);
        if (lane_index() == 0) run_tiles[run] = total;
        tiles = 0;
      });
}

// Returns the entry of this lane's run, or zero if there is no such run.
template <class Problem, class Entry>
__device__ __forceinline__ Entry of_own_run(const Problem& problem, const Entry (&entries)[32]) {
  return lane_index() * groups_per_run(problem) < problem.group_count ? entries[lane_index()] : Entry{};
}

// Finds tiles by their numbers, which must rise. A whole warp uses it.
class TileFinder {
 public:
  // The group of a tile, and the tile's place in it.
  struct Found {
    u32 group;
    Extent extent;
    u32 m_block, m_blocks, first_n;
  };

  // Lane r gives the tiles of run r.
  __device__ __forceinline__ explicit TileFinder(u32 run_tiles) : run_end_(warp_inclusive_sum(run_tiles)) {}

  __device__ __forceinline__ u32 tiles() const { return __shfl_sync(kAllLanes, run_end_, 31); }

  template <class Problem>
  __device__ __forceinline__ Found find(const Problem& problem, TileShape shape, u32 number) {
    u32 window_end = __shfl_sync(kAllLanes, own_end_, 31);
    if (number >= window_end) {
      const u32 run = __popc(__ballot_sync(kAllLanes, run_end_ <= number)), run_groups = groups_per_run(problem);
      if (next_group_ < run * run_groups) {
        next_group_ = run * run_groups;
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
    const u32 index = number - (__shfl_sync(kAllLanes, own_end_, owner) - shape.tiles(extent));
    const u32 m_blocks = shape.m_blocks(extent), n_block = m_blocks > 1 ? index / m_blocks : index;
    return {group, extent, index - n_block * m_blocks, m_blocks, n_block << shape.n_shift};
  }

 private:
  const u32 run_end_;
  u32 next_group_ = 0;  // the first after the window
  u32 own_end_ = 0;     // where the tiles of this lane's group in the window end
};
