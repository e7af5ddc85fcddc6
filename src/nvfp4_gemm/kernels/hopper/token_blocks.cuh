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
    const u32 scale = repeat_half<0>(Float16Dequantizer::packed_scales(blocks[block].z));
#pragma unroll
    for (u32 half = 0; half < 2; ++half)
      stmatrix_x4(address_of(4 * half + lane_index() / 8),
                  restore_float16(values(half ? blocks[block].y : blocks[block].x), scale));
  }

 private:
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
  __device__ __forceinline__ TokenBlocks load(u32 k_tile, bool is_wanted = true) const {
    const u64 words = data_ + u64(k_tile) * (kTileK / 2), bytes = scales_ + u64(k_tile) * scale_step_;
    const i32 count = is_wanted ? blocks_ - k_tile * kScalesPerKTile : 0;
    return {{ld_global_block_if(count > 0, words, bytes), ld_global_block_if(count > 1, words + 8, bytes + 1)}};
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
