// The tile scheduler. It cuts the groups into tiles and shares them among the workers (CTAs or clusters) of a
// persistent grid. It runs on the device, so sizes that only the device knows get the same schedule as any others.
//
// A tile is `Policy::kBlockN` weight rows by `block_m` tokens, and each group gets the `block_m` that shares its
// tokens out evenly. Tiles are numbered by group, then along M, then along N. There are three schedules:
//
//   static    Worker w takes tiles w, w + workers, and so on.
//   dynamic   A worker claims the next tile from an atomic counter. Neighbouring tiles then run at the same time, so
//             activations too large for L2 are still read from memory only once.
//   stream-K  The tiles are laid end to end and split into equal costs, so a split may fall inside a tile, along K.
//             Each worker runs its tiles backwards: it computes the head of a split tile first and stores the partial
//             accumulators, and the next worker continues from them last. Unlike in the usual stream-K, nothing is
//             reduced. The additions keep their order, so no split changes a bit of the result.
//
// A Policy gives kThreads, kBlockN, kTokenStep, kMinBlockM, kMaxBlockM and kBestSchedule, the last of those schedules
// that the kernel implements. It also gives costs, in any one unit: k_block_cost(block_m) for 256 k, tile_cost(block_m)
// for a tile's prologue and epilogue, and their inverse, block_m_for(cost, k_blocks). For stream-K it gives
// k_split_step(block_m), a power of two: a split falls on a multiple of that many k-tiles.
// Beyond the static schedule, the Problem must have `counters`, `partials` and `cached_activation_kib`.
#pragma once
#include "problem.cuh"
#include "warp_scan.cuh"

enum Schedule : u32 { kStatic, kDynamic, kStreamK };

constexpr u32 kAllKTiles = ~0u;

// A tile, or under stream-K the range of its k-tiles on one side of a split.
struct WorkTile {
  u32 group;
  u32 first_token, tokens;
  u32 first_n, n, k;  // `n` and `k` are the whole group's
  u32 first_k_tile, end_k_tile;
  u32 rereads_weights;
};

template <class Policy>
struct SchedulerStorage {
  static constexpr u32 kWarps = Policy::kThreads / 32;
  float2 run_estimates[kWarps];
  uint4 run_totals[kWarps];
};

// A warp looks at a window of 32 groups at a time, one in each lane. At the start each warp of the CTA adds up a run of
// consecutive windows, so that a later search can skip whole runs. With up to 32 groups there is one window, and
// nothing passes through shared memory.
template <class Problem, class Policy>
class Scheduler {
 public:
  // Every thread of the CTA constructs it. Only warps that pass `schedules` may call `next`, with all their lanes.
  __device__ __forceinline__ Scheduler(const Problem& problem, SchedulerStorage<Policy>& storage, u32 worker,
                                       u32 workers, bool schedules = true)
      : problem_(problem), worker_(worker), workers_(workers) {
    const bool has_runs = problem.group_count > 32;
    if (!has_runs && !schedules) return;
    run_groups_ = 32 * ceil_div(problem.group_count, Policy::kThreads);
    const u32 run = has_runs ? warp_index() : 0;
    const u32 first = run * run_groups_, end = min(first + run_groups_, problem.group_count);

    float2 estimate = estimate_run(first, end);
    if (has_runs) {
      if (lane_index() == 0) storage.run_estimates[run] = estimate;
      __syncthreads();
      estimate = {};
#pragma unroll
      for (const float2 part : storage.run_estimates) estimate = {estimate.x + part.x, estimate.y + part.y};
    }
    // A tile may cost somewhat more than an even share, because that is faster than a smaller block_m and a fixup.
    tile_budget_ = 1.2f * __fdividef(estimate.x, workers);

    u32 max_cost = 0;
    window_group_ = first - 32;
#pragma unroll 1
    for (u32 group = first; group < end; group += 32) {
      move_window(false);
      if (own_.tiles) max_cost = max(max_cost, own_.tile_cost);
    }
    max_cost = __reduce_max_sync(kAllLanes, max_cost);
    total_ = window_end_;
    if (has_runs) max_cost = join_runs(storage, run, max_cost);

    const bool many_waves = estimate.x > 3.0f * workers * max_cost;
    const bool costs_fit = estimate.x < float(1u << 28);
    if constexpr (Policy::kBestSchedule == kStatic)
      schedule_ = kStatic;
    else if (total_.tiles <= workers || !problem.counters)
      schedule_ = kStatic;
    else if (Policy::kBestSchedule == kDynamic || !costs_fit || !problem.partials ||
             (many_waves && estimate.y > problem.cached_activation_kib))
      schedule_ = kDynamic;
    else
      schedule_ = kStreamK;
    // A stream-K share is longer than any tile, so no tile is split twice and partials are ready before they are
    // needed.
    min_share_ = max_cost + Policy::tile_cost(Policy::kMaxBlockM);
  }

  // Whether `next` takes a tile away from the other workers, and so should be called late.
  __device__ __forceinline__ bool claims_tiles() const { return schedule_ == kDynamic; }

