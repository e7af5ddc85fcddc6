// What differs between the exact builds and those for FP8. Macros: FP8, and those of weight_fragments.cuh.
#pragma once
#include "hopper/fp8/weights.cuh"
#include "hopper/weight_stage.cuh"

// A token's row in shared memory has 128 bytes, which is what four wgmma steps take.
constexpr u32 kRowBytes = 128, kRowKTiles = FP8 ? 2 : 1;
constexpr float kWeightRescale = FP8 ? kFp8Rescale : kDequantRescale;
constexpr bool kTakesNvfp4 = !FP8 && !BFLOAT16 && (PREPARED || PERMUTES_K);

// `storage` is the kernel's, and in FP8 has the table.
#if FP8
using Weights = Fp8WeightStage;
using LoadedWeights = Fp8WeightStage::KTiles;
template <class Storage>
__device__ __forceinline__ Weights weights_at(u32 address, u32 thread, const Storage& storage) {
  return {address, thread, storage.magnitudes};
}
#else
using Weights = WeightStage;
using LoadedWeights = WeightStage::KTile;
template <class Storage>
__device__ __forceinline__ Weights weights_at(u32 address, u32 thread, const Storage&) {
  return {address, thread};
}
#endif
