// Reads a math warp's 16 weight rows from the ring, and decodes them for wgmma.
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

  __device__ __forceinline__ void acquire() const {
    barrier_wait(shared_address(&storage_.weights_loaded[turn_ % kWeightStages]), turn_ / kWeightStages % 2);
  }

  template <u32 kSlabs>
  __device__ __forceinline__ void read(u32 first_slab, uint4 (&fragments)[kSlabs][4]) const {
    const u32 stage = turn_ % kWeightStages * kWeightStageBytes, first_place = first_slab % kBlockSlabs;
#pragma unroll
    for (u32 i = 0; i < kSlabs; ++i) {
      if (PREPARED)
        read_prepared(stage + (first_place + i) * kPieceBytes, fragments[i]);
      else
        read_raw(stage, first_place + i, first_slab + i == last_slab_ ? last_scales_kept_ : ~0u, fragments[i]);
    }
  }

  // Hands the stage back. Called after the last read from it.
  __device__ __forceinline__ void release() {
    fence_async_proxy();  // without it, TMA's next write can overtake the loads
    __syncwarp();
    if (lane_index() == 0) barrier_arrive(shared_address(&storage_.weights_read[turn_ % kWeightStages]));
    ++turn_;
  }

 private:
  __device__ __forceinline__ void read_prepared(u32 piece, uint4 (&steps)[4]) const {
    const uint4 words = load_shared_quad(data_ + piece);
    const uint2 scales = load_shared_pair(scales_ + piece);
    steps[0] = Decoder::fragment_values(words.x), steps[1] = Decoder::fragment_values(words.y);
    steps[2] = Decoder::fragment_values(words.z), steps[3] = Decoder::fragment_values(words.w);
    apply_scales(steps, scales.x, scales.y);
  }

  __device__ __forceinline__ void read_raw(u32 stage, u32 place, u32 scales_kept, uint4 (&steps)[4]) const {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const u32 address = (data_ ^ (2 * place + half) * 16) + stage;  // undoes TMA's 128-byte swizzle
      const uint4 upper = Decoder::packed_values(gather(load_shared_quad(address)));
      const uint4 lower = Decoder::packed_values(gather(load_shared_quad(address + 8 * 128)));
      steps[2 * half] = {upper.x, lower.x, upper.y, lower.y};
      steps[2 * half + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
    const u32 scales = scales_ + stage + place * kAtomBytes;
    apply_scales(steps, load_shared_word(scales) & scales_kept, load_shared_word(scales + 8 * 16) & scales_kept);
  }

  static __device__ __forceinline__ void apply_scales(uint4 (&steps)[4], u32 upper_bytes, u32 lower_bytes) {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const u32 upper = Decoder::scales(upper_bytes >> 16 * half), lower = Decoder::scales(lower_bytes >> 16 * half);
      steps[2 * half] = scale(steps[2 * half], repeat_half<0>(upper), repeat_half<0>(lower));
      steps[2 * half + 1] = scale(steps[2 * half + 1], repeat_half<1>(upper), repeat_half<1>(lower));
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
  u32 turn_ = 0;
  u32 last_slab_, last_scales_kept_;
};