  __device__ __forceinline__ bool next(WorkTile& work) {
    const bool is_first = !started_;
    started_ = true;
    u32 first_k_tile = 0, end_k_tile = kAllKTiles;
    if (Policy::kBestSchedule == kStreamK && schedule_ == kStreamK) {
      if (is_first) {
        const u32 share = max(ceil_div(total_.cost, workers_), min_share_);
        SplitPoint end{};
#pragma unroll 1
        for (u32 side = 0; side < 2; ++side) {
          start_ = end;
          end = split_at((worker_ + side) * share);
        }
        tile_ = end.tile + (end.k_tile > 0);
        if (end.k_tile > 0) end_k_tile = end.k_tile;
      }
      if (tile_ <= start_.tile) return false;
      if (--tile_ == start_.tile) first_k_tile = start_.k_tile;
    } else {
      tile_ = is_first ? worker_ : next_whole_tile();
      if (tile_ >= total_.tiles) return false;
    }

    const u32 owner = find<&Totals::tiles>(tile_);
    const auto owners = [&](u32 value) { return __shfl_sync(kAllLanes, value, owner); };
    const u32 index = tile_ - owners(before_own_.tiles);
    const u32 n_blocks = owners(own_.n_blocks), block_m = owners(own_.block_m);
    const u32 tokens = owners(extent_.tokens), k = owners(extent_.k);
    const u32 m_block = index / n_blocks, token = m_block * block_m;
    work = {window_group_ + owner,
            owners(extent_.first_token) + token,
            min(block_m, tokens - token),
            (index - m_block * n_blocks) * Policy::kBlockN,
            owners(extent_.n),
            k,
            first_k_tile,
            min(end_k_tile, ceil_div(k, kTileK)),
            tokens > block_m};
    return true;
  }

 private:
  struct Tiling {
    u32 block_m, n_blocks, tiles, tile_cost, k_split_step;
  };
  struct Totals {
    u32 tiles, cost;
  };
  struct SplitPoint {
    u32 tile, k_tile;
  };

  __device__ __forceinline__ Extent lane_extent(u32 first_group) const {
    const u32 group = first_group + lane_index();
    return group < problem_.group_count ? load_extent(problem_, group) : Extent{};
  }

  // Returns the groups' cost at the largest block_m, and the KiB of their 16-bit activations.
  __device__ __forceinline__ float2 estimate_run(u32 first, u32 end) const {
    float2 sums{};
#pragma unroll 1
    for (u32 group = first; group < end; group += 32) {
      const Extent extent = lane_extent(group);
      const float m_blocks = ceil_div(extent.tokens, Policy::kMaxBlockM);
      const u32 block_m = __fdividef(extent.tokens, fmaxf(m_blocks, 1.0f));
      sums.x += m_blocks * ceil_div(extent.n, Policy::kBlockN) * cost_of(block_m, extent.k);
      sums.y += float(extent.tokens) * extent.k * (2.0f / 1024);
    }
#pragma unroll
    for (u32 distance = 16; distance; distance /= 2) {
      sums.x += __shfl_xor_sync(kAllLanes, sums.x, distance);
      sums.y += __shfl_xor_sync(kAllLanes, sums.y, distance);
    }
    return sums;
  }

  static __device__ __forceinline__ u32 cost_of(u32 block_m, u32 k) {
    return ceil_div(k, kBlockK) * Policy::k_block_cost(block_m) + Policy::tile_cost(block_m);
  }

  // Chooses a group's block_m. When there is little work, a smaller one keeps more workers busy.
  __device__ __forceinline__ Tiling tile_group(const Extent& extent) const {
    const float affordable = Policy::block_m_for(tile_budget_, ceil_div(extent.k, kBlockK));
    const u32 max_block_m = fminf(fmaxf(affordable, Policy::kMinBlockM), Policy::kMaxBlockM);
    const u32 steps = ceil_div(extent.tokens, Policy::kTokenStep);
    const u32 m_blocks = ceil_div(steps, ceil_div(max_block_m, Policy::kTokenStep));
    const u32 block_m = ceil_div(steps, max(m_blocks, 1)) * Policy::kTokenStep;
    const u32 n_blocks = ceil_div(extent.n, Policy::kBlockN);
    const u32 last_block_m = extent.tokens - (m_blocks - 1) * block_m;
    return {block_m, n_blocks, m_blocks * n_blocks, cost_of(block_m, extent.k), k_split_step(last_block_m)};
  }

  // Moves to the next 32 groups, or to the ones before.
  __device__ __forceinline__ void move_window(bool goes_back) {
    window_group_ += goes_back ? -32 : 32;
    extent_ = lane_extent(window_group_);
    own_ = tile_group(extent_);
    const Totals own{own_.tiles, own_.tiles * own_.tile_cost};
    const Totals all{__reduce_add_sync(kAllLanes, own.tiles), __reduce_add_sync(kAllLanes, own.cost)};
    window_start_ = goes_back ? Totals{window_start_.tiles - all.tiles, window_start_.cost - all.cost} : window_end_;
    window_end_ = {window_start_.tiles + all.tiles, window_start_.cost + all.cost};
    before_own_ = exclusive_sum(own, window_start_);
  }

