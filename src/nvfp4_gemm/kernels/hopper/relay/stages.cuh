// A tile of the relay build, and the shared memory that its k-blocks pass through.
#pragma once
#include "hopper/narrow/params.cuh"
#include "hopper/warp_epilogue.cuh"

constexpr u32 kWarpgroupThreads = 128, kWarpgroups = THREADS / kWarpgroupThreads;
constexpr u32 kRelayKTiles = K_TILES, kRelayK = kRelayKTiles * kTileK;  // of a k-block
constexpr u32 kTokenTileBytes = BLOCK_M * kRowBytes;
static_assert(BLOCK_M == kPartTokens && BLOCK_N == 4 * kWarpRows);

// A tile as one warp sees it. In each warpgroup, the warp of the same rank has the same 16 rows.
struct Tile {
  u32 group;
  u32 first_token, tokens;
  u32 first_n, n, k;  // `first_n` is the warp's own
  u32 rank;
  bool has_rows;
};

// A warpgroup's two stages. They hold zeros past K.
struct Stages {
  u8 tokens[2][kRelayKTiles][kTokenTileBytes];   // in the 128-byte swizzle
  u8 weights[kRelayKTiles][kRepackedTileBytes];  // laid out for 128 rows, of which each stage has half
};
