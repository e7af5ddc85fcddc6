// The epilogue of all builds but the wide one, in which a warp writes its 16 rows by itself, 16 tokens at a time.
//
// In each four accumulators, lane 4 g + q holds tokens 2 q and 2 q + 1 of row g, then the same tokens of row g + 8.
#pragma once
#include "epilogue_ops.cuh"
#include "hopper/precision.cuh"

constexpr u32 kWarpRows = 16, kMmaTokens = 8, kPartTokens = 16;
constexpr u32 kPartBytes = kPartTokens * kWarpRows * 2;

using Part = float4[kPartTokens / kMmaTokens];

class WarpEpilogue {
 public:
  // `buffer` has `kPartBytes` of shared memory for this warp alone.
  __device__ __forceinline__ WarpEpilogue(const Destination& destination, const Activation& activation,
                                          ElementType type, u32 first_n, u32 n, u32 buffer, u32 lane = lane_index())
      : activation_(activation),
        type_(type),
        lane_(lane),
        buffer_(buffer),
        rows_(min(n - first_n, kWarpRows)),
        out_(destination.out + destination.n_stride * activation.channel_of(first_n)),
        token_stride_(destination.token_stride),
        n_stride_(destination.n_stride),
        factors_{destination.factor * kWeightRescale, destination.up_factor * kWeightRescale},
        stores_words_(destination.takes_wide_stores(type) && rows_ % 8 == 0) {
    if (!destination.bias) return;
#pragma unroll
    for (u32 i = 0; i < 2; ++i) biases_[i] = destination.load_bias(first_n + min(lane_ / 4 + 8 * i, rows_ - 1));
  }

  // Stores the part that starts at `first_token` of a tile's `tokens`. The accumulators are overwritten.
  // In FP8, lane t gives the scale of token t.
  __device__ __forceinline__ void store(Part& acc, u32 first_token, u32 tokens, float row_scale = 1.0f) const {
    scale(acc, row_scale);
    if (activation_.kind != kNoActivation) activate(acc);
    if (__builtin_expect(stores_words_, true))
      store_words(acc, first_token, tokens, activation_.channel_of(rows_), type_);
    else
      store_elements(acc, out_ + token_stride_ * first_token, tokens - first_token);
  }

  // Whether `store_plain` will do. It takes a quarter of the instructions.
  static __device__ __forceinline__ bool is_plain(const Destination& destination, const Activation& activation,
                                                  ElementType type, u32 n) {
    return activation.kind == kNoActivation && destination.takes_wide_stores(type) && n % 8 == 0;
  }

  template <ElementType kType>
  __device__ __forceinline__ void store_plain(Part& acc, u32 first_token, u32 tokens, float row_scale) const {
    scale(acc, row_scale);
    store_words(acc, first_token, tokens, rows_, kType);
  }

 private:
  __device__ __forceinline__ void scale(Part& acc, float row_scale) const {
#pragma unroll
    for (u32 i = 0; i < kPartTokens / kMmaTokens; ++i) {
      float scales[2];
#pragma unroll
      for (u32 j = 0; j < 2; ++j)
        if (FP8) scales[j] = __shfl_sync(kAllLanes, row_scale, i * kMmaTokens + lane_ % 4 * 2 + j);
      const auto scaled = [&](float value, u32 row, u32 token) {
        return scale_and_bias(value, FP8 ? __fmul_rn(scales[token], factors_[row]) : factors_[row], biases_[row]);
      };
      acc[i] = {scaled(acc[i].x, 0, 0), scaled(acc[i].y, 0, 1), scaled(acc[i].z, 1, 0), scaled(acc[i].w, 1, 1)};
    }
  }

  __device__ __forceinline__ void activate(Part& acc) const {
    if (__builtin_expect(activation_.is_general(), false))
      return activation_.apply_general<sizeof(acc) / sizeof(float)>(reinterpret_cast<float*>(acc));
#pragma unroll
    for (float4& four : acc) {
      four.x = activation_.apply(four.x, four.z);
      four.y = activation_.apply(four.y, four.w);
    }
    if (activation_.is_gated()) return;
#pragma unroll
    for (float4& four : acc) {
      four.z = activation_.apply(four.z);
      four.w = activation_.apply(four.w);
    }
  }

  // Transposes the results, so that two lanes write a token's 32 bytes.
  __device__ __forceinline__ void store_words(const Part& results, u32 first_token, u32 tokens, u32 channels,
                                              ElementType type) const {
    const u32 token = lane_ / 16 * 8 + lane_ % 8, word = lane_ / 8 % 2;
    const i32 tokens_left = word * 8 < channels ? tokens - token : 0;
    const auto [first, second] = results;
    __syncwarp();
    stmatrix_x4_trans(buffer_ + lane_ * 16,
                      {round_pair(first.x, first.y, type), round_pair(first.z, first.w, type),
                       round_pair(second.x, second.y, type), round_pair(second.z, second.w, type)});
    __syncwarp();
    store_global_if(i32(first_token) < tokens_left,
                    out_ + token_stride_ * token + word * 16 + token_stride_ * first_token,
                    ld_shared_v4(buffer_ + lane_ * 16));
  }

  // The general path, which takes float32 and any stride, alignment or row count.
  __device__ __forceinline__ void store_elements(const Part& results, u64 out, u32 tokens) const {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 token = i / 2 * kMmaTokens + lane_ % 4 * 2 + i % 2, row = lane_ / 4;
      const u64 address = out + token_stride_ * token + n_stride_ * row;
      const float4& four = results[i / 2];
      if (token < tokens && row < rows_) store_element(address, i % 2 ? four.y : four.x, type_);
      if (token < tokens && row + 8 < rows_) store_element(address + 8 * n_stride_, i % 2 ? four.w : four.z, type_);
    }
  }

  const Activation& activation_;
  const ElementType type_;
  const u32 lane_, buffer_, rows_;
  const u64 out_;
  const i64 token_stride_, n_stride_;
  const float factors_[2];
  const bool stores_words_;
  float biases_[2] = {};
};
