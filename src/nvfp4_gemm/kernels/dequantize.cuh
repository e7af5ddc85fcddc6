// Dequantizes E2M1 codes with E4M3 scales to 16-bit floats, exactly.
//
// A code's three magnitude bits are placed on the two lowest exponent bits and the highest mantissa bit of a float.
// That float is the code's value times a power of two, and 0.5 becomes a subnormal. It is then multiplied by the scale,
// itself times a power of two. The product has six significant bits, so nothing is rounded.
//
// The `packed_` functions read the standard layout, and the `repacked_` ones that of prepared weights.
#pragma once
#include "ptx/half.cuh"
#include "ptx/memory.cuh"
#include "ptx/scheduling.cuh"

constexpr float kDequantRescale = 128.0f;  // the products are this much too small, so the epilogue multiplies by it
constexpr u32 kDequantRescaleAsFloat16 = 0x58005800u;

// A byte holds two codes and becomes one register. `repack_word` packs four such bytes so that few
// instructions take them apart, into either type. The low half has the even k and the high half the odd k:
//
//   bit of a half  15      14      13      12      11-9         8-6  5-3  2-0
//   holds          sign 0  sign 2  sign 3  sign 1  magnitude 0  1    2    3
__device__ __forceinline__ u32 repack_word(u32 byte0, u32 byte1, u32 byte2, u32 byte3) {
  const auto spread = [](u32 byte, u32 sign_bit, u32 magnitude_bit) {
    const u32 codes = (byte | byte << 12) & 0x000F000Fu;
    return (codes & 0x00080008u) << (sign_bit - 3) | (codes & 0x00070007u) << magnitude_bit;
  };
  return spread(byte0, 15, 9) | spread(byte1, 12, 6) | spread(byte2, 14, 3) | spread(byte3, 13, 0);
}

// Moves one code in each half of the word: its sign to bit 15, and its magnitude to `kTargetBit`. One multiply does
// both shifts, and the stray bits that it also makes never carry as far as the magnitude.
template <u32 kSignBit, u32 kMagnitudeBit, u32 kTargetBit>
__device__ __forceinline__ u32 move_code(u32 word) {
  constexpr u32 kBothHalves = 0x00010001u;
  const u32 code = word & (1 << kSignBit | 7 << kMagnitudeBit) * kBothHalves;
  return code * ((1u << (15 - kSignBit)) + (1u << (kTargetBit - kMagnitudeBit))) &
         (0x8000 | 7 << kTargetBit) * kBothHalves;
}

struct Float16Dequantizer {
  static __device__ __forceinline__ u32 multiply(u32 values, u32 scale) { return multiply_float16(values, scale); }

  static __device__ __forceinline__ u32 packed_scales(u16 bytes) {
    return multiply_float16(widen_e4m3(bytes), kDequantRescaleAsFloat16);
  }

  // Returns the scales of a k-tile's 16-k steps 0 and 1, or with `half` of steps 2 and 3.
  static __device__ __forceinline__ u32 repacked_scales(u32 word, u32 half) {
    return __funnelshift_l(word, word, 8 * half) & 0x7F807F80u;
  }

  static __device__ __forceinline__ uint4 packed_values(u32 word) {
    const u32 even = select_bits<kSigns>(word << 4, word << 1), odd = select_bits<kSigns>(word, word >> 3);
    const u32 first = __byte_perm(even, odd, 0x4501), second = __byte_perm(even, odd, 0x6723);
    return {first & kKept, first << 8 & kKept, second & kKept, second << 8 & kKept};
  }

  // Returns the low codes of bytes 0 and 2, their high codes, and then the same of bytes 1 and 3. That order takes the
  // fewest instructions. For a low code c, 240 - 14 c has the magnitude in bits 1 to 3, and bit 7 is clear exactly if
  // the value is below zero. So one multiply-add moves both, and the last step inverts the sign.
  static __device__ __forceinline__ uint4 unordered_values(u32 word) {
    const u32 even = opaque(held(0xF0F0F0F0u) - (word & 0x0F0F0F0Fu) * 14);
    const u32 odd = select_bits<kSigns>(word, word >> 3);
    const u32 signs = held(0x80008000u);
    return {flip_and_mask<kKept>(even << 8, signs), odd << 8 & kKept, flip_and_mask<kKept>(even, signs), odd & kKept};
  }

