// Cuts the groups into tiles and shares them among the workers (CTAs or clusters) of a persistent grid.
//
// It runs on the device, so sizes that only the device knows get the same schedule as any others.
// A tile is `Policy::kTileRows` weight rows by an even share of a group's tokens. Tiles are numbered
// by group, then by tokens, then by rows. They are shared in one of three ways:
//
//   in turn    Worker w takes tiles w, w + workers, and so on.
//   on demand  A worker claims the next tile when it needs one. Neighbouring tiles run together, so
//              activations too large for L2 are still read from memory only once.
//   by cost    The tiles are laid end to end and cut into equal costs. A cut may fall inside a tile,
//              at a block of k: the worker before it computes that part first, and hands its sums to
//              the next worker, which computes the rest last. The sums pass through the same additions
//              in the same order as in an uncut tile, so no cut changes a bit of the result.
//
// A policy gives kThreads, kTileRows, kTokenStep, kNarrowest and kWidest (tokens), kBestSharing (the last of
// those ways that the kernel implements), and costs in any one unit: block_cost(width) for 256 k,
// tile_cost(width) for starting and storing a tile, their inverse width_for(cost, blocks), and kHandOverCost.
#pragma once
#include "problem.cuh"
#include "ptx/warp.cuh"

enum Sharing : u32 { kInTurn, kOnDemand, kByCost };

// A tile, or the blocks of k on one side of a cut.
struct Assignment {
  u32 group;
  u32 first_token, tokens;
  u32 first_row, rows, k;  // `rows` and `k` are the whole group's
  u32 first_block, end_block;
  bool rereads_weights;
};

template <class Policy>
struct ScheduleStorage {
  static constexpr u32 kWarps = Policy::kThreads / 32;
  // Each thread sums a run of groups. These are the totals before each run.
  u32 tiles_before[Policy::kThreads], cost_before[Policy::kThreads];
  float2 warp_estimates[kWarps];
  uint4 warp_totals[kWarps];
};

template <class Policy>
class Scheduler {
 public:
  // Every thread of the CTA constructs it. One whole warp then calls `next`.
  __device__ __forceinline__ Scheduler(const Problem& problem, ScheduleStorage<Policy>& storage, u32 worker,
                                       u32 workers)
      : problem_(problem), storage_(storage), worker_(worker), workers_(workers) {
    run_length_ = ceil_div(problem.group_count, Policy::kThreads);
    const u32 first = min(threadIdx.x * run_length_, problem.group_count);
    const u32 end = min(first + run_length_, problem.group_count);
    const float2 estimate = estimate_totals(first, end);
    // A tile may cost somewhat more than an even share, as that beats a narrower one and a hand-over.
    tile_budget_ = 1.2f * __fdividef(estimate.x, workers);
    const uint4 totals = count_tiles(first, end);
    tiles_ = totals.x;
    cost_ = totals.y;

    const u32 dearest = totals.z;
    const bool many_waves = estimate.x > 3.0f * workers * dearest;
    const bool costs_fit = estimate.x < float(1u << 28);
    if (Policy::kBestSharing == kInTurn || tiles_ <= workers)
      sharing_ = kInTurn;
    else if (Policy::kBestSharing == kOnDemand || !costs_fit || (many_waves && estimate.y > problem.cached_activation_kib))
      sharing_ = kOnDemand;
    else
      sharing_ = kByCost;
    // No less than a tile, so that none is cut twice, and the sums are ready before they are wanted.
    share_ = max(ceil_div(cost_, workers), dearest + Policy::kHandOverCost);
  }

