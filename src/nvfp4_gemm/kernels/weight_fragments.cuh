// Weights as the register operand of wgmma and mma.sync.
//
// For each 16 k, lane 4 g + q gives four registers: bytes q and q + 4 of rows g and g + 8.
// Prepared weights are stored in that order. Raw weights are gathered into it, so both give the same bits.
// Macros: PREPARED.
#pragma once
#include "decode.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

// Byte q of each of the four words of a raw row at a shared address.
__device__ __forceinline__ u32 gather_lane_bytes(u32 address) {
  const uint4 words = load_shared_quad(address);
  const u32 selector = 0x40 + lane_index() % 4 * 0x11;
  return __byte_perm(__byte_perm(words.x, words.y, selector), __byte_perm(words.z, words.w, selector), 0x5410);
}

// Two steps of 16 k. `codes` has a word for each step if prepared, and for each of the two rows if raw.
template <class Decoder>
__device__ __forceinline__ void decode_steps(uint2 codes, u16 upper_scale_bytes, u16 lower_scale_bytes, uint4& first,
                                             uint4& second) {
  if (PREPARED) {
    first = Decoder::fragment_values(codes.x), second = Decoder::fragment_values(codes.y);
  } else {
    const uint4 upper = Decoder::packed_values(codes.x), lower = Decoder::packed_values(codes.y);
    first = {upper.x, lower.x, upper.y, lower.y}, second = {upper.z, lower.z, upper.w, lower.w};
  }
  const auto scaled = [](uint4 values, u32 upper, u32 lower) -> uint4 {
    return {Decoder::multiply(values.x, upper), Decoder::multiply(values.y, lower), Decoder::multiply(values.z, upper),
            Decoder::multiply(values.w, lower)};
  };
  const u32 upper = Decoder::scales(upper_scale_bytes), lower = Decoder::scales(lower_scale_bytes);
  first = scaled(first, repeat_half<0>(upper), repeat_half<0>(lower));
  second = scaled(second, repeat_half<1>(upper), repeat_half<1>(lower));
}
