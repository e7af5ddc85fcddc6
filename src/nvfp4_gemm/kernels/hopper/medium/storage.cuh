// The medium build's sizes and shared memory.
#pragma once
#include "hopper/medium/tile_scheduler.cuh"

constexpr u32 kMathWarps = BLOCK_N / kWarpRows, kStages = 4;
constexpr u32 kAtoms = BLOCK_N / kAtomRows;
constexpr u32 kStageBytes = 52 * 1024;
static_assert(THREADS == 32 * (kMathWarps + kStages));

// A stage holds as many k-tiles as fit: first those of the tokens, in the 128-byte swizzle, and then those of each 128
// weight rows.
struct StageLayout {
  u32 block_m;

  __device__ constexpr u32 k_tiles() const { return block_m > 64 ? 2 : block_m > 32 ? (FP8 ? 4 : NVFP4 ? 2 : 3) : 4; }
  __device__ constexpr u32 stages(u32 count) const {
    return k_tiles() == 3 ? ceil_div(count, 3) : k_tiles() == 4 ? ceil_div(count, 4) : ceil_div(count, 2);
  }
  __device__ constexpr u32 token_tile_bytes() const { return block_m * (kRowBytes / kRowKTiles); }
  __device__ constexpr u32 weights(u32 atom) const {
    return k_tiles() * (token_tile_bytes() + atom * kRepackedTileBytes);
  }
};
static_assert(StageLayout{32}.weights(kAtoms) <= kStageBytes && StageLayout{64}.weights(kAtoms) <= kStageBytes &&
              StageLayout{MAX_BLOCK_M}.weights(kAtoms) <= kStageBytes);

struct alignas(16) TileInfo {
  u32 tokens;  // zero ends the kernel
  u32 first_n, end_n, k_tiles;
};

struct Storage {
  u8 stages[kStages][kStageBytes];
  u8 results[kMathWarps][kPartBytes];
#if FP8
  MagnitudeTable magnitudes;
  float row_scales[kStages][MAX_BLOCK_M];  // with a tile's last stage
#endif
  TileInfo infos[kStages];            // with a tile's first stage
  Destination destinations[kStages];  // with its last
  TileCounts tile_counts;
  u64 full[kStages], empty[kStages];
};
static_assert(kStageBytes % 1024 == 0, "the swizzle repeats at 1 KiB");
static_assert(sizeof(Storage) <= SHARED_BYTES);
