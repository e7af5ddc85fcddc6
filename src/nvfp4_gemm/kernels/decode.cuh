// E2M1 codes and E4M3 scales to 16-bit floats, exactly.
//
// A code's magnitude bits, placed on the two lowest exponent bits and the highest mantissa bit of a
// float, give the value times a power of two; 0.5 becomes a subnormal. One multiply by the scale,
// itself times a power of two, then rounds nothing, because the product has six significant bits.
#pragma once
#include "ptx/half.cuh"

// A byte holds two codes and becomes one register. `fragment_word` packs four such bytes so that
// fewer instructions take them apart: the low half has the even k and the high half the odd k, and
// each byte of a half mixes two codes as (X sign, Y magnitude, X magnitude, Y sign).
__device__ __forceinline__ u32 fragment_word(u32 byte0, u32 byte1, u32 byte2, u32 byte3) {
  const auto mix = [](u32 x, u32 y) { return (x & 8) << 4 | (y & 7) << 4 | (x & 7) << 1 | (y & 8) >> 3; };
  const auto half = [&](u32 shift) {
    return mix(byte0 >> shift, byte2 >> shift) << 8 | mix(byte1 >> shift, byte3 >> shift);
  };
  return half(4) << 16 | half(0);
}

struct Float16Decoder {
  static constexpr bool kIsBfloat16 = false;
  static constexpr float kShrink = 128.0f;  // the products come out this much too small
  static constexpr u32 kShrinkPair = 0x58005800u;

  static __device__ __forceinline__ u32 scales(u16 bytes) { return multiply_float16(widen_e4m3(bytes), kShrinkPair); }
  static __device__ __forceinline__ u32 multiply(u32 values, u32 scale) { return multiply_float16(values, scale); }

  static __device__ __forceinline__ uint4 fragment_values(u32 word) {
    return split(word, select_bits<kSigns>(word << 7, word >> 3));
  }

  static __device__ __forceinline__ uint4 packed_values(u32 word) {
    const u32 even = select_bits<kSigns>(word << 4, word << 1);
    const u32 odd = select_bits<kSigns>(word, word >> 3);
    return split(__byte_perm(even, odd, 0x4501), __byte_perm(even, odd, 0x6723));
  }

 private:
  static constexpr u32 kSigns = 0x80808080u;

  // Every byte has a sign in bit 7 and a magnitude in bits 3 to 1.
  static __device__ __forceinline__ uint4 split(u32 first, u32 second) {
    constexpr u32 kKept = 0x8E008E00u;
    return {first & kKept, first << 8 & kKept, second & kKept, second << 8 & kKept};
  }
};

struct Bfloat16Decoder {
  static constexpr bool kIsBfloat16 = true;
  static constexpr float kShrink = 256.0f;

  static __device__ __forceinline__ u32 scales(u16 bytes) {
    const u32 halves = widen_e4m3(bytes);
    constexpr u32 kTwoToThe118 = 0x7A807A80u;
    return multiply_bfloat16(pack_bfloat16(widen_float16(halves), widen_float16(halves >> 16)), kTwoToThe118);
  }
  static __device__ __forceinline__ u32 multiply(u32 values, u32 scale) { return multiply_bfloat16(values, scale); }

  static __device__ __forceinline__ uint4 fragment_values(u32 word) {
    const u32 high = word >> 8;
    return {place<0x8E, 8, 5>(high), place<0x8E, 8, 5>(word), place<0x71, 15, 2>(high), place<0x71, 15, 2>(word)};
  }

  static __device__ __forceinline__ uint4 packed_values(u32 word) {
    const u32 first = __byte_perm(word, word >> 4, 0x5410), second = __byte_perm(word, word >> 4, 0x7632);
    return {place<0x0F, 12, 6>(first), place<0x0F, 12, 6>(first >> 8), place<0x0F, 12, 6>(second),
            place<0x0F, 12, 6>(second >> 8)};
  }

 private:
  // One multiply makes both shifted copies of a code. They do not overlap, so nothing carries.
  template <u32 kCodeBits, u32 kSignShift, u32 kMagnitudeShift>
  static __device__ __forceinline__ u32 place(u32 word) {
    return (word & kCodeBits * 0x00010001u) * ((1u << kSignShift) + (1u << kMagnitudeShift)) & 0x81C081C0u;
  }
};
