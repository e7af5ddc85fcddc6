// Reads weights so that each lane has whole blocks of 16 values: of 128 k, lane q of a quad has the 32 from 32 q on.
//
// A dot product may take k in any order. Where the kernel writes the activations itself, as it does for NVFP4 and FP8,
// it can give them the order that this leads to. A lane then needs few scales, and raw weights need no gathering.
#pragma once
#include "hopper/weight_stage.cuh"

constexpr u32 kPairK = 2 * kTileK;

// Reads the repacked layout, in which a block is one word from each of a quad's four places.
class RepackedBlocks {
 public:
  struct Words {
    uint2 codes[4];  // by place, and then by block. Lanes 2 and 3 of a quad have places 2, 3, 0, 1
    uint2 scales;    // of the two rows, for the whole k-tile

    __device__ __forceinline__ u32 word(u32 block, u32 place) const { return block ? codes[place].y : codes[place].x; }
  };

  // `thread` counts through the eight warps that share the rows. The other order of places halves the bank conflicts.
  __device__ __forceinline__ RepackedBlocks(u32 address, u32 thread) {
    const u32 k_index = thread % 4 / 2;
    address += k_index * kRepackedTileBytes;
    first_ = address + thread / 4 * 64 + k_index * 32 + thread % 2 * 8;
    third_ = first_ ^ 32;
    scales_ = address + kRepackedDataBytes + thread / 4 * 8;
  }

  // `offset` leads to another stage, and `k_index` is even.
  __device__ __forceinline__ Words load(u32 offset, u32 k_index) const {
    offset += k_index * kRepackedTileBytes;
    const uint2 scales = ld_shared_v2(scales_ + offset);
    return {{ld_shared_v2(first_ + offset), ld_shared_v2(first_ + offset + 16), ld_shared_v2(third_ + offset),
             ld_shared_v2(third_ + offset + 16)},
            scales};
  }

 private:
  u32 first_, third_, scales_;  // this lane's, in the first two k-tiles
};

// Dequantizes to float16, for NVFP4 activations. Each of a lane's two blocks fills the four steps of a k-tile, which
// take its bytes 0 and 2, 1 and 3, 4 and 6, and 5 and 7. Raw and prepared weights differ only in the order within a
// step, on which an MMA's result does not depend. So they give the same bits.
class BlockWeightStage {
 public:
  // Two k-tiles.
  struct Loaded {
#if PREPARED
    RepackedBlocks::Words words;
#else
    uint4 upper, lower;  // the two rows
#endif
    uint2 scales;  // of the two rows, with a half for each block

    // Scales past K are padding or stale, and may be NaN. `k_left` counts from the first of the two k-tiles.
    __device__ __forceinline__ void drop_past(u32 k_left) {
      const u32 first_k = lane_index() % 4 * 2 * kScaleK;
      const u32 kept = k_left > first_k + kScaleK ? ~0u : k_left > first_k ? 0xFFFF : 0;
      scales = {scales.x & kept, scales.y & kept};
    }

    __device__ __forceinline__ void dequantize(u32 pair, uint4& first, uint4& second) const {
      const u32 block = pair / 2;
#if PREPARED
      const auto step = [&](u32 place) -> uint4 {
        const uint4 low = Float16Dequantizer::repacked_values(words.word(block, place));
        const uint4 high = Float16Dequantizer::repacked_values(words.word(block, place + 2));
        return pair % 2 ? uint4{low.z, low.w, high.z, high.w} : uint4{low.x, low.y, high.x, high.y};
      };
      first = step(0);
      second = step(1);
#else
      const auto values = [&](uint4 row) {
        return Float16Dequantizer::unordered_values(pair == 0 ? row.x : pair == 1 ? row.y : pair == 2 ? row.z : row.w);
      };
      const uint4 above = values(upper), below = values(lower);
      first = {above.x, below.x, above.y, below.y};
      second = {above.z, below.z, above.w, below.w};
#endif
      const auto scale = [&](u32 word) { return block ? repeat_half<1>(word) : repeat_half<0>(word); };
      first = scaled_rows(first, scale(scales.x), scale(scales.y));
      second = scaled_rows(second, scale(scales.x), scale(scales.y));
    }
  };

#if PREPARED
  __device__ __forceinline__ BlockWeightStage(u32 address, u32 thread) : blocks_(address, thread) {}

  __device__ __forceinline__ Loaded load(u32 offset, u32 k_index) const {
    const RepackedBlocks::Words words = blocks_.load(offset, k_index);
    const auto widened = [&](u32 word) { return Float16Dequantizer::repacked_scales(word, lane_index() % 2); };
    return {words, {widened(words.scales.x), widened(words.scales.y)}};
  }

 private:
  RepackedBlocks blocks_;
#else
  __device__ __forceinline__ BlockWeightStage(u32 address, u32 thread) {
    const u32 row = thread / 32 * 16 + lane_index() / 4, place = thread % 4;
    data_ = address + row * kRawRowBytes + (place ^ row % 8) * 16;
    scales_ = address + kRawScalesOffset + place / 2 * kAtomBytes + offset_in_atom(row) + place % 2 * 2;
  }

  // `offset` is a multiple of 1 KiB. The exclusive or undoes the swizzle.
  __device__ __forceinline__ Loaded load(u32 offset, u32 k_index) const {
    const u32 upper = (data_ + offset) ^ k_index * 32, scales = scales_ + offset + k_index * kAtomBytes;
    const u16 upper_scales = ld_shared_u16(scales), lower_scales = ld_shared_u16(scales + offset_in_atom(8));
    return {ld_shared_v4(upper),
            ld_shared_v4(upper + 8 * kRawRowBytes),
            {Float16Dequantizer::packed_scales(upper_scales), Float16Dequantizer::packed_scales(lower_scales)}};
  }

 private:
  u32 data_, scales_;  // this lane's, in the first two k-tiles
#endif
};