  __device__ __forceinline__ bool next(Assignment& assignment) {
    const bool is_first = !started_;
    started_ = true;
    u32 first_block = 0, end_block = kAllBlocks;
    if (Policy::kBestSharing == kByCost && sharing_ == kByCost) {
      if (is_first) {
        start_ = cut(worker_);
        const Cut end = cut(worker_ + 1);
        tile_ = end.tile + (end.block > 0);
        if (end.block > 0) end_block = end.block;
      }
      if (tile_ <= start_.tile) return false;
      if (--tile_ == start_.tile) first_block = start_.block;
    } else {
      tile_ = is_first ? worker_ : Policy::kBestSharing == kInTurn || sharing_ == kInTurn ? tile_ + workers_ : claim();
      if (tile_ >= tiles_) return false;
    }

    if (tile_ - group_.first_tile >= group_.tiling.tiles) group_ = find<false>(tile_);
    const Tiling& tiling = group_.tiling;
    const Extent& extent = group_.extent;
    const u32 index = tile_ - group_.first_tile;
    const u32 split = index / tiling.panels;
    const u32 token = split * tiling.width;
    assignment = {group_.index,
                  extent.first_token + token,
                  min(tiling.width, extent.tokens - token),
                  (index - split * tiling.panels) * Policy::kTileRows,
                  extent.rows,
                  extent.k,
                  first_block,
                  min(end_block, ceil_div(extent.k, kBlockK)),
                  tiling.tiles > tiling.panels};
    return true;
  }

 private:
  static constexpr u32 kAllBlocks = ~0u;

  struct Tiling {
    u32 width, panels, tiles, tile_cost;
  };
  struct PlacedGroup {
    u32 index, first_tile, cost_before;
    Extent extent;
    Tiling tiling;
  };
  struct Cut {
    u32 tile, block;
  };

  static __device__ __forceinline__ Tiling tile_group(const Extent& extent, u32 widest) {
    const u32 steps = ceil_div(extent.tokens, Policy::kTokenStep);
    const u32 splits = ceil_div(steps, widest / Policy::kTokenStep);
    const u32 width = (splits > 1 ? ceil_div(steps, splits) : steps) * Policy::kTokenStep;
    const u32 panels = ceil_div(extent.rows, Policy::kTileRows);
    return {width, panels, splits * panels,
            ceil_div(extent.k, kBlockK) * Policy::block_cost(width) + Policy::tile_cost(width)};
  }

  // With little work, narrower tiles keep more workers busy.
  __device__ __forceinline__ Tiling tile_group(const Extent& extent) const {
    const float affordable = Policy::width_for(tile_budget_, ceil_div(extent.k, kBlockK));
    return tile_group(extent, fminf(fmaxf(affordable, Policy::kNarrowest), Policy::kWidest));
  }

  // The cost with the widest tiles, and the KiB of 16-bit activations.
  __device__ __forceinline__ float2 estimate_totals(u32 first, u32 end) {
    float2 sums{};
    for (u32 group = first; group < end; ++group) {
      const Extent extent = load_extent(problem_, group);
      const Tiling tiling = tile_group(extent, Policy::kWidest);
      sums.x += float(tiling.tiles) * tiling.tile_cost;
      sums.y += float(extent.tokens) * extent.k * (2.0f / 1024);
    }
#pragma unroll
    for (u32 distance = 16; distance; distance /= 2) {
      sums.x += __shfl_xor_sync(kAllLanes, sums.x, distance);
      sums.y += __shfl_xor_sync(kAllLanes, sums.y, distance);
    }
    if (lane_index() == 0) storage_.warp_estimates[threadIdx.x / 32] = sums;
    __syncthreads();
    sums = {};
#pragma unroll
    for (const float2 warp : storage_.warp_estimates) sums = {sums.x + warp.x, sums.y + warp.y};
    return sums;
  }

