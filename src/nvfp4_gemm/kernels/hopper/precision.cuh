// What differs between the builds for 16-bit, NVFP4 and FP8 activations.
// Macros: NVFP4 and FP8, and those of weight_fragments.cuh.
#pragma once
#include "hopper/fp8/weights.cuh"
#include "hopper/lane_blocks.cuh"

// A token's row in shared memory has 128 bytes, which is what four wgmma steps take.
constexpr u32 kRowBytes = 128, kRowKTiles = FP8 ? 2 : 1;
// Weights are loaded so many k-tiles at a time, and are then dequantized in pairs of steps.
constexpr u32 kLoadKTiles = FP8 || NVFP4 ? 2 : 1, kLoadPairs = 2 * kLoadKTiles / kRowKTiles;
constexpr float kWeightRescale = FP8 ? kFp8Rescale : kDequantRescale;

#if FP8
using Weights = Fp8WeightStage;
#elif NVFP4
using Weights = BlockWeightStage;
#else
using Weights = WeightStage;
#endif

// `storage` is the kernel's, and in FP8 has the table.
template <class Storage>
__device__ __forceinline__ Weights weights_at(u32 address, u32 thread, const Storage& storage) {
#if FP8
  return {address, thread, storage.magnitudes};
#else
  return {address, thread};
#endif
}

// Dequantizes the four steps that meet one row of activations. `is_odd` tells which, where a load serves two.
__device__ __forceinline__ void dequantize_row(const Weights::Loaded& loaded, bool is_odd, uint4 (&steps)[4]) {
  const u32 pair = 2 * is_odd % kLoadPairs;
  loaded.dequantize(pair, steps[0], steps[1]);
  loaded.dequantize(pair + 1, steps[2], steps[3]);
}
