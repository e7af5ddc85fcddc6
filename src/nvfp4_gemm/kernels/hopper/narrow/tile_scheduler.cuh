// The narrow build's tiles. They all cost about the same.
#pragma once
#include "hopper/narrow/params.cuh"
#include "hopper/round_robin.cuh"

struct Tile {
  u32 group;
  u32 first_token, tokens;
  u32 first_n, n, k;  // `n` and `k` are the whole group's
  u32 own_warps;      // a bit for each math warp whose rows are this CTA's
  u32 pairs;          // without a sort: a bit for each pair that is one of its tokens
  bool rereads_weights;
};

__device__ constexpr TileShape tile_shape() { return {MAX_BLOCK_M, 7}; }
static_assert(kAtomRows == 1 << tile_shape().n_shift);

// Every warp calls it.
__device__ __forceinline__ void count_tiles(const Problem& problem, u32 warp, u32 (&run_tiles)[32]) {
  u32 tiles = 0;
  for_each_run(
      problem, warp, [&](const Extent& extent) { tiles += tile_shape().tiles(extent); },
      [&](u32 run) {
        const u32 total = __reduce_add_sync(kAllLanes, tiles);
        if (lane_index() == 0) run_tiles[run] = total;
        tiles = 0;
      });
}

// Without a sort, lane p looks at pair p. An expert's first pair stands for its group, and the others for empty ones.
struct UnsortedPair {
  u32 expert = kNoExpert, same_expert = 0;  // the second has a bit for each pair of the group

  __device__ __forceinline__ explicit UnsortedPair(const Problem& problem) {
    const Routing& routing = problem.routing;
    if (!routing.ids) return;
    if (lane_index() < routing.tokens * routing.top_k) expert = routing.expert_of(lane_index());
    const u32 matches = __match_any_sync(kAllLanes, expert);
    if (expert != kNoExpert && __ffs(matches) == lane_index() + 1) same_expert = matches;
  }

  __device__ __forceinline__ Extent extent(const Problem& problem, u32 pair) const {
    return {0, u32(__popc(__shfl_sync(kAllLanes, same_expert, pair))), problem.record(0).n, problem.record(0).k};
  }
};

// A whole warp uses it.
class TileScheduler {
 public:
  __device__ __forceinline__ TileScheduler(const Problem& problem, const u32 (&run_tiles)[32])
      : problem_(problem),
        pair_(problem),
        finder_(problem.routing.ids ? unsorted_tiles() : of_own_run(problem, run_tiles)) {}

  __device__ __forceinline__ bool next(Tile& tile) {
    const u32 tiles = finder_.tiles();
    if (round_start_ >= tiles) return false;
    // In a round with CTAs to spare, two CTAs share a tile, with four math warps each. Each of those warps then has one
    // of the SM's warp schedulers to itself, and goes faster.
    const bool is_shared = tiles - round_start_ <= gridDim.x / 2;
    const u32 number = round_start_ + (is_shared ? blockIdx.x / 2 : blockIdx.x);
    round_start_ += gridDim.x;
    if (number >= tiles) return false;
    const auto extent_of = [&](u32 group) {
      return problem_.routing.ids ? pair_.extent(problem_, group) : extent_or_empty(problem_, group);
    };
    const auto [group, extent, m_block, m_blocks, first_n] =
        finder_.find(number, tile_shape(), groups_per_run(problem_), extent_of);
    const u32 token = m_block * MAX_BLOCK_M;
    tile = {group,
            extent.first_token + token,
            min(extent.tokens - token, MAX_BLOCK_M),
            first_n,
            extent.n,
            extent.k,
            is_shared ? 0x0Fu << blockIdx.x % 2 * 4 : 0xFF,
            0,
            m_blocks > 1 || is_shared};
    if (problem_.routing.ids) {
      const u32 pairs = __shfl_sync(kAllLanes, pair_.same_expert, group);
      tile.pairs = __ballot_sync(kAllLanes, pairs >> lane_index() & 1 && bits_below_lane(pairs) - token < MAX_BLOCK_M);
      tile.group = __shfl_sync(kAllLanes, pair_.expert, group);
      tile.first_token = 0;
    }
    return true;
  }

  static __device__ __forceinline__ u32 bits_below_lane(u32 bits) { return __popc(bits & ~(~0u << lane_index())); }

 private:
  // The pairs make one run.
  __device__ __forceinline__ u32 unsorted_tiles() const {
    const u32 tiles = __reduce_add_sync(kAllLanes, tile_shape().tiles(pair_.extent(problem_, lane_index())));
    return lane_index() == 0 ? tiles : 0;
  }

  const Problem& problem_;
  const UnsortedPair pair_;
  TileFinder finder_;
  u32 round_start_ = 0;
};
