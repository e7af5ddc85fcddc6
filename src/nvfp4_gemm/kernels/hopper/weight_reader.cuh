// Reads a math warp's 16 weight rows from the ring, one slab at a time, and decodes them for wgmma.
#pragma once
#include "hopper/storage.cuh"
#include "weight_fragments.cuh"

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

  // `place` is the slab's within its stage.
  __device__ __forceinline__ void load(u32 place) {
    if (PREPARED) {
      words_ = load_shared_quad(data_ + stage_offset_ + place * kPieceBytes);
      scale_words_ = load_shared_pair(scales_ + stage_offset_ + place * kPieceBytes);
    } else {
      // The exclusive or undoes TMA's 128-byte swizzle.
      const u32 first = (data_ + stage_offset_) ^ place * 32, second = first ^ 16;
      words_ = {gather_lane_bytes(first), gather_lane_bytes(first + 8 * 128), gather_lane_bytes(second),
                gather_lane_bytes(second + 8 * 128)};
      const u32 scales = scales_ + stage_offset_ + place * kAtomBytes;
      scale_words_ = {load_shared_word(scales), load_shared_word(scales + 8 * 16)};
    }
  }

  // Hands the stage back. Called after the last load from it.
  // Every lane arrives: that costs no more than electing one, which compute-sanitizer takes for a race.
  __device__ __forceinline__ void release() {
    fence_async_proxy();  // without it, TMA's next write can overtake the loads
    barrier_arrive(shared_address(&storage_.weights_read[turn_ % kWeightStages]));
    ++turn_;
  }

  __device__ __forceinline__ void decode(uint4 (&steps)[4]) const {
    decode_steps({words_.x, words_.y}, scale_words_, 0, steps[0], steps[1]);
    decode_steps({words_.z, words_.w}, scale_words_, 1, steps[2], steps[3]);
  }

 private:
  Storage& storage_;
  u32 data_, scales_;  // this lane's, in the ring's first slab
  u32 stage_offset_;
  u32 turn_ = 0;
  uint4 words_;
  uint2 scale_words_;
};
