// Dequantizes NVFP4 activations to float16, exactly, for kernels that multiply 16-bit values.
//
// The output is one matrix with rows of 64 k. A group has the first k-tile of all its tokens, then the second, and so
// on, so that groups of different K can share the matrix and one tensor map. Values past K are zero.
//
// The work is divided into units. A block of kUnitTokens tokens has 2^shift units, which take batches of its k-tiles
// round-robin. The host numbers the units group by group.
#pragma once
#include "packed_tokens.cuh"
#include "unit_search.cuh"

// A kernel that dequantizes activations has one of these in its Problem, named `dequant`.
struct DequantParams {
  u64 out;  // zero if the activations are 16-bit already
  u32 shift, batch_k_tiles;
};

struct UnitPlace {
  u32 matrix, first_token, first_k_tile;
};

template <u32 kUnitTokens, class Problem>
__device__ __forceinline__ UnitPlace place_of_unit(const Problem& problem, const Group& record, u32 unit) {
  const u32 index = unit - record.first_unit, m_block = index >> problem.dequant.shift;
  const u32 first_k_tile = (index - (m_block << problem.dequant.shift)) * problem.dequant.batch_k_tiles;
  if (__builtin_expect(problem.form != kCounts, true)) return {0, m_block * kUnitTokens, first_k_tile};
  const u32 m_blocks = ceil_div(record.tokens, kUnitTokens), matrix = m_block / m_blocks;
  return {matrix, (m_block - matrix * m_blocks) * kUnitTokens, first_k_tile};
}

// One thread's part of a unit: the same word of each k-tile, for one token. Eight threads share a token.
template <class Problem, u32 kUnitTokens>
class ActivationDequantizer {
 public:
  template <u32 kKTiles>
  struct Batch {
    u32 codes[kKTiles], scale_bytes[kKTiles];
  };

  // Whole warps construct it. That reads the table but no operand, so it may come before the PDL wait.
  __device__ __forceinline__ ActivationDequantizer(const Problem& problem, u32 unit) : problem_(problem) {
    const Group& record = problem.record(find_group(problem, unit));
    const UnitPlace place = place_of_unit<kUnitTokens>(problem, record, unit);
    const u32 word = threadIdx.x % kWordsPerKTile;
    first_k_tile_ = place.first_k_tile;
    tokens_ = record.tokens;
    k_tiles_ = ceil_div(record.k, kTileK);
    real_k_tiles_ = (record.k / 8 + kWordsPerKTile - 1 - word) / kWordsPerKTile;
    matrix_ = place.matrix;
    token_ = place.first_token + threadIdx.x / kWordsPerKTile % kUnitTokens;

    const PackedTokens source(problem, record, matrix_);
    data_ = u64(source.data(token_, 0) + word);
    scales_ = u64(source.scales(token_, 0) + word / 2);
    scale_step_ = opaque(source.scale_step());
    const u64 row = record.first_dequantized_row + u64(matrix_ * k_tiles_) * tokens_ + token_;
    out_ = problem.dequant.out + (row * kWordsPerKTile + word) * 16;
  }

  // The unit's batches start at first_k_tile(), and every step() k-tiles up to end_k_tile().
  __device__ __forceinline__ u32 first_k_tile() const { return first_k_tile_; }
  __device__ __forceinline__ u32 step() const { return problem_.dequant.batch_k_tiles << problem_.dequant.shift; }
  __device__ __forceinline__ u32 end_k_tile() const {
    return token_ < (problem_.form == kCounts ? problem_.size(matrix_, tokens_) : tokens_) ? k_tiles_ : 0;
  }

  // Brings the batches from `first` on into L2, so that `load` waits for memory once and not for each.
  __device__ __forceinline__ void prefetch(u32 first, u32 end) const {
#pragma unroll 1
    for (u32 k_tile = first + threadIdx.x % kWordsPerKTile; k_tile < min(end, real_k_tiles_); k_tile += step()) {
      prefetch_to_l2(data_ + k_tile * (kTileK / 2));
      prefetch_to_l2(scales_ + u64(k_tile) * scale_step_);
    }
  }

  // `load` and `store` handle the k-tiles from `first` up to `end`, and at most kKTiles of them.
  template <u32 kKTiles>
  __device__ __forceinline__ Batch<kKTiles> load(u32 first, u32 end) const {
    Batch<kKTiles> batch;
    const u32* data = global_pointer<const u32>(data_) + first * kWordsPerKTile;
    u64 scale = scales_ + u64(first) * scale_step_;
    const i32 count = min(end, real_k_tiles_) - first;
#pragma unroll
    for (i32 i = 0; i < i32(kKTiles); ++i, scale = opaque(scale + scale_step_)) {
      batch.codes[i] = i < count ? data[i * kWordsPerKTile] : 0;
      batch.scale_bytes[i] = i < count ? *global_pointer<const u8>(scale) : 0;
    }
    return batch;
  }

  template <u32 kKTiles>
  __device__ __forceinline__ void store(const Batch<kKTiles>& batch, u32 first, u32 end) const {
    const u64 k_tile_bytes = u64(tokens_) * (2 * kTileK);
    u64 out = out_ + first * k_tile_bytes;
#pragma unroll
    for (u32 i = 0; i < kKTiles; ++i, out += k_tile_bytes) {
      if (i == 4 && first + i >= end) break;
      store_global_if(first + i < end, out, dequantize_to_float16(batch.codes[i], batch.scale_bytes[i]));
    }
  }

 private:
  const Problem& problem_;
  u64 data_, scales_, out_;
  u32 scale_step_, matrix_, token_, tokens_;
  u32 first_k_tile_, k_tiles_, real_k_tiles_;  // in the last k-tile, this thread's word may lie past K
};
