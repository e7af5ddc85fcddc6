// Reads a math warp's 16 weight rows from the pipeline, one k-tile at a time, and dequantizes them for wgmma.
#pragma once
#include "hopper/storage.cuh"

class WeightReader {
 public:
  __device__ __forceinline__ WeightReader(Storage& storage, u32 thread)
      : storage_(storage), first_stage_(weights_at(shared_address(storage.weights), thread, storage)) {}

  __device__ __forceinline__ void acquire() {
    const u32 stage = iter_ % kWeightStages;
    mbarrier_wait(shared_address(&storage_.weights_full[stage]), iter_ / kWeightStages % 2);
    stage_offset_ = stage * kWeightStageBytes;
  }

  // Loads the weights for one row of activations, from this k-tile of the stage. An odd row's may be there already.
  __device__ __forceinline__ void load(u32 k_index, bool is_odd) {
    if (!is_odd || kLoadKTiles == kRowKTiles) loaded_ = first_stage_.load(stage_offset_, k_index);
  }

  // Returns the stage to the producer, after the last load from it. Every lane arrives, because that costs no more than
  // electing one, and compute-sanitizer reports a race if only one does.
  __device__ __forceinline__ void release() {
    fence_proxy_async();  // without it, TMA's next write can overtake the loads
    mbarrier_arrive(shared_address(&storage_.weights_empty[iter_ % kWeightStages]));
    ++iter_;
  }

  __device__ __forceinline__ void dequantize(uint4 (&steps)[4], bool is_odd) const {
    dequantize_row(loaded_, is_odd, steps);
  }

 private:
  Storage& storage_;
  const Weights first_stage_;
  u32 stage_offset_;
  u32 iter_ = 0;
  Weights::Loaded loaded_;
};
