// One thread's share of the copies that fill a stage. What lies past the tile's edges becomes zero, unread.
#pragma once
#include "portable/storage.cuh"
#include "ptx/async_copy.cuh"

template <u32 kWidth>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Tile& tile, u32 thread, u32 first_slab)
      : thread_(thread),
        k_left_(tile.k - first_slab * kSlabK),
        rows_left_(tile.rows - raw_row()),
        tokens_left_(tile.tokens - token()),
        row_stride_(tile.row_stride),
        token_stride_(tile.token_stride),
        slab_stride_(tile.slab_stride) {
    if (PREPARED)
      weights_ = tile.weights + first_slab * kPieceBytes + thread_ * kCopyBytes;
    else
      weights_ = tile.weights + row_stride_ * raw_row() + first_slab * kRawRowBytes + raw_word() * kCopyBytes;
    scales_ = tile.weight_scales + (first_slab + thread_ / 32) * kScaleStride + thread_ % 32 * kCopyBytes;
    activations_ = tile.activations + token_stride_ * token() + slab_stride_ * (first_slab + token_slab()) +
                   token_word() * kCopyBytes;
  }

  __device__ __forceinline__ void load_next(u32 stage) {
    PREPARED ? load_prepared(stage) : load_raw(stage);
    load_scales(stage + Stage<kWidth>::kScalesOffset);
    load_activations(stage + Stage<kWidth>::kActivationsOffset);
    k_left_ -= kSlabs * kSlabK;
  }

 private:
  static constexpr u32 kSlabs = Stage<kWidth>::kSlabs;
  static constexpr u32 kPassBytes = kThreads * kCopyBytes;  // in a pass, every thread makes one copy
  static constexpr u32 kScaleStride = PREPARED ? kPieceBytes : kAtomBytes;
  static constexpr u32 kRawWords = kSlabs * kRawRowBytes / kCopyBytes, kPassRows = kThreads / kRawWords;
  static constexpr u32 kTokenWords = kTokenBytes / kCopyBytes, kPassTokens = kThreads / kTokenWords;
  static_assert(kSlabs <= kWarps && kSlabs * kWidth % kPassTokens == 0);

  // What this thread copies in the first pass.
  __device__ __forceinline__ u32 raw_row() const { return thread_ / kRawWords; }
  __device__ __forceinline__ u32 raw_word() const { return thread_ % kRawWords; }
  __device__ __forceinline__ u32 token() const { return thread_ / kTokenWords % min(kWidth, kPassTokens); }
  __device__ __forceinline__ u32 token_slab() const { return thread_ / kTokenWords / min(kWidth, kPassTokens); }
  __device__ __forceinline__ u32 token_word() const { return thread_ % kTokenWords; }

  __device__ __forceinline__ bool holds(u32 k) const { return i32(k) < k_left_; }

  __device__ __forceinline__ void load_prepared(u32 stage) {
#pragma unroll
    for (u32 slab = 0; slab < kSlabs; ++slab)
#pragma unroll
      for (u32 offset = 0; offset < kPieceDataBytes; offset += kPassBytes)
        copy_async_or_zero(stage + thread_ * kCopyBytes + slab * kPieceDataBytes + offset,
                           weights_ + slab * kPieceBytes + offset, slab == 0 || holds(slab * kSlabK));
    weights_ += kSlabs * kPieceBytes;
  }

  __device__ __forceinline__ void load_raw(u32 stage) {
    constexpr u32 kHalf = kCopyBytes / 2;
    const i32 bytes_left = k_left_ / 2 - i32(raw_word() * kCopyBytes);
    const u32 first = stage + raw_offset<kSlabs>(raw_row(), raw_word());
    u64 source = weights_;
    if (bytes_left == kHalf) {  // the rows end in the middle of this word
#pragma unroll 1
      for (u32 row = 0; row < kAtomRows; row += kPassRows, source += row_stride_ * kPassRows) {
        copy_half_async_or_zero(first + row * kSlabs * kRawRowBytes, source, i32(row) < rows_left_);
        copy_half_async_or_zero(first + row * kSlabs * kRawRowBytes + kHalf, source, false);
      }
    } else {
#pragma unroll
      for (u32 row = 0; row < kAtomRows; row += kPassRows, source = opaque(source + row_stride_ * kPassRows))
        copy_async_or_zero(first + row * kSlabs * kRawRowBytes, source, bytes_left > 0 && i32(row) < rows_left_);
    }
    weights_ += kSlabs * kRawRowBytes;
  }

  // Warp w copies the scales of slab w.
  __device__ __forceinline__ void load_scales(u32 buffer) {
    const u32 slab = thread_ / 32;
    if (kSlabs == kWarps || slab < kSlabs)
      copy_async_or_zero(buffer + thread_ * kCopyBytes, scales_, holds(slab * kSlabK));
    scales_ += kSlabs * kScaleStride;
  }

  __device__ __forceinline__ void load_activations(u32 buffer) {
    constexpr u32 kPassSlabs = ceil_div(kPassTokens, kWidth);
    const u32 first = buffer + activation_offset(thread_ / kTokenWords, token_word());
#pragma unroll
    for (u32 slab = 0; slab < kSlabs; slab += kPassSlabs, activations_ += slab_stride_ * kPassSlabs) {
      const bool holds_word = holds((slab + token_slab()) * kSlabK + token_word() * (kSlabK / kTokenWords));
      u64 source = activations_;
#pragma unroll
      for (u32 token = 0; token < kWidth; token += kPassTokens) {
        const bool reads = holds_word && i32(token) < tokens_left_;
        copy_async_or_zero(first + (slab * kWidth + token) * kTokenBytes, source, reads);
        source = opaque(source + token_stride_ * kPassTokens);
      }
    }
  }

  const u32 thread_;
  i32 k_left_;
  const i32 rows_left_, tokens_left_;
  const i64 row_stride_, token_stride_, slab_stride_;
  u64 weights_, scales_, activations_;
};
