// Writes a math warpgroup's sums to the output. One copy of this code serves every token width.
//
// Of each four sums, lane 4 g + q holds tokens 2 q and 2 q + 1 of row g, then the same of row g + 8.
#pragma once
#include "hopper/storage.cuh"
#include "ptx/wgmma.cuh"

constexpr u32 kStagedSums = kStagedTokens / 2;

// Registers cannot be indexed at run time, so each part of the sums has its own branch.
template <u32 kFirstPart = 0, u32 kParts = Sums::kCount / kStagedSums>
__device__ __forceinline__ void finish_part(u32 part, float (&results)[kStagedSums], float factor,
                                            const float (&biases)[2]) {
  if constexpr (kParts == 1) {
    Sums::read<kFirstPart * kStagedSums, kStagedSums>(results);
#pragma unroll
    for (u32 i = 0; i < kStagedSums; ++i) results[i] = finish(results[i], factor, biases[i / 2 % 2]);
  } else if (part < kFirstPart + kParts / 2) {
    finish_part<kFirstPart, kParts / 2>(part, results, factor, biases);
  } else {
    finish_part<kFirstPart + kParts / 2, kParts / 2>(part, results, factor, biases);
  }
}

// Transposes through shared memory, so that each token's 64 results leave as one 128-byte line.
__device__ __forceinline__ void store_lines(const float (&results)[kStagedSums], u32 buffer, u64 out, i64 token_stride,
                                            u32 tokens, u32 rows, ElementType type, u32 thread) {
  const u32 barrier = kStoreBarriers + thread / 128, lane = lane_index();
  uint4 pairs[kStagedSums / 8];
  const auto round_all = [&](ElementType known_type) {
#pragma unroll
    for (u32 i = 0; i < kStagedSums / 8; ++i) {
      const float* eight = results + 8 * i;
      pairs[i] = {round_pair(eight[0], eight[1], known_type), round_pair(eight[2], eight[3], known_type),
                  round_pair(eight[4], eight[5], known_type), round_pair(eight[6], eight[7], known_type)};
    }
  };
  type == kFloat16 ? round_all(kFloat16) : round_all(kBfloat16);

  const u32 written_word = thread / 32 % 4 * 2 + lane / 8 % 2;
  const u32 written = buffer + (lane / 16 * 8 + lane % 8) * 128 + (written_word ^ lane % 8) * 16;
#pragma unroll
  for (u32 i = 0; i < kStagedSums / 8; ++i) store_matrices_transposed(written + i * 16 * 128, pairs[i]);
  named_barrier_sync(barrier, 128);

  const u32 token = thread % 128 / 8, word = thread % 8;
  const u32 read = buffer + token * 128 + (word ^ token % 8) * 16;
#pragma unroll
  for (u32 i = 0; i < kStagedTokens / 16; ++i) pairs[i] = load_shared_quad(read + i * 16 * 128);
#pragma unroll
  for (u32 i = 0; i < kStagedTokens / 16; ++i)
    if (token + 16 * i < tokens && word * 8 < rows)
      *global_pointer<uint4>(out + token_stride * (token + 16 * i) + word * 16) = pairs[i];
}

// For float32, and for any stride, alignment or row count.
__device__ __forceinline__ void store_elements(const float (&results)[kStagedSums], u64 out, i64 token_stride,
                                               i64 row_stride, u32 tokens, u32 rows, ElementType type, u32 row) {
  const u32 first_token = lane_index() % 4 * 2;
  const i32 tokens_left = tokens - first_token;
  out += token_stride * first_token + row_stride * row;
#pragma unroll
  for (u32 i = 0; i < kStagedSums / 2; ++i) {
    const i32 token = i / 2 * 8 + i % 2;
    const float* result = results + i / 2 * 4 + i % 2;
    if (token < tokens_left && row < rows) store_element(out, result[0], type);
    if (token < tokens_left && row + 8 < rows) store_element(out + 8 * row_stride, result[2], type);
    out = opaque(out + (i % 2 ? 7 : 1) * token_stride);
  }
}

__device__ __forceinline__ void store_tile(float shrink, const Tile& tile,
                                           const Destination& destination, ElementType type, Storage& storage,
                                           u32 thread) {
  const u32 warpgroup = uniform(thread / 128);
  const u32 first_row = tile.first_row + cluster_rank() * kCtaRows + warpgroup * 64;
  if (first_row >= tile.rows) return;
  const u32 rows = min(tile.rows - first_row, 64), tokens = tile.tokens;
  const u32 row = thread / 32 % 4 * 16 + lane_index() / 4;
  const float biases[2] = {row < rows ? destination.load_bias(first_row + row) : 0.0f,
                           row + 8 < rows ? destination.load_bias(first_row + row + 8) : 0.0f};
  const float factor = destination.factor * shrink;
  const i64 token_stride = destination.token_stride;
  const bool stores_lines = destination.takes_wide_stores(type) && rows % 8 == 0;
  u64 out = destination.out + destination.row_stride * first_row;

  // The two buffers alternate, so one barrier for each part is enough, once the last tile's have been read.
  named_barrier_sync(kStoreBarriers + warpgroup, 128);
#pragma unroll 1
  for (u32 token = 0; token < tokens; token += kStagedTokens, out += token_stride * kStagedTokens) {
    float results[kStagedSums];
    const u32 part = token / kStagedTokens;
    finish_part(part, results, factor, biases);

    if (stores_lines)
      store_lines(results, shared_address(storage.results[warpgroup][part % 2]), out, token_stride, tokens - token,
                  rows, type, thread);
    else
      store_elements(results, out, token_stride, destination.row_stride, tokens - token, rows, type, row);
  }
}
