// Reads NVFP4 activations from global memory, for the kernels that dequantize them.
#pragma once
#include "dequantize.cuh"
#include "problem.cuh"

constexpr u32 kWordsPerKTile = kTileK / 8;

// One k-tile of one token.
struct PackedKTile {
  u32 codes[kWordsPerKTile], scale_bytes;

  __device__ __forceinline__ uint4 dequantize(u32 word) const {
    const u32 scales = Float16Dequantizer::packed_scales(half_of(scale_bytes, word / 4));
    const uint4 values = PERMUTES_K
                             ? Float16Dequantizer::permuted_activations({codes[word & ~1], codes[word | 1]}, word % 2)
                             : Float16Dequantizer::packed_values(codes[word]);
    return restore_float16(values, word / 2 % 2 ? repeat_half<1>(scales) : repeat_half<0>(scales));
  }

  // Writes a row of 128 bytes in the 128-byte swizzle. `first_word` is where that puts the row's first 16.
  __device__ __forceinline__ void dequantize_to_swizzled(u32 first_word) const {
#pragma unroll
    for (u32 word = 0; word < kWordsPerKTile; ++word) st_shared_v4(first_word ^ word * 16, dequantize(word));
  }
};

class PackedTokens {
 public:
  template <class Problem>
  __device__ __forceinline__ PackedTokens(const Problem& problem, const Group& record, u32 matrix) {
    data_ = record.activations + problem.expert_strides.activations * matrix;
    scales_ = record.activation_scales + problem.expert_strides.activation_scales * matrix;
    stride_ = record.activation_stride;
    scale_stride_ = record.activation_scale_stride;
    k_ = record.k;
  }

  // This needs a whole k-tile, with the token's data aligned to 16 bytes and its scales to 4.
  __device__ __forceinline__ PackedKTile load_aligned(u32 token, u32 k_tile) const {
    const uint4* vecs = reinterpret_cast<const uint4*>(data(token, k_tile));
    const uint4 low = vecs[0], high = vecs[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w},
            *reinterpret_cast<const u32*>(scales(token, k_tile))};
  }

  // This takes any k-tile and alignment. Values past K are zero.
  __device__ __forceinline__ PackedKTile load(u32 token, u32 k_tile) const {
    const u32* words = data(token, k_tile);
    const u8* bytes = scales(token, k_tile);
    PackedKTile loaded{};
    u32 scale_bytes[kScalesPerKTile] = {};
#pragma unroll
    for (u32 i = 0; i < kScalesPerKTile; ++i)
      if (k_tile * kTileK + i * kScaleK < k_) {
        loaded.codes[2 * i] = words[2 * i];
        loaded.codes[2 * i + 1] = words[2 * i + 1];
        scale_bytes[i] = bytes[i];
      }
    loaded.scale_bytes = scale_bytes[0] | scale_bytes[1] << 8 | scale_bytes[2] << 16 | scale_bytes[3] << 24;
    return loaded;
  }

  __device__ __forceinline__ const u32* data(u32 token, u32 k_tile) const {
    return global_pointer<const u32>(data_ + stride_ * token + k_tile * (kTileK / 2));
  }

  __device__ __forceinline__ const u8* scales(u32 token, u32 k_tile) const {
    const u32 column = k_tile * kScalesPerKTile;
    const u64 offset =
        is_blocked() ? blocked_scale_offset(token, column, ceil_div(k_, kTileK)) : scale_stride_ * token + column;
    return global_pointer<const u8>(scales_ + offset);
  }

  // Bytes from a token's scales in one k-tile to those in the next.
  __device__ __forceinline__ u32 scale_step() const { return is_blocked() ? kAtomBytes : kScalesPerKTile; }

 private:
  __device__ __forceinline__ bool is_blocked() const { return scale_stride_ == kBlockedScales; }

  u64 data_, scales_;
  i64 stride_, scale_stride_;
  u32 k_;
};
