// Turns weights into fragments of the A operand, which wgmma and mma.sync take in registers.
//
// For each 16 k, lane 4 g + q gives four registers: bytes q and q + 4 of rows g and g + 8.
// Prepared weights are stored in that order. Raw weights are gathered into it, so both give the same bits.
// Macros: PREPARED, and BFLOAT16, the type to dequantize to.
#pragma once
#include "dequantize.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

#if BFLOAT16
using Dequantizer = Bfloat16Dequantizer;
#else
using Dequantizer = Float16Dequantizer;
#endif

// Returns byte q of each of the four words of a raw row in shared memory.
__device__ __forceinline__ u32 gather_lane_bytes(u32 address) {
  const uint4 words = ld_shared_v4(address);
  const u32 selector = 0x40 + lane_index() % 4 * 0x11;
  return __byte_perm(__byte_perm(words.x, words.y, selector), __byte_perm(words.z, words.w, selector), 0x5410);
}

// Multiplies a step's values by the scales of its two rows.
__device__ __forceinline__ uint4 scaled_rows(uint4 values, u32 upper, u32 lower) {
  return {Dequantizer::multiply(values.x, upper), Dequantizer::multiply(values.y, lower),
          Dequantizer::multiply(values.z, upper), Dequantizer::multiply(values.w, lower)};
}

// Dequantizes the two steps of 16 k in one half of a k-tile. `codes` has a word for each step if the weights are
// prepared, and for each of the two rows if they are raw. `scales` has a word for each row, and covers the whole
// k-tile.
__device__ __forceinline__ void dequantize_steps(uint2 codes, uint2 scales, u32 half, uint4& first, uint4& second) {
  if (PREPARED) {
    first = Dequantizer::repacked_values(codes.x);
    second = Dequantizer::repacked_values(codes.y);
  } else {
    const uint4 upper = Dequantizer::packed_values(codes.x), lower = Dequantizer::packed_values(codes.y);
    first = {upper.x, lower.x, upper.y, lower.y};
    second = {upper.z, lower.z, upper.w, lower.w};
  }
  const auto pair_of = [&](u32 word) {
    return PREPARED ? Dequantizer::repacked_scales(word, half) : Dequantizer::packed_scales(half_of(word, half));
  };
  const u32 upper = pair_of(scales.x), lower = pair_of(scales.y);
  first = scaled_rows(first, repeat_half<0>(upper), repeat_half<0>(lower));
  second = scaled_rows(second, repeat_half<1>(upper), repeat_half<1>(lower));
}
