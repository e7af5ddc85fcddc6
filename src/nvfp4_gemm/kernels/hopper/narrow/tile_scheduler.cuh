// The narrow build's tiles. They all cost about the same.
#pragma once
#include "hopper/narrow/params.cuh"
#include "hopper/round_robin.cuh"

struct Tile {
  u32 group;
  u32 first_token, tokens;
  u32 first_n, n, k;  // `n` and `k` are the whole group's
  u32 own_warps;      // a bit for each math warp whose rows are this CTA's
  bool rereads_weights;
};

__device__ constexpr TileShape tile_shape() { return {MAX_BLOCK_M, 7}; }
static_assert(kAtomRows == 1 << tile_shape().n_shift);

// A whole warp uses it.
class TileScheduler {
 public:
  __device__ __forceinline__ TileScheduler(const Problem& problem, const u32 (&run_tiles)[32])
      : problem_(problem), finder_(of_own_run(problem, run_tiles)) {}

  __device__ __forceinline__ bool next(Tile& tile) {
    const u32 tiles = finder_.tiles();
    if (round_start_ >= tiles) return false;
    // In a round with CTAs to spare, two CTAs share a tile, with four math warps each. Each of those warps then has one
    // of the SM's warp schedulers to itself, and goes faster.
    const bool is_shared = tiles - round_start_ <= gridDim.x / 2;
    const u32 number = round_start_ + (is_shared ? blockIdx.x / 2 : blockIdx.x);
    round_start_ += gridDim.x;
    if (number >= tiles) return false;
    const auto [group, extent, m_block, m_blocks, first_n] = finder_.find(problem_, tile_shape(), number);
    const u32 token = m_block * MAX_BLOCK_M;
    tile = {group,
            extent.first_token + token,
            min(extent.tokens - token, MAX_BLOCK_M),
            first_n,
            extent.n,
            extent.k,
            is_shared ? 0x0Fu << blockIdx.x % 2 * 4 : 0xFF,
            m_blocks > 1 || is_shared};
    return true;
  }

 private:
  const Problem& problem_;
  TileFinder finder_;
  u32 round_start_ = 0;
};
