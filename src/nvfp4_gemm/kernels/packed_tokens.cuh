// Reads NVFP4 activations from global memory, for the kernels that dequantize them.
#pragma once
#include "dequantize.cuh"
#include "problem.cuh"

constexpr u32 kWordsPerKTile = kTileK / 8;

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
