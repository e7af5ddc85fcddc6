// The narrow build's sizes and shared memory.
#pragma once
#include "hopper/narrow/tile_scheduler.cuh"
#include "hopper/warp_epilogue.cuh"

constexpr u32 kMathWarps = kAtomRows / kWarpRows, kStages = 4;
constexpr u32 kTokenBytes = 2 * kBlockK + 16;  // the padding puts eight tokens in different banks
static_assert(THREADS == 32 * (kMathWarps + kStages) && MAX_BLOCK_M == kPartTokens);

struct alignas(16) TileInfo {
  u32 tokens;  // zero ends the kernel
  u32 first_n, n, k;
  u32 working_warps;  // a bit for each math warp that has rows to multiply
};

struct alignas(PREPARED ? 128 : 1024) Stage {
  u8 weights[kKTilesPerBlock][kRepackedTileBytes];
  u8 tokens[MAX_BLOCK_M][kTokenBytes];
  TileInfo info;            // in a tile's first stage
  Destination destination;  // in its last
};

struct Storage {
  Stage stages[kStages];
  TileSums tile_sums;
  u64 full[kStages], empty[kStages];
};
static_assert(sizeof(Storage) <= SHARED_BYTES);
