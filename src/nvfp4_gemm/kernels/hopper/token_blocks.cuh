// Dequantizes NVFP4 activations to float16, exactly, in the order of k that lane_blocks.cuh gives the weights.
//
// A warp takes eight tokens by two k-tiles at a time. Lane 4 g + q has the same two blocks of token g as it has of a
// weight row, and stmatrix puts its values where the MMA expects that lane's k.
#pragma once
#include "hopper/lane_blocks.cuh"
#include "packed_tokens.cuh"

constexpr u32 kWarpTokens = 8;

struct TokenBlocks {
  uint3 blocks[2];  // two words of codes, and the scale

  // A whole warp writes one of the k-tiles. Lane l names the row of token l % 8, whose 16-byte word w lies at
  // `address_of(w)`.
  template <class AddressOf>
  __device__ __forceinline__ void store(u32 block, AddressOf address_of) const {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) stmatrix_x4(address_of(4 * half + lane_index() / 8), fragments(block, half));
  }

 private:
  // Returns the MMA's operands for two of the four steps of one of the k-tiles.
  __device__ __forceinline__ uint4 fragments(u32 block, u32 half) const {
    const u32 scale = repeat_half<0>(Float16Dequantizer::packed_scales(blocks[block].z));
    return restore_float16(values(half ? blocks[block].y : blocks[block].x), scale);
  }

  static __device__ __forceinline__ uint4 values(u32 word) {
    if (!PREPARED) return Float16Dequantizer::unordered_values(word);
    const uint4 bytes = Float16Dequantizer::packed_values(__funnelshift_l(word, word, lane_index() % 4 / 2 * 16));
    return {bytes.x, bytes.z, bytes.y, bytes.w};
  }
};

// Loads a lane's blocks of one token. They are zeros past K, and if the token does not exist.
class TokenReader {
 public:
  __device__ __forceinline__ TokenReader(const PackedTokens& source, u32 token, bool exists, u32 k) {
    const u32 place = lane_index() % 4;
    data_ = u64(source.data(token, 0) + 4 * place);
    scales_ = u64(source.scales(token, place / 2) + place % 2 * 2);
    scale_step_ = source.scale_step();
    blocks_ = exists ? k / kScaleK - 2 * place : 0;
  }

  // `k_tile` is even.
  __device__ __forceinline__ TokenBlocks load(u32 k_tile) const {
    const u64 words = data_ + u64(k_tile) * (kTileK / 2), bytes = scales_ + u64(k_tile) * scale_step_;
    const i32 count = blocks_ - k_tile * kScalesPerKTile;
    return {{ld_global_block_if(count > 0, words, bytes), ld_global_block_if(count > 1, words + 8, bytes + 1)}};
  }

  // Later calls count their k-tiles from this many further on.
  __device__ __forceinline__ void skip(i32 k_tiles) {
    data_ = opaque(data_ + i64(k_tiles) * (kTileK / 2));
    scales_ = opaque(scales_ + i64(k_tiles) * i32(scale_step_));
    blocks_ = opaque(blocks_ - k_tiles * kScalesPerKTile);
  }

  __device__ __forceinline__ void prefetch(u32 k_tile) const {
    if (i32(k_tile * kScalesPerKTile) >= blocks_) return;
    prefetch_to_l2(data_ + u64(k_tile) * (kTileK / 2));
    prefetch_to_l2(scales_ + u64(k_tile) * scale_step_);
  }

 private:
  u64 data_, scales_;
  u32 scale_step_;
  i32 blocks_;  // from this lane's first to the end of K
};

// A tile's tokens, which a producer warp dequantizes straight into a stage. Without `opaque`, what depends on the lane
// would be kept from stage to stage, and spill.
struct StageTokens {
  const PackedTokens& source;
  u32 first_token, tokens, k;

  // Brings a later stage's `k_tiles` into L2.
  __device__ __forceinline__ void prefetch(u32 first, u32 k_tiles) const {
    const u32 lane = opaque(lane_index()), k_tile = first + lane % 4;
    if (lane % 4 < k_tiles && k_tile * kTileK < k) {
#pragma unroll 1
      for (u32 token = lane / 4; token < tokens; token += kWarpTokens) {
        prefetch_to_l2(u64(source.data(first_token + token, k_tile)));
        prefetch_to_l2(u64(source.scales(first_token + token, k_tile)));
      }
    }
    __syncwarp();
  }

  // Takes `kEights` eights of tokens from `first` on, by `kPairs` pairs of k-tiles. Its time is mostly that of a trip
  // to L2, so all loads come first. `address_of(token, k_index, word)` places the 16-byte words.
  template <u32 kEights, u32 kPairs, class AddressOf>
  __device__ __forceinline__ void dequantize(u32 first, u32 k_tile, AddressOf address_of) const {
    const u32 lane = opaque(lane_index());
    TokenBlocks loaded[kEights][kPairs];
#pragma unroll
    for (u32 eight = 0; eight < kEights; ++eight) {
      const u32 token = first + eight * kWarpTokens + lane / 4;
      TokenReader reader(source, first_token + token, token < tokens, k);
      reader.skip(k_tile);
#pragma unroll
      for (u32 i = 0; i < kPairs; ++i) loaded[eight][i] = reader.load(2 * i);
    }
    __syncwarp();
#pragma unroll
    for (u32 eight = 0, token = first; eight < kEights; ++eight, token += kWarpTokens) {
      if (token >= tokens) break;
#pragma unroll
      for (u32 i = 0; i < 2 * kPairs; ++i)
        loaded[eight][i / 2].store(i % 2, [&](u32 word) { return address_of(token + lane % 8, i, word); });
    }
  }
};
