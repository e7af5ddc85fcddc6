// Reads a lane's share of 128 weight rows by up to 256 k from shared memory, one k-tile at a time.
#pragma once
#include "formats.cuh"
#include "weight_fragments.cuh"

// Raw weights are in TMA's 128-byte swizzle, and their scale atoms follow them.
class WeightStage {
 public:
  static constexpr u32 kRawScalesOffset = kKTilesPerBlock * kRepackedDataBytes;

  struct KTile {
    uint4 codes;
    uint2 scales;

    __device__ __forceinline__ void dequantize(uint4 (&steps)[4]) const {
      dequantize_steps({codes.x, codes.y}, scales, 0, steps[0], steps[1]);
      dequantize_steps({codes.z, codes.w}, scales, 1, steps[2], steps[3]);
    }
  };

  // `thread` counts through the eight warps that share the rows.
  __device__ __forceinline__ WeightStage(u32 address, u32 thread) {
    const u32 row = thread / 32 * 16 + lane_index() / 4;
    data_ = address + (PREPARED ? thread * 16 : row * 128 + row % 8 * 16 + (PERMUTES_K ? thread % 4 / 2 * 4 : 0));
    scales_ = address + (PREPARED ? kRepackedDataBytes + thread / 4 * 8 : kRawScalesOffset + offset_in_atom(row));
  }

  // `offset` leads to another stage, and for raw weights is a multiple of 1 KiB.
  __device__ __forceinline__ KTile load(u32 offset, u32 k_index) const {
    if (PREPARED) {
      offset += k_index * kRepackedTileBytes;
      return {ld_shared_v4(data_ + offset), ld_shared_v2(scales_ + offset)};
    }
    // The exclusive or undoes the swizzle.
    const u32 first = (data_ + offset) ^ k_index * 32, second = first ^ 16;
    const uint4 codes = PERMUTES_K ? uint4{gather_step(first), gather_step(first + 8), gather_step(second),
                                           gather_step(second + 8)}
                                   : uint4{gather_lane_bytes(first), gather_lane_bytes(first + kLowerRow),
                                           gather_lane_bytes(second), gather_lane_bytes(second + kLowerRow)};
    const u32 scales = scales_ + offset + k_index * kAtomBytes;
    return {codes, {ld_shared(scales), ld_shared(scales + offset_in_atom(8))}};
  }

 private:
  static constexpr u32 kLowerRow = 8 * 128;

  // Two lanes share a word of each row. The even one takes bytes 0 and 2, and the odd one bytes 1 and 3.
  static __device__ __forceinline__ u32 gather_step(u32 address) {
    return __byte_perm(ld_shared(address), ld_shared(address + kLowerRow), 0x2604 + lane_index() % 2 * 0x1111);
  }

  u32 data_, scales_;  // this lane's, in the first k-tile
};
