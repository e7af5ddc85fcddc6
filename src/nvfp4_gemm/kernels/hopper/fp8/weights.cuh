// Rounds prepared weights to E4M3 on their way into registers: each is its code times its scale, over `kFp8Rescale`.
//
// A table has the eight rounded magnitudes of every scale, and `prmt` picks four of them at once. So a lane takes whole
// blocks of 16 values, which share an entry: of 128 k, lane q has the 32 from 32 q on. fp8/quantize_rows.cu writes the
// activations in the order of k that results.
#pragma once
#include "dequantize.cuh"
#include "formats.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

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
  struct KTiles {
    uint2 codes[4];  // the words that lanes 0 to 3 of the quad would take in 16 bits, for each of two blocks
    uint2 scales;    // of the two rows
    u32 table;

    __device__ __forceinline__ void dequantize(uint4 (&steps)[4]) const {
      convert({codes[0].x, codes[1].x, codes[2].x, codes[3].x}, 0, steps[0], steps[1]);
      convert({codes[0].y, codes[1].y, codes[2].y, codes[3].y}, 1, steps[2], steps[3]);
    }

   private:
    // Field f of a word is byte f of `repack_word`. Fields 0 and 2 belong to the upper row, and 1 and 3 to the lower.
    // A result holds one field of two words: the first's low half, the second's, and then their high halves.
    __device__ __forceinline__ void convert(uint4 words, u32 block, uint4& first, uint4& second) const {
      const uint2 upper = magnitudes(scales.x, block), lower = magnitudes(scales.y, block);
      const uint2 low{__byte_perm(words.x, words.z, 0x6420), __byte_perm(words.y, words.w, 0x6420)};
      const uint2 high{__byte_perm(words.x << 2, words.z << 2, 0x7531), __byte_perm(words.y << 2, words.w << 2, 0x7531)};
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

  // `thread` counts through the eight warps that share the rows. The lanes that read the second k-tile swap the words
  // of each pair, which halves the bank conflicts.
  __device__ __forceinline__ Fp8WeightStage(u32 address, u32 thread, const MagnitudeTable& table)
      : table_(shared_address(&table)) {
    const u32 k_index = thread % 4 / 2;
    address += k_index * kRepackedTileBytes;
    data_ = address + thread / 4 * 64 + k_index * 16 + thread % 2 * 8;
    swapped_ = data_ ^ 16;
    scales_ = address + kRepackedDataBytes + thread / 4 * 8;
  }

  // `offset` leads to another stage, and `k_index` is even.
  __device__ __forceinline__ KTiles load(u32 offset, u32 k_index) const {
    offset += k_index * kRepackedTileBytes;
    const uint2 scales = ld_shared_v2(scales_ + offset);
    return {{ld_shared_v2(data_ + offset), ld_shared_v2(swapped_ + offset), ld_shared_v2(data_ + offset + 32),
             ld_shared_v2(swapped_ + offset + 32)},
            scales,
            table_};
  }

 private:
  u32 data_, swapped_, scales_;  // this lane's, in the first two k-tiles
  u32 table_;
};
