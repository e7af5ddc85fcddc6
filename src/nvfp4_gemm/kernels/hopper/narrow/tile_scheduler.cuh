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
  __device__ __forceinline__ TileScheduler(const Problem& problem, const TileSums& sums)
      : problem_(problem), finder_(problem, sums), tiles_(finder_.tiles()) {}

  __device__ __forceinline__ bool has_tile() const { return number() < tiles_; }
  __device__ __forceinline__ void advance() { round_start_ += gridDim.x; }

  __device__ __forceinline__ Tile find_tile() const {
    const auto [group, extent, m_block, m_blocks, first_n] = finder_.find(problem_, tile_shape(), number());
    // A record in global memory is read a few fields at a time, each a trip to L2, so all its sectors are asked for at
    // once. It may start in the middle of one.
    if (problem_.table && 32 * lane_index() < sizeof(Group) + 16)
      prefetch_to_l1(u64(&problem_.record(group)) + min(32 * lane_index(), u32(sizeof(Group) - 1)));
    __syncwarp();
    const u32 token = m_block * MAX_BLOCK_M;
    return {group,
            extent.first_token + token,
            min(extent.tokens - token, MAX_BLOCK_M),
            first_n,
            extent.n,
            extent.k,
            is_shared() ? 0x0Fu << blockIdx.x % 2 * 4 : 0xFF,
            m_blocks > 1 || is_shared()};
  }

 private:
  // In a round with CTAs to spare, two CTAs share a tile, with four math warps each. Each of those warps then has one
  // of the SM's warp schedulers to itself, and goes faster.
  __device__ __forceinline__ bool is_shared() const { return tiles_ - round_start_ <= gridDim.x / 2; }
  __device__ __forceinline__ u32 number() const { return round_start_ + (is_shared() ? blockIdx.x / 2 : blockIdx.x); }

  const Problem& problem_;
  const TileFinder finder_;
  const u32 tiles_;
  u32 round_start_ = 0;
};