  static __device__ __forceinline__ Totals exclusive_sum(Totals own, Totals base) {
    return {base.tiles + warp_inclusive_sum(own.tiles) - own.tiles,
            base.cost + warp_inclusive_sum(own.cost) - own.cost};
  }

  // Turns this run's totals into those of all runs, and returns the highest cost of any tile.
  __device__ __forceinline__ u32 join_runs(SchedulerStorage<Policy>& storage, u32 run, u32 max_cost) {
    if (lane_index() == 0) storage.run_totals[run] = {total_.tiles, total_.cost, max_cost, 0};
    __syncthreads();
    const uint4 totals = lane_index() < storage.kWarps ? storage.run_totals[lane_index()] : uint4{};
    before_run_ = exclusive_sum({totals.x, totals.y}, {});
    total_ = {__reduce_add_sync(kAllLanes, totals.x), __reduce_add_sync(kAllLanes, totals.y)};
    window_group_ = -32;  // the window's totals left out the earlier runs
    window_start_ = window_end_ = {};
    return __reduce_max_sync(kAllLanes, totals.z);
  }

  // Moves the window to a tile, or to a point on the axis of cost, and returns the lane whose group holds it.
  template <u32 Totals::* kAxis>
  __device__ __forceinline__ u32 find(u32 target) {
    if (target < window_start_.*kAxis || target >= window_end_.*kAxis) {
      const u32 run = last_lane_where(before_run_.*kAxis <= target);
      // Within a run it steps from where it is, so that a walk over all tiles takes linear time.
      if (window_group_ - run * run_groups_ >= run_groups_) {
        window_group_ = run * run_groups_ - 32;
        window_end_ = {__shfl_sync(kAllLanes, before_run_.tiles, run), __shfl_sync(kAllLanes, before_run_.cost, run)};
        window_start_ = {};
      }
      const bool goes_back = target < window_start_.*kAxis;
#pragma unroll 1
      do {
        move_window(goes_back);
      } while (goes_back ? target < window_start_.*kAxis
                         : target >= window_end_.*kAxis && window_group_ + 32 < problem_.group_count);
    }
    return last_lane_where(before_own_.*kAxis <= target);
  }

  static __device__ __forceinline__ u32 last_lane_where(bool holds) {
    return 31 - __clz(__ballot_sync(kAllLanes, holds));
  }

  // Returns the split nearest to a point on the axis of cost. Both sides of a split pay for a prologue and an epilogue.
  // Charging each of them half of that keeps the workers level, wherever in their tiles the splits fall.
  __device__ __forceinline__ SplitPoint split_at(u32 position) {
    if (position >= total_.cost) return {total_.tiles, 0};
    const u32 owner = find<&Totals::cost>(position);
    const auto owners = [&](u32 value) { return __shfl_sync(kAllLanes, value, owner); };
    const u32 tile_cost = owners(own_.tile_cost), k = owners(extent_.k), block_m = owners(own_.block_m);
    const u32 within_group = position - owners(before_own_.cost), whole_tiles = within_group / tile_cost;
    const float work = float(within_group - whole_tiles * tile_cost) - 0.5f * Policy::tile_cost(block_m);
    const u32 step = owners(own_.k_split_step);
    const u32 k_tile = step * __float2uint_rn(__fdividef(work * kKTilesPerBlock, step * Policy::k_block_cost(block_m)));
    const u32 tile = owners(before_own_.tiles) + whole_tiles;
    // A split may not fall inside a last k-block that K does not fill.
    const bool is_inside = k_tile * kTileK < k && k_tile <= k / kBlockK * kKTilesPerBlock;
    return k_tile == 0 || is_inside ? SplitPoint{tile, k_tile} : SplitPoint{tile + 1, 0};
  }

  static __device__ __forceinline__ u32 k_split_step(u32 block_m) {
    if constexpr (Policy::kBestSchedule == kStreamK) return Policy::k_split_step(block_m);
    return kKTilesPerBlock;
  }

  // The dynamic schedule makes as many claims as there are tiles, counting each worker's last one, which finds none. So
  // the counter wraps to zero, ready for the next launch.
  __device__ __forceinline__ u32 next_whole_tile() const {
    if constexpr (Policy::kBestSchedule != kStatic) {
      if (schedule_ != kStatic) {
        u32 claimed = 0;
        if (lane_index() == 0) claimed = atomicInc(global_pointer<u32>(problem_.counters), total_.tiles - 1);
        return workers_ + uniform(claimed);
      }
    }
    return tile_ + workers_;
  }

  const Problem& problem_;
  const u32 worker_, workers_;
  u32 run_groups_, min_share_;
  float tile_budget_;
  Totals total_;
  Schedule schedule_;
  Totals before_run_{};  // lane r holds the totals of the runs before run r

  u32 window_group_ = 0;
  Totals window_start_{}, window_end_{};
  Extent extent_{};  // of this lane's group in the window, like the next two
  Tiling own_{};
  Totals before_own_{};

  bool started_ = false;
  u32 tile_;
  SplitPoint start_;
};
