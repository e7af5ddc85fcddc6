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

  __device__ __forceinline__ void acquire() {
    const u32 stage = turn_ % kWeightStages;
    barrier_wait(shared_address(&storage_.weights_loaded[stage]), turn_ / kWeightStages % 2);
    stage_offset_ = stage * kWeightStageBytes;
  }

  // `place` is the slab's within its stage. Scales past `real_k` may be NaN, which a zero activation would not cancel.
  __device__ __forceinline__ void load(u32 place, u32 real_k = kSlabK) {
    if (PREPARED) {
      words_ = load_shared_quad(data_ + stage_offset_ + place * kPieceBytes);
      scale_words_ = load_shared_pair(scales_ + stage_offset_ + place * kPieceBytes);
    } else {
      // The exclusive or undoes TMA's 128-byte swizzle.
      const u32 first = (data_ + stage_offset_) ^ place * 32, second = first ^ 16;
      words_ = {gather(first), gather(first + 8 * 128), gather(second), gather(second + 8 * 128)};
      const u32 scales = scales_ + stage_offset_ + place * kAtomBytes;
      const u32 kept = ~0u >> (kSlabK - real_k) / kScaleK * 8;
      scale_words_ = {load_shared_word(scales) & kept, load_shared_word(scales + 8 * 16) & kept};
    }
  }

  // Hands the stage back. Called after the last load from it.
  __device__ __forceinline__ void release() {
    fence_async_proxy();  // without it, TMA's next write can overtake the loads
    __syncwarp();
    barrier_arrive_if(lane_index() == 0, shared_address(&storage_.weights_read[turn_ % kWeightStages]));
    ++turn_;
  }

  __device__ __forceinline__ void decode(uint4 (&steps)[4]) const {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      uint4 first, second;
      if (PREPARED) {
        first = Decoder::fragment_values(half ? words_.z : words_.x);
        second = Decoder::fragment_values(half ? words_.w : words_.y);
      } else {
        const uint4 upper = Decoder::packed_values(half ? words_.z : words_.x);
        const uint4 lower = Decoder::packed_values(half ? words_.w : words_.y);
        first = {upper.x, lower.x, upper.y, lower.y};
        second = {upper.z, lower.z, upper.w, lower.w};
      }
      const u32 upper_scales = Decoder::scales(half_of(scale_words_.x, half));
      const u32 lower_scales = Decoder::scales(half_of(scale_words_.y, half));
      steps[2 * half] = scale(first, repeat_half<0>(upper_scales), repeat_half<0>(lower_scales));
      steps[2 * half + 1] = scale(second, repeat_half<1>(upper_scales), repeat_half<1>(lower_scales));
    }
  }

 private:
  // Byte q of each of four words.
  static __device__ __forceinline__ u32 gather(u32 address) {
    const uint4 words = load_shared_quad(address);
    const u32 selector = 0x40 + lane_index() % 4 * 0x11;
    return __byte_perm(__byte_perm(words.x, words.y, selector), __byte_perm(words.z, words.w, selector), 0x5410);
  }

  static __device__ __forceinline__ uint4 scale(uint4 values, u32 upper, u32 lower) {
    return {Decoder::multiply(values.x, upper), Decoder::multiply(values.y, lower),
            Decoder::multiply(values.z, upper), Decoder::multiply(values.w, lower)};
  }

  Storage& storage_;
  u32 data_, scales_;  // this lane's, in the ring's first slab
  u32 stage_offset_;
  u32 turn_ = 0;
  uint4 words_;
  uint2 scale_words_;
};
