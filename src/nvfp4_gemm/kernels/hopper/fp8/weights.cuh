// Rounds prepared weights to E4M3 on their way into registers: each is its code times its scale, over `kFp8Rescale`.
//
// A table has the eight rounded magnitudes of every scale, and `prmt` picks four of them at once. So a lane takes whole
// blocks of 16 values, which share an entry. fp8/quantize_rows.cu writes the activations in the order of k that
// results.
#pragma once
#include "hopper/lane_blocks.cuh"

constexpr float kFp8Rescale = 8.0f;  // keeps the largest product, 6 x 448, within E4M3's range

// Its index is a scale's byte in the repacked layout.
struct MagnitudeTable {
  static constexpr u32 kEntries = 256;
  uint2 entries[kEntries];

  __device__ __forceinline__ void fill(u32 index) {
    const float scale = widen_float16(index << 7) / (kDequantRescale * kFp8Rescale);
    entries[index] = {pack_e4m3(0.0f * scale, 0.5f * scale, scale, 1.5f * scale),
                      pack_e4m3(2.0f * scale, 3.0f * scale, 4.0f * scale, 6.0f * scale)};
  }
};

// Reads a lane's share of 128 rows from shared memory, two k-tiles at a time.
class Fp8WeightStage {
 public:
  struct Loaded {
    RepackedBlocks::Words blocks;
    u32 table;

    // Field f of a word is byte f of `repack_word`. Fields 0 and 2 belong to the upper row, and 1 and 3 to the lower.
    // A result holds one field of two words: the first's low half, the second's, and then their high halves.
    __device__ __forceinline__ void dequantize(u32 block, uint4& first, uint4& second) const {
      const uint4 words{blocks.word(block, 0), blocks.word(block, 1), blocks.word(block, 2), blocks.word(block, 3)};
      const uint2 upper = magnitudes(blocks.scales.x, block), lower = magnitudes(blocks.scales.y, block);
      const uint2 low{__byte_perm(words.x, words.z, 0x6420), __byte_perm(words.y, words.w, 0x6420)};
      const uint2 high{__byte_perm(words.x << 2, words.z << 2, 0x7531),
                       __byte_perm(words.y << 2, words.w << 2, 0x7531)};
      const uint2 signs{__byte_perm(words.x, words.y, 0x7351), __byte_perm(words.z, words.w, 0x7351)};
      const auto field = [&](uint2 bytes, u32 magnitude_bit, u32 sign_bit, uint2 entry) -> uint2 {
        const u32 picks = (bytes.x >> magnitude_bit & 0x07070707u) | (bytes.y << (4 - magnitude_bit) & 0x70707070u);
        return {pick_bytes(entry, picks) | (signs.x << (7 - sign_bit) & 0x80808080u),
                pick_bytes(entry, picks >> 16) | (signs.y << (7 - sign_bit) & 0x80808080u)};
      };
      const uint2 field0 = field(high, 3, 7, upper), field1 = field(high, 0, 4, lower);
      const uint2 field2 = field(low, 3, 6, upper), field3 = field(low, 0, 5, lower);
      first = {field0.x, field1.x, field0.y, field1.y};
      second = {field2.x, field3.x, field2.y, field3.y};
    }

    // The rotation brings the block's scale to bits 3 to 10, where it is its entry's offset.
    __device__ __forceinline__ uint2 magnitudes(u32 word, u32 block) const {
      return ld_shared_v2(table + (__funnelshift_l(word, word, lane_index() % 2 * 8 + 28 - 16 * block) & 0x7F8));
    }
  };

  __device__ __forceinline__ Fp8WeightStage(u32 address, u32 thread, const MagnitudeTable& table)
      : blocks_(address, thread), table_(shared_address(&table)) {}

  __device__ __forceinline__ Loaded load(u32 offset, u32 k_index) const {
    return {blocks_.load(offset, k_index), table_};
  }

 private:
  RepackedBlocks blocks_;
  u32 table_;
};
