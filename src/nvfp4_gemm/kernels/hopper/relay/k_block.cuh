// What a math warp multiplies in one turn: 16 weight rows and 8 tokens by K_TILES k-tiles, all in registers.
#pragma once
#include "hopper/token_blocks.cuh"
#include "hopper/warp_epilogue.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"

constexpr u32 kRelayKTiles = K_TILES;

struct Tile {
  u32 group;
  u32 first_token, tokens;
  u32 first_n, n, k;
};

// The fragments of each k-tile's four steps. They are zeros past K.
struct KBlock {
  uint4 weights[kRelayKTiles][4];
  uint2 tokens[kRelayKTiles][4];

  __device__ __forceinline__ void multiply(float4& sums) const {
#pragma unroll
    for (u32 i = 0; i < 4 * kRelayKTiles; ++i)
      mma_m16n8k16<BFLOAT16>(sums, weights[i / 4][i % 4], tokens[i / 4][i % 4].x, tokens[i / 4][i % 4].y);
  }
};

// A whole warp uses it. Weights pass through `buffer`, which has the layout of 128 rows, so that `Weights` can read
// them.
class KBlockLoader {
 public:
  template <class Problem>
  __device__ __forceinline__ KBlockLoader(const Problem& problem, const Tile& tile, u32 buffer)
      : buffer_(buffer),
        k_(tile.k),
        token_(tile.first_token + min(lane_index() / 4, tile.tokens - 1)),
        packed_(PackedTokens(problem, problem.record(tile.group), problem.matrix(tile.group)), token_, true, k_) {
    const Group& record = problem.record(tile.group);
    const ExpertStrides& strides = problem.expert_strides;
    own_warp_ = tile.first_n % kAtomRows / kWarpRows;
    weights_ = record.weights + strides.weights * problem.expert(tile.group) +
               u64(tile.first_n / kAtomRows) * ceil_div(k_, kTileK) * kRepackedTileBytes;
    row_ = record.activations + strides.activations * problem.matrix(tile.group) + record.activation_stride * token_;
  }

  // Does nothing for a k-block past K.
  __device__ __forceinline__ void copy_weights(u32 k_block) const {
    const u32 lane = lane_index(), warp = threadIdx.x / 32, first = k_block * kRelayKTiles;
    const i32 k_tiles = ceil_div(k_, kTileK) - first;
    const u64 source = weights_ + u64(first) * kRepackedTileBytes;
#pragma unroll
    for (u32 i = 0; i < kRelayKTiles; ++i)
      cp_async_16_zfill_if(k_tiles > 0, buffer_ + i * kRepackedTileBytes + threadIdx.x * 16,
                           source + i * kRepackedTileBytes + (own_warp_ * 32 + lane) * 16, i32(i) < k_tiles);
    // Four lanes copy the scales of each k-tile.
    const u32 scales = lane / 4 * kRepackedTileBytes + kRepackedDataBytes + lane % 4 * 16;
    cp_async_16_zfill_if(k_tiles > 0 && lane / 4 < kRelayKTiles, buffer_ + scales + warp * 64,
                         source + scales + own_warp_ * 64, i32(lane / 4) < k_tiles);
    cp_async_commit();
  }

  // The k-block's weights must have been the last to be copied. Afterwards the buffer is free.
  __device__ __forceinline__ KBlock load(u32 k_block) const {
    KBlock block;
    const u32 first = k_block * kRelayKTiles;
#if NVFP4
    TokenBlocks pairs[kRelayKTiles / 2];
#pragma unroll
    for (u32 i = 0; i < kRelayKTiles; i += 2) pairs[i / 2] = packed_.load(first + i);
#else
    const u64 source = row_ + 2 * (u64(first) * kTileK + lane_index() % 4 * 2);
#pragma unroll
    for (u32 step = 0; step < 4 * kRelayKTiles; ++step) {
      const bool exists = step * kScaleK < k_ - first * kTileK;
      block.tokens[step / 4][step % 4] = {ld_global_if(exists, source + 32 * step),
                                          ld_global_if(exists, source + 32 * step + 16)};
    }
#endif
    cp_async_wait<0>();
    __syncwarp();
    const Weights reader(buffer_, threadIdx.x);
    Weights::Loaded loaded;
#pragma unroll
    for (u32 i = 0; i < kRelayKTiles; ++i) {
      if (i % kLoadKTiles == 0) loaded = reader.load(0, i);
      dequantize_row(loaded, i % 2, block.weights[i]);
    }
#if NVFP4
#pragma unroll
    for (u32 i = 0; i < 2 * kRelayKTiles; ++i) {
      const uint4 steps = pairs[i / 4].fragments(i / 2 % 2, i % 2);
      block.tokens[i / 2][i % 2 * 2] = {steps.x, steps.y};
      block.tokens[i / 2][i % 2 * 2 + 1] = {steps.z, steps.w};
    }
#endif
    // The compilers would otherwise dequantize between the MMAs, where every other warp waits for it.
#pragma unroll
    for (u32 i = 0; i < 4 * kRelayKTiles; ++i) {
      uint4& w = block.weights[i / 4][i % 4];
      uint2& t = block.tokens[i / 4][i % 4];
      w = {opaque(w.x), opaque(w.y), opaque(w.z), opaque(w.w)};
      t = {opaque(t.x), opaque(t.y)};
    }
    scheduling_fence();
    __syncwarp();
    return block;
  }

 private:
  const u32 buffer_, k_, token_;
  const TokenReader packed_;
  u32 own_warp_;  // whose rows the tile's are, in the repacked layout
  u64 weights_, row_;
};
