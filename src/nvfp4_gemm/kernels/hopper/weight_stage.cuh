// Reads a lane's share of 128 weight rows by up to 256 k from shared memory, and dequantizes it to 16 bits with k in
// order. Raw weights are in TMA's 128-byte swizzle, and their scale atoms follow them.
#pragma once
#include "formats.cuh"
#include "weight_fragments.cuh"

constexpr u32 kRawScalesOffset = kKTilesPerBlock * kRepackedDataBytes;
constexpr u32 kRawRowBytes = kBlockK / 2;

class WeightStage {
 public:
  // One k-tile.
  struct Loaded {
    uint4 codes;
    uint2 scales;

    __device__ __forceinline__ void dequantize(u32 pair, uint4& first, uint4& second) const {
      dequantize_steps(pair ? uint2{codes.z, codes.w} : uint2{codes.x, codes.y}, scales, pair, first, second);
    }
  };

  // `thread` counts through the eight warps that share the rows.
  __device__ __forceinline__ WeightStage(u32 address, u32 thread) {
    const u32 row = thread / 32 * 16 + lane_index() / 4;
    data_ = address + (PREPARED ? thread * 16 : row * kRawRowBytes + row % 8 * 16);
    scales_ = address + (PREPARED ? kRepackedDataBytes + thread / 4 * 8 : kRawScalesOffset + offset_in_atom(row));
  }

  // `offset` leads to another stage, and for raw weights is a multiple of 1 KiB.
  __device__ __forceinline__ Loaded load(u32 offset, u32 k_index) const {
    if (PREPARED) {
      offset += k_index * kRepackedTileBytes;
      return {ld_shared_v4(data_ + offset), ld_shared_v2(scales_ + offset)};
    }
    // The exclusive or undoes the swizzle.
    const u32 first = (data_ + offset) ^ k_index * 32, second = first ^ 16;
    const u32 scales = scales_ + offset + k_index * kAtomBytes;
    return {{gather_lane_bytes(first), gather_lane_bytes(first + 8 * kRawRowBytes), gather_lane_bytes(second),
             gather_lane_bytes(second + 8 * kRawRowBytes)},
            {ld_shared(scales), ld_shared(scales + offset_in_atom(8))}};
  }

 private:
  u32 data_, scales_;  // this lane's, in the first k-tile
};
