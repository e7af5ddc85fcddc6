// The tiles of a stack of experts. Only the device knows their sizes, so each warp runs the shared tile scheduler.
#pragma once
#include "blackwell/sf_blocks.cuh"
#include "blackwell/tile.cuh"
#include "scheduler.cuh"

constexpr bool kIsTableInParameters = true;

// The smaller BLOCK_M reads the weights twice, which pays only if all tiles then run in one wave. A k-block costs its
// tokens, but at least kMinBlockM, so that the total cost estimates the number of such smaller tiles.
struct BlackwellPolicy {
  static constexpr u32 kThreads = THREADS;
  static constexpr u32 kBlockN = ::kBlockN;
  // SFB must start on an even TMEM column, and a column holds 32 tokens' scales, so tiles start on multiples of 64.
  static constexpr u32 kTokenStep = TOKEN_STEP, kMinBlockM = MIN_BLOCK_M, kMaxBlockM = MAX_BLOCK_M;
  static constexpr Schedule kBestSchedule = kStatic;

  static __device__ __forceinline__ u32 k_block_cost(u32 block_m) { return max(block_m, kMinBlockM); }
  static __device__ __forceinline__ u32 tile_cost(u32) { return 0; }
  // The scheduler passes 1.2 times a worker's even share as `cost`. The extra 0.0001 allows for its rounding.
  static __device__ __forceinline__ float block_m_for(float cost, u32 k_blocks) {
    return cost <= 1.2001f * kMinBlockM * k_blocks ? kMinBlockM : kMaxBlockM;
  }
};

using Parameters = Arguments<Problem, TABLE_BYTES>;
using TilesStorage = SchedulerStorage<BlackwellPolicy>;

class Tiles {
 public:
  // Every thread of the CTA constructs it.
  __device__ __forceinline__ Tiles(const Parameters& parameters, TilesStorage& storage)
      : parameters_(parameters),
        scheduler_(with_final_sizes(parameters.problem), storage, blockIdx.x / kCtas, gridDim.x / kCtas) {}

  __device__ __forceinline__ bool next(Tile& tile) {
    WorkTile work;
    if (!scheduler_.next(work)) return false;
    const Problem& problem = parameters_.problem;
    tile.group = tile.expert = uniform(work.group);
    tile.token_matrix = problem.matrix(tile.expert);
    tile.first_n = uniform(work.first_n);
    tile.n = work.n;
    tile.k = uniform(work.k);
    tile.first_token = uniform(work.first_token);
    tile.token_in_group = tile.first_token - uniform(load_extent(problem, work.group).first_token);
    tile.tokens = uniform(work.tokens);
    tile.block_m = round_up(tile.tokens, kBlockMStep);
    tile.rereads_weights = uniform(work.rereads_weights);
    tile.first_sf_block = uniform(first_token_sf_block(problem, work.group)) + tile.token_in_group / kAtomRows;
    tile.maps = reinterpret_cast<const TensorMap*>(parameters_.table);
    // The maps have boxes of 16, 32, 48, 64, 128 and 192 tokens, so one or two of them make up any block_m.
    // In a pair, a box cannot run from a split tile's head into its tail.
    const u32 tallest = kCtas > 1 && tile.is_split() ? kHeadTokens : 192;
    tile.box_tokens = tile.block_m < 64 ? tile.block_m : min(tile.block_m / 64 * 64, tallest);
    tile.token_map = kFirstTokenMap + (tile.block_m < 64 ? tile.block_m / 16 - 1 : tile.box_tokens / 64 + 2);
    tile.rest_token_map = kFirstTokenMap + (tile.block_m - 1) % 64 / 16;
    return true;
  }

 private:
  // After scale_atoms.cu the sizes are final, because that launches its dependents only after its own wait. The
  // scheduler can then run before the PDL wait, though L1 may still hold stale sizes.
  static __device__ __forceinline__ const Problem& with_final_sizes(const Problem& problem) {
    if (problem.scale_atoms)
      invalidate_l1();
    else
      pdl_wait();
    return problem;
  }

  const Parameters& parameters_;
  Scheduler<Problem, BlackwellPolicy> scheduler_;
};