  static __device__ __forceinline__ uint4 repacked_values(u32 word) {
    return {word & kKept, word << 3 & kKept, move_code<14, 3, 9>(word), move_code<13, 0, 9>(word)};
  }

 private:
  static constexpr u32 kKept = 0x8E008E00u, kSigns = 0x80808080u;
};

struct Bfloat16Dequantizer {
  static __device__ __forceinline__ u32 multiply(u32 values, u32 scale) { return multiply_bfloat16(values, scale); }

  static __device__ __forceinline__ u32 packed_scales(u16 bytes) {
    const u32 halves = widen_e4m3(bytes);
    constexpr u32 kTwoToThe119 = 0x7B007B00u;
    return multiply_bfloat16(pack_bfloat16(widen_float16(halves), widen_float16(halves >> 16)), kTwoToThe119);
  }

  // Widening the exponent by three bits turns a zero scale into 2^97. Subtracting 2^97 restores the zero, and is lost
  // in the rounding of any other scale.
  static __device__ __forceinline__ u32 repacked_scales(u32 word, u32 half) {
    constexpr u32 kTwoToThe97 = 0x70007000u;
    const u32 raised = select_bits<0x0FF00FF0u>(__funnelshift_l(word, word, 8 * half + 29), held(kTwoToThe97));
    return add_bfloat16(raised, kTwoToThe97 | 0x80008000u);
  }

  static __device__ __forceinline__ uint4 packed_values(u32 word) {
    const u32 first = __byte_perm(word, word >> 4, 0x5410), second = __byte_perm(word, word >> 4, 0x7632);
    return {move_code<3, 0, 6>(first), move_code<3, 0, 6>(first >> 8), move_code<3, 0, 6>(second),
            move_code<3, 0, 6>(second >> 8)};
  }

  static __device__ __forceinline__ uint4 repacked_values(u32 word) {
    constexpr u32 kKept = 0x81C081C0u;
    const u32 lowered = select_bits<0xF000F000u>(word, word >> 3);
    return {lowered & kKept, lowered << 3 & kKept, move_code<14, 0, 6>(lowered), move_code<13, 0, 6>(word)};
  }
};

// Repacks a row's four scales in a k-tile. Each becomes the exponent and first three mantissa bits of its float16 times
// `kDequantRescale`. Steps 0 and 1 lie where a float16 pair has those bits, and steps 2 and 3 a byte lower. A negative
// scale becomes NaN.
__device__ __forceinline__ u32 repack_scales(u32 bytes) {
  const auto narrowed = [&](u32 step) {
    const u32 byte = bytes >> 8 * step & 0xFF;
    return byte < 0x7F ? Float16Dequantizer::packed_scales(byte) >> 7 & 0xFF : 0xFF;
  };
  const u32 word = narrowed(0) | narrowed(3) << 8 | narrowed(1) << 16 | narrowed(2) << 24;
  return __funnelshift_l(word, word, 7);
}

// Returns eight values times their scale, at full size. Both come from Float16Dequantizer, and `scale` is in both
// halves.
__device__ __forceinline__ uint4 restore_float16(uint4 pairs, u32 scale) {
  const auto restore = [&](u32 pair) {
    return multiply_float16(multiply_float16(pair, scale), kDequantRescaleAsFloat16);
  };
  return {restore(pairs.x), restore(pairs.y), restore(pairs.z), restore(pairs.w)};
}

__device__ __forceinline__ uint4 dequantize_to_float16(u32 codes, u32 scale_byte) {
  return restore_float16(Float16Dequantizer::packed_values(codes),
                         repeat_half<0>(Float16Dequantizer::packed_scales(scale_byte)));
}
