// The epilogue of a math warpgroup. One copy of this code serves every block_m.
//
// In each four accumulators, lane 4 g + q holds tokens 2 q and 2 q + 1 of row g, then the same tokens of row g + 8.
#pragma once
#include "dequantize.cuh"
#include "hopper/storage.cuh"
#include "ptx/wgmma.cuh"
#include "quantize/finite_amax.cuh"

// A warpgroup's 64 rows of a tile, as one thread sees them.
struct Results {
  u64 out;  // of the first token and the warpgroup's first row
  i64 token_stride;
  u32 tokens, rows;
  u32 row;  // this thread's first
  float factors[2], biases[2];
  u64 policy;
  u32 row_scales;  // in FP8, the shared address of that of this lane's first token

  template <u32 kFirst, u32 kLength>
  __device__ __forceinline__ void read(float (&values)[kLength]) const {
    Accumulators::read<kFirst, kLength>(values);
    scale(kFirst, values);
  }

  template <u32 kLength>
  __device__ __forceinline__ void read_part(u32 part, float (&values)[kLength]) const {
    Accumulators::read_part<kLength>(part, values);
    scale(part * kLength, values);
  }

  template <u32 kLength>
  __device__ __forceinline__ void scale(u32 first, float (&values)[kLength]) const {
#pragma unroll
    for (u32 four = 0; four < kLength; four += 4) {
      const uint2 scales = FP8 ? ld_shared_v2(row_scales + (first + four) * 2 * sizeof(float)) : uint2{};
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const float factor =
            FP8 ? __fmul_rn(__uint_as_float(i % 2 ? scales.y : scales.x), factors[i / 2]) : factors[i / 2];
        values[four + i] = scale_and_bias(values[four + i], factor, biases[i / 2]);
      }
    }
  }
};

// Swap-AB leaves the tile transposed. This turns it back through shared memory, so that each token's 64 results are
// stored as one 128-byte line.
template <u32 kFirstToken = 0>
__device__ __forceinline__ void store_lines(const Results& results, ElementType type, u32 buffer, u32 barrier,
                                            u32 thread) {
  const u32 lane = lane_index();
  const u32 written_word = thread / 32 % 4 * 2 + lane / 8 % 2;
  const u32 written = buffer + (lane / 16 * 8 + lane % 8) * 128 + (written_word ^ lane % 8) * 16;
  float values[kStagedTokens / 2];
  results.read<kFirstToken / 2>(values);
  named_barrier_sync(barrier, 128);  // the buffer's last contents have been read
#pragma unroll
  for (u32 i = 0; i < kStagedTokens / 16; ++i) {
    const float* eight = values + 8 * i;
    stmatrix_x4_trans(written + i * 16 * 128,
                      {round_pair(eight[0], eight[1], type), round_pair(eight[2], eight[3], type),
                       round_pair(eight[4], eight[5], type), round_pair(eight[6], eight[7], type)});
  }
  named_barrier_sync(barrier, 128);

  const u32 token = thread % 128 / 8, word = thread % 8;
  const u32 read = buffer + token * 128 + (word ^ token % 8) * 16;
  const i32 tokens_left = word * 8 < results.rows ? results.tokens - token : 0;
  u64 out = opaque(results.out + results.token_stride * (kFirstToken + token) + word * 16);
  uint4 lines[kStagedTokens / 16];
#pragma unroll
  for (u32 i = 0; i < kStagedTokens / 16; ++i) lines[i] = ld_shared_v4(read + i * 16 * 128);
#pragma unroll
  for (u32 i = 0; i < kStagedTokens / 16; ++i, out += 16 * results.token_stride)
    store_global_if(i32(kFirstToken + 16 * i) < tokens_left, out, lines[i], results.policy);

  constexpr u32 kNextToken = kFirstToken + kStagedTokens;
  if constexpr (kNextToken < 2 * Accumulators::kCount)
    if (kNextToken < results.tokens) store_lines<kNextToken>(results, type, buffer, barrier, thread);
}

// The general path, which takes float32 and any stride, alignment or row count.
__device__ __forceinline__ void store_elements(const Results& results, i64 n_stride, ElementType type) {
  constexpr u32 kPartTokens = 16;
  const u32 first_token = lane_index() % 4 * 2;
  u64 out = results.out + results.token_stride * first_token + n_stride * results.row;
#pragma unroll 1
  for (u32 part = 0; part * kPartTokens < results.tokens; ++part) {
    float values[kPartTokens / 2];
    results.read_part(part, values);
    const i32 tokens_left = results.tokens - part * kPartTokens - first_token;
#pragma unroll
    for (u32 i = 0; i < kPartTokens / 4; ++i) {
      const bool has_token = i32(i / 2 * 8 + i % 2) < tokens_left;
      const float* value = values + i / 2 * 4 + i % 2;
      if (has_token && results.row < results.rows) store_element(out, value[0], type);
      if (has_token && results.row + 8 < results.rows) store_element(out + 8 * n_stride, value[2], type);
      out = opaque(out + (i % 2 ? 7 : 1) * results.token_stride);
    }
  }
}

