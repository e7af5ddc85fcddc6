// Takes a tile's tokens to a warpgroup's stages, a k-block at a time. Each warp has four of them.
#pragma once
#include "hopper/relay/stages.cuh"
#include "hopper/token_blocks.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/barrier.cuh"

// The last warp has the first tokens. In a tile of 16 rows, its warp scheduler is the one that dequantizes no weights.
__device__ __forceinline__ u32 first_own_token() { return (3 - warp_index() % 4) * 4; }

class TokenCopier {
 public:
  __device__ __forceinline__ TokenCopier(const Problem& problem, const Tile& tile, Stages& stages)
      : tile_(tile), stages_(stages), first_token_(first_own_token()) {
    const Group& record = problem.record(tile.group);
    row_ = record.activations + problem.expert_strides.activations * problem.matrix(tile.group) +
           record.activation_stride * (tile.first_token + first_token_ + lane_index() / 8);
  }

  __device__ __forceinline__ void copy(u32 k_block, u32 stage) const {
    if (first_token_ >= tile_.tokens) return;
    const u32 token = first_token_ + lane_index() / 8, word = lane_index() % 8, first_k = k_block * kRelayK + 8 * word;
    const u32 destination = shared_address(stages_.tokens[stage]) + token * kRowBytes + (word ^ token % 8) * 16;
    const i32 k_left = token < tile_.tokens ? tile_.k - first_k : 0;
#pragma unroll
    for (u32 i = 0; i < kRelayKTiles; ++i)
      cp_async_16_zfill(destination + i * kTokenTileBytes, row_ + 2 * u64(first_k) + i * kRowBytes,
                        i32(i * kTileK) < k_left);
  }

 private:
  const Tile& tile_;
  Stages& stages_;
  const u32 first_token_;
  u64 row_;
};

// token_blocks.cuh takes eight tokens at a time. Here the second four are the first four again, two k-tiles further on.
class TokenDequantizer {
 public:
  __device__ __forceinline__ TokenDequantizer(const Problem& problem, const Tile& tile, Stages& stages, u32 k_block)
      : tile_(tile), stages_(stages), first_token_(first_own_token()), reader_(reader_of(problem)) {
    reader_.skip(k_block * kRelayKTiles + lane_index() / 16 * 2);
  }

  // Loads the warpgroup's next k-block into registers.
  __device__ __forceinline__ void load() {
    blocks_[0] = blocks_[1] = {};  // or the last ones would stay live all through the turn
    if (first_token_ >= tile_.tokens) return;
    blocks_[0] = reader_.load(0);
    blocks_[1] = reader_.load(4);
    reader_.skip(kWarpgroups * kRelayKTiles);
  }

  __device__ __forceinline__ void store(u32 stage) const {
    if (first_token_ >= tile_.tokens) return;
    const u32 lane = opaque(lane_index()), token = first_token_ + lane % 4;
    const u32 row = shared_address(stages_.tokens[stage][lane / 4 % 2 * 2]) + token * kRowBytes;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 k_index = i / 2 * 4 + i % 2;
      blocks_[i / 2].store(i % 2, [&](u32 word) { return row + k_index * kTokenTileBytes + (word ^ token % 8) * 16; });
    }
    fence_proxy_async();
  }

 private:
  __device__ __forceinline__ TokenReader reader_of(const Problem& problem) const {
    const PackedTokens source(problem, problem.record(tile_.group), problem.matrix(tile_.group));
    const u32 token = first_token_ + lane_index() / 4 % 4;
    return {source, tile_.first_token + token, token < tile_.tokens, tile_.k};
  }

  const Tile& tile_;
  Stages& stages_;
  const u32 first_token_;
  TokenReader reader_;
  TokenBlocks blocks_[2];
};
