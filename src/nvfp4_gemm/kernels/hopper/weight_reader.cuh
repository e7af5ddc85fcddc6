// Reads a math warp's 16 weight rows from the ring, one slab at a time, and decodes them for wgmma.
//
// For each 16 k, lane 4 g + q gives wgmma four registers: bytes q and q + 4 of rows g and g + 8.
// Prepared weights are stored in that order. Raw weights are gathered into it, so both give the same bits.
#pragma once
#include "decode.cuh"
#include "hopper/storage.cuh"

template <class Decoder>
class WeightReader {
 public:
  __device__ __forceinline__ WeightReader(Storage& storage, u32 thread) : storage_(storage) {
    const u32 row = thread / 32 * 16 + lane_index() / 4;
    const u32 ring = shared_address(storage.weights);
    data_ = ring + (PREPARED ? thread * 16 : row * 128 + row % 8 * 16);
    scales_ = ring + (PREPARED ? kPieceDataBytes + thread / 4 * 8 : kRawScalesOffset + offset_in_atom(row));
  }

  __device__ __forceinline__ void start_tile(u32 end_slab, u32 k) {
    last_slab_ = end_slab - 1;
    // Padding may hold NaN, which a zero activation would not cancel.
    const u32 padded_scales = max(end_slab * kSlabK, k) / kScaleK - k / kScaleK;
    last_scales_kept_ = ~0u >> 8 * padded_scales;
  }

  __device__ __forceinline__ void load_even(u32 slab) {
    const u32 stage = turn_ % kWeightStages, place = slab % kBlockSlabs;
    if (place == 0) barrier_wait(shared_address(&storage_.weights_loaded[stage]), turn_ / kWeightStages % 2);
    const u32 stage_offset = stage * kWeightStageBytes;
    // Raw rows are in TMA's 128-byte swizzle, which an exclusive or undoes.
    even_data_ = PREPARED ? data_ + (stage_offset + place * kPieceBytes) : (data_ ^ place * 32) + stage_offset;
    even_scales_ = scales_ + (stage_offset + place * (PREPARED ? kPieceBytes : kAtomBytes));
    load(slab, even_data_, even_scales_);
  }

  __device__ __forceinline__ void load_odd(u32 slab) {
    load(slab, PREPARED ? even_data_ + kPieceBytes : even_data_ ^ 32, even_scales_ + (PREPARED ? kPieceBytes : kAtomBytes));
  }

  // Hands the stage back. Called after the last load from it.
  __device__ __forceinline__ void release() {
    fence_async_proxy();  // without it, TMA's next write can overtake the loads
    __syncwarp();
    if (lane_index() == 0) barrier_arrive(shared_address(&storage_.weights_read[turn_ % kWeightStages]));
    ++turn_;
  }

  __device__ __forceinline__ void decode(uint4 (&steps)[4]) const {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      uint4 first, second;
      if (PREPARED) {
        first = Decoder::fragment_values(half ? words_[0].z : words_[0].x);
        second = Decoder::fragment_values(half ? words_[0].w : words_[0].y);
      } else {
        const uint4 upper = Decoder::packed_values(gather(words_[2 * half]));
        const uint4 lower = Decoder::packed_values(gather(words_[2 * half + 1]));
        first = {upper.x, lower.x, upper.y, lower.y};
        second = {upper.z, lower.z, upper.w, lower.w};
      }
      const u32 upper_scales = Decoder::scales(scale_words_.x >> 16 * half);
      const u32 lower_scales = Decoder::scales(scale_words_.y >> 16 * half);
      steps[2 * half] = scale(first, repeat_half<0>(upper_scales), repeat_half<0>(lower_scales));
      steps[2 * half + 1] = scale(second, repeat_half<1>(upper_scales), repeat_half<1>(lower_scales));
    }
  }

 private:
  __device__ __forceinline__ void load(u32 slab, u32 data, u32 scales) {
    if (PREPARED) {
      words_[0] = load_shared_quad(data);
      scale_words_ = load_shared_pair(scales);
    } else {
#pragma unroll
      for (u32 i = 0; i < 4; ++i) words_[i] = load_shared_quad((data ^ i / 2 * 16) + i % 2 * 8 * 128);
      const u32 kept = slab == last_slab_ ? last_scales_kept_ : ~0u;
      scale_words_ = {load_shared_word(scales) & kept, load_shared_word(scales + 8 * 16) & kept};
    }
  }

  // Byte q of each of four words.
  static __device__ __forceinline__ u32 gather(uint4 words) {
    const u32 selector = 0x40 + lane_index() % 4 * 0x11;
    return __byte_perm(__byte_perm(words.x, words.y, selector), __byte_perm(words.z, words.w, selector), 0x5410);
  }

  static __device__ __forceinline__ uint4 scale(uint4 values, u32 upper, u32 lower) {
    return {Decoder::multiply(values.x, upper), Decoder::multiply(values.y, lower),
            Decoder::multiply(values.z, upper), Decoder::multiply(values.w, lower)};
  }

  Storage& storage_;
  u32 data_, scales_;  // this lane's, in the ring's first slab
  u32 even_data_, even_scales_;
  u32 turn_ = 0;
  u32 last_slab_, last_scales_kept_;
  uint4 words_[4];
  uint2 scale_words_;
};