// Applies the fused activation, and stores as `store_lines` does. Gated rows fill only half of each line. If `largest`
// is an address, the amax of the finite values stored is folded into it.
template <bool kIsUnrolled>
__device__ __forceinline__ void store_activated(const Results& results, const Activation& activation, ElementType type,
                                                u64 largest, u32 buffer, u32 barrier, u32 thread) {
  constexpr u32 kPartTokens = 32, kPartBytes = kPartTokens * 128;
  static_assert(2 * kPartTokens <= kStagedTokens, "parts use the halves of the buffer by turns");
  const u32 lane = lane_index(), halves = activation.is_gated() ? 1 : 2;
  const u32 first_word = thread / 32 % 4 * halves, line_words = 4 * halves;
  const u32 word = thread % line_words, first_token = thread % 128 / line_words;
  const i32 tokens_left = word * 8 < activation.channel_of(results.rows) ? results.tokens - first_token : 0;
  FiniteAmax amax(type);
  named_barrier_sync(barrier, 128);  // the buffer's last contents have been read
  constexpr u32 kParts = 2 * Accumulators::kCount / kPartTokens;
#pragma unroll(kIsUnrolled ? kParts : 1)
  for (u32 part = 0; part < kParts; ++part) {
    if (part * kPartTokens >= results.tokens) break;
    const u32 lines = buffer + part % 2 * kPartBytes;
    float values[kPartTokens / 2];
    results.read_part(part, values);
    const auto stage = [&](bool is_activated) {
#pragma unroll 1
      for (u32 half = 0; half < halves; ++half) {
        float channel[kPartTokens / 4], ups[kPartTokens / 4];
#pragma unroll
        for (u32 i = 0; i < kPartTokens / 4; ++i) {
          float* rows = values + i / 2 * 4 + i % 2;
          channel[i] = rows[0];
          ups[i] = rows[2];
          rows[0] = rows[2];
        }
        if (!is_activated) activation.apply(channel, ups);
        const auto pair = [&](u32 i) { return round_pair(channel[i], channel[i + 1], type); };
        stmatrix_x4_trans(lines + lane * 128 + (first_word + half ^ lane % 8) * 16,
                          {pair(0), pair(2), pair(4), pair(6)});
      }
    };
    if (__builtin_expect(activation.is_general(), false)) {
      activation.apply_general<kPartTokens / 2>(values);
      stage(true);
    } else {
      stage(false);
    }
    named_barrier_sync(barrier, 128);
#pragma unroll 1
    for (u32 step = 0; step < halves * 16; step += 16) {
      const u32 token = first_token + step;
      const bool is_stored = i32(part * kPartTokens + step) < tokens_left;
      const uint4 vec = ld_shared_v4(lines + token * 128 + (word ^ token % 8) * 16);
      store_global_if(is_stored, results.out + results.token_stride * (part * kPartTokens + token) + word * 16, vec);
      if (largest && is_stored) amax.add(vec);
    }
  }
  if (!largest) return;
  const u32 bits = amax.float32_bits_of_warp(type);
  if (lane == 0) atomicMax(global_pointer<u32>(largest), bits);
}

// Returns the FP8 scales of two of a tile's tokens, for each thread of a warpgroup. The mainloop hides these loads.
__device__ __forceinline__ float2 load_row_scales(const Tile& tile, const Problem& problem, u32 thread) {
  if (!FP8) return {};
  const float* scales = problem.row_scales(tile.group) + tile.first_token;
  return {scales[min(thread % 128, tile.tokens - 1)], scales[min(thread % 128 + 128, tile.tokens - 1)]};
}

__device__ __forceinline__ void store_tile(const Tile& tile, const Destination& shared_destination, float2 row_scales,
                                           const Problem& problem, Storage& storage, u32 thread) {
  const ElementType type = problem.out_type;
  const Destination destination = shared_destination;
  const u32 warpgroup = uniform(thread / 128);
  const u32 first_n = tile.first_n + cluster_rank() * kCtaN + warpgroup * 64;
  if (first_n >= tile.n) return;
  const u32 rows = min(tile.n - first_n, 64), row = thread / 32 % 4 * 16 + lane_index() / 4;
  Results results{destination.out + destination.n_stride * problem.activation.channel_of(first_n),
                  destination.token_stride,
                  tile.tokens,
                  rows,
                  row,
                  {destination.factor * kWeightRescale, destination.up_factor * kWeightRescale}};
  // Results that stayed in L2 would all have to be written back at once, when the next call converts its
  // activations.
  results.policy = problem.dequant.out ? l2_evict_first() : l2_evict_normal();
  if (destination.bias) {
#pragma unroll
    for (u32 i = 0; i < 2; ++i) results.biases[i] = destination.load_bias(first_n + min(row + 8 * i, rows - 1));
  }

#if FP8
  float* shared_scales = storage.row_scales[warpgroup];
  named_barrier_sync(kStoreBarriers + warpgroup, 128);  // the last tile's have been read
  shared_scales[thread % 128] = row_scales.x;
  shared_scales[thread % 128 + 128] = row_scales.y;
  named_barrier_sync(kStoreBarriers + warpgroup, 128);
  results.row_scales = shared_address(shared_scales + thread % 4 * 2);
#endif

  const u32 buffer = shared_address(storage.results[warpgroup]);
  const Activation& activation = problem.activation;
  // Most layers' first GEMM takes the unrolled copy, which has half the instructions. More such would slow compiling.
  if (PREPARED && !NVFP4 && activation.kind == kSigmoidWeighted && activation.is_gated() && !activation.amax)
    store_activated<true>(results, activation.as_gated_sigmoid(), type, 0, buffer, kStoreBarriers + warpgroup, thread);
  else if (activation.kind != kNoActivation)
    store_activated<false>(results, activation.in_registers(), type, activation.amax_of(tile.group), buffer,
                           kStoreBarriers + warpgroup, thread);
  else if (!destination.takes_wide_stores(type) || rows % 8)
    store_elements(results, destination.n_stride, type);
  else
    store_lines(results, type, buffer, kStoreBarriers + warpgroup, thread);
}