  // Fills the storage. Returns the tiles, their cost, and the cost of the dearest.
  __device__ __forceinline__ uint4 count_tiles(u32 first, u32 end) {
    u32 own_tiles = 0, own_cost = 0, dearest = 0;
    for (u32 group = first; group < end; ++group) {
      const Tiling tiling = tile_group(load_extent(problem_, group));
      own_tiles += tiling.tiles;
      own_cost += tiling.tiles * tiling.tile_cost;
      if (tiling.tiles) dearest = max(dearest, tiling.tile_cost);
    }
    u32 tiles = own_tiles, cost = own_cost;
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
      const u32 lower_tiles = __shfl_up_sync(kAllLanes, tiles, distance);
      const u32 lower_cost = __shfl_up_sync(kAllLanes, cost, distance);
      if (lane_index() >= distance) tiles += lower_tiles, cost += lower_cost;
    }
    dearest = __reduce_max_sync(kAllLanes, dearest);
    if (lane_index() == 31) storage_.warp_totals[threadIdx.x / 32] = {tiles, cost, dearest, 0};
    __syncthreads();

    const uint4 warp = lane_index() < storage_.kWarps ? storage_.warp_totals[lane_index()] : uint4{};
    const bool is_earlier = lane_index() < threadIdx.x / 32;
    storage_.tiles_before[threadIdx.x] = tiles - own_tiles + __reduce_add_sync(kAllLanes, is_earlier ? warp.x : 0);
    storage_.cost_before[threadIdx.x] = cost - own_cost + __reduce_add_sync(kAllLanes, is_earlier ? warp.y : 0);
    const uint4 totals{__reduce_add_sync(kAllLanes, warp.x), __reduce_add_sync(kAllLanes, warp.y),
                       __reduce_max_sync(kAllLanes, warp.z), 0};
    __syncthreads();
    return totals;
  }

  // The group that holds a tile, or a point on the axis of cost. The target is below the total.
  template <bool kByCostAxis>
  __device__ __forceinline__ PlacedGroup find(u32 target) const {
    const u32* before = kByCostAxis ? storage_.cost_before : storage_.tiles_before;
    u32 reached = 0;
#pragma unroll
    for (u32 warp = 0; warp < storage_.kWarps; ++warp) reached += before[warp * 32 + lane_index()] <= target;
    const u32 run = __reduce_add_sync(kAllLanes, reached) - 1;
    u32 first_tile = storage_.tiles_before[run], cost_before = storage_.cost_before[run];
#pragma unroll 1
    for (u32 group = run * run_length_;; ++group) {
      const Extent extent = load_extent(problem_, group);
      const Tiling tiling = tile_group(extent);
      const u32 end_tile = first_tile + tiling.tiles, end_cost = cost_before + tiling.tiles * tiling.tile_cost;
      if (target < (kByCostAxis ? end_cost : end_tile)) return {group, first_tile, cost_before, extent, tiling};
      first_tile = end_tile, cost_before = end_cost;
    }
  }

  // Where a worker's share starts, at the nearest block.
  __device__ __forceinline__ Cut cut(u32 worker) {
    const u32 position = worker * share_;
    if (position >= cost_) return {tiles_, 0};
    group_ = find<true>(position);
    const u32 tile_cost = group_.tiling.tile_cost, blocks = ceil_div(group_.extent.k, kBlockK);
    const u32 whole_tiles = (position - group_.cost_before) / tile_cost;
    const u32 rest = position - group_.cost_before - whole_tiles * tile_cost;
    const u32 block = __float2uint_rn(__fdividef(float(rest) * blocks, tile_cost));
    const u32 tile = group_.first_tile + whole_tiles;
    return block < blocks ? Cut{tile, block} : Cut{tile + 1, 0};
  }

  // There is one claim for each tile, counting every worker's last, so the counter ends at zero.
  __device__ __forceinline__ u32 claim() const {
    u32 claimed = 0;
    if (lane_index() == 0) claimed = atomicInc(global_pointer<u32>(problem_.counters), tiles_ - 1);
    return workers_ + uniform(claimed);
  }

  const Problem& problem_;
  ScheduleStorage<Policy>& storage_;
  const u32 worker_, workers_;
  u32 run_length_, tiles_, cost_, share_;
  float tile_budget_;
  Sharing sharing_;
  bool started_ = false;
  u32 tile_;
  Cut start_;
  PlacedGroup group_{};
};
