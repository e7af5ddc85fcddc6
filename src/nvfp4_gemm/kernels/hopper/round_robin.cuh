// The static tile scheduler of all builds but the wide one. It numbers tiles by group, then along N, then along M, and
// CTAs take them round-robin. So tiles that share weights run at the same time, and find them in L2.
//
// It needs none of scheduler.cuh's estimates, and so starts sooner. The CTA first counts the groups' tiles, and keeps a
// prefix sum of them in shared memory.
#pragma once
#include "problem.cuh"
#include "ptx/tma.cuh"
#include "warp_scan.cuh"

// The group of a tile, and the tile's place in it.
struct TilePlace {
  u32 group;
  Extent extent;
  u32 m_block, m_blocks, first_n;
};

// A tile has up to `block_m` tokens, and 2^n_shift weight rows.
struct TileShape {
  u32 block_m, n_shift;

  __device__ __forceinline__ u32 m_blocks(const Extent& extent) const { return ceil_div(extent.tokens, block_m); }
  __device__ __forceinline__ u32 tiles(const Extent& extent) const {
    return m_blocks(extent) * ((extent.n + (1 << n_shift) - 1) >> n_shift);
  }

  // `index` counts from the group's first tile.
  __device__ __forceinline__ TilePlace place(u32 group, const Extent& extent, u32 index) const {
    const u32 count = m_blocks(extent), n_block = count > 1 ? index / count : index;
    return {group, extent, index - n_block * count, count, n_block << n_shift};
  }
};

// Every thread calls it before it counts. A table in global memory needs no PDL wait, as it comes from a copy or from
// write_bytes.cu. Each CTA brings a part of it into L2.
template <class Problem>
__device__ __forceinline__ void wait_for_groups(const Problem& problem) {
  constexpr u32 kPartBytes = 4096;
  if (problem.table) {
    const u64 first = problem.table + blockIdx.x * kPartBytes, end = u64(&problem.record(problem.records() - 1) + 1);
    if (threadIdx.x == 0 && first < end) tma_prefetch_1d(first, end - first < kPartBytes ? end - first : kPartBytes);
    __syncwarp();
    return invalidate_l1();
  }
  prefetch_sizes(problem);
  wait_for_sizes(problem);
}

// The prefix sum has up to 32 runs of 32 entries. With more groups than that, neighbours share an entry.
template <class Problem>
__device__ __forceinline__ u32 groups_per_entry(const Problem& problem) {
  return ceil_div(problem.group_count, 32 * 32);
}

// Every warp of the CTA calls this. A lane gets `add(extent)` for each group of its entry, and then `finish(run)`.
template <class Problem, class Add, class Finish>
__device__ __forceinline__ void for_each_run(const Problem& problem, u32 warp, Add add, Finish finish) {
  const u32 groups = groups_per_entry(problem);
#pragma unroll 1
  for (u32 run = warp; 32 * run * groups < problem.group_count; run += THREADS / 32) {
    const u32 first = (32 * run + lane_index()) * groups, end = min(first + groups, problem.group_count);
#pragma unroll 1
    for (u32 group = first; group < end; ++group) add(load_extent(problem, group));
    __syncwarp();
    finish(run);
  }
}

// Returns the value of this lane's run, or zero if there is no such run.
template <class Problem>
__device__ __forceinline__ u32 of_own_run(const Problem& problem, const u32 (&values)[32]) {
  return 32 * lane_index() * groups_per_entry(problem) < problem.group_count ? values[lane_index()] : 0;
}

struct TileSums {
  u32 entry_ends[32][32];  // counted from the start of the run
  u32 run_tiles[32];

  // Every warp calls it.
  template <class Problem>
  __device__ __forceinline__ void count(const Problem& problem, TileShape shape, u32 warp) {
    u32 tiles = 0;
    for_each_run(
        problem, warp, [&](const Extent& extent) { tiles += shape.tiles(extent); },
        [&](u32 run) {
          const u32 end = entry_ends[run][lane_index()] = warp_inclusive_sum(tiles);
          if (lane_index() == 31) run_tiles[run] = end;
          tiles = 0;
        });
  }
};

// Finds tiles by their numbers. A whole warp uses it.
class TileFinder {
 public:
  template <class Problem>
  __device__ __forceinline__ TileFinder(const Problem& problem, const TileSums& sums)
      : sums_(sums), run_end_(warp_inclusive_sum(of_own_run(problem, sums.run_tiles))) {}

  __device__ __forceinline__ u32 tiles() const { return __shfl_sync(kAllLanes, run_end_, 31); }

  template <class Problem>
  __device__ __forceinline__ TilePlace find(const Problem& problem, TileShape shape, u32 index) const {
    const u32 run = pass_over(run_end_, index), groups = groups_per_entry(problem);
    u32 group = (32 * run + pass_over(sums_.entry_ends[run][lane_index()], index)) * groups;
    if (groups > 1) {
      const u32 end = min(group + groups, problem.group_count);
#pragma unroll 1
      for (u32 passed = 32; passed == 32; group += passed) {
        const u32 own = group + lane_index();
        passed = pass_over(warp_inclusive_sum(own < end ? shape.tiles(load_extent(problem, own)) : 0), index);
      }
    }
    return shape.place(group, load_extent(problem, group), index);
  }

 private:
  // The lanes give rising ends. Returns how many lie before a tile, and makes its index count from the last of those.
  static __device__ __forceinline__ u32 pass_over(u32 own_end, u32& index) {
    const bool is_before = own_end <= index;
    index -= __reduce_max_sync(kAllLanes, is_before ? own_end : 0);
    return __popc(__ballot_sync(kAllLanes, is_before));
  }

  const TileSums& sums_;
  const u32 run_end_;
};
