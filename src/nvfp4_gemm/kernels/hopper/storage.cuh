// The Hopper kernel's sizes, costs and shared memory.
#pragma once
#include "hopper/dequant_unit.cuh"
#include "hopper/stream_k_fixup.cuh"
#include "hopper/precision.cuh"
#include "scheduler.cuh"
#include "tile_queue.cuh"

constexpr u32 kCtas = CTAS;
constexpr u32 kCtaN = kAtomRows;
constexpr u32 kMathWarps = MATH_WARPS;
constexpr u32 kMathThreads = 32 * kMathWarps;
constexpr u32 kWeightStages = 4;
constexpr u32 kWeightStageBytes = kKTilesPerBlock * kRepackedTileBytes;
constexpr u32 kMaxActivationStages = 8;
constexpr u32 kActivationPipelineBytes = (FP8 ? 128 : 135) * 1024;
constexpr u32 kBoxTokens = BOX_TOKENS;
constexpr u32 kStagedTokens = 64;
constexpr u32 kStoreBarriers = 1;  // the first of two named barriers, one for each math warpgroup
constexpr u32 kMathBarrier = 3;
static_assert(THREADS == kMathThreads + 128 && BLOCK_M_STEP == kBlockMStep && MAX_BLOCK_M == 2 * Accumulators::kCount);

// Returns the k-tiles in one iteration of the mainloop. With few tokens the loop's overhead shows, so an iteration is a
// whole k-block. It is half of one for more tokens, to compile faster, and for raw weights with k in order,
// which need more registers.
__device__ constexpr u32 unrolled_k_tiles(u32 tokens) {
  return FP8 || ((PREPARED || NVFP4) && tokens <= 112) ? kKTilesPerBlock : kKTilesPerBlock / 2;
}

// Costs count the time in which the tensor cores multiply one token by 128 rows and 256 k: 16 cycles.
struct HopperPolicy {
  static constexpr u32 kThreads = THREADS;
  static constexpr u32 kBlockN = kCtas * kCtaN;
  static constexpr u32 kTokenStep = BLOCK_M_STEP, kMinBlockM = MIN_BLOCK_M, kMaxBlockM = MAX_BLOCK_M;
  static constexpr Schedule kBestSchedule = kStreamK;
  static constexpr u32 kStartCost = 120;

  // These are fitted to measurements. Dequantizing sets the pace up to about 128 tokens, the tensor cores above that,
  // and memory for the largest tiles.
  static __device__ __forceinline__ u32 k_block_cost(u32 tokens) {
    const u32 block_m = wgmma_block_m(tokens);
    if (FP8) return 66 + block_m * 10 / 32;
    const u32 dequantizing = BFLOAT16 ? 56 + block_m * 21 / 32 : 50 + block_m * 20 / 32;
    return max(max(dequantizing, 8 + block_m * 31 / 32), block_m * 35 / 32 - 21);
  }
  static __device__ __forceinline__ u32 tile_cost(u32 block_m) { return kStartCost + block_m * 11 / 16; }
  static __device__ __forceinline__ float block_m_for(float cost, u32 k_blocks) {
    if (FP8) return __fdividef(cost - kStartCost, k_blocks * 0.55f + 11.0f / 16);
    return __fdividef(cost - kStartCost, k_blocks + 11.0f / 16) - 4;
  }
  static __device__ __forceinline__ u32 k_split_step(u32 tokens) { return unrolled_k_tiles(tokens); }
};

using TileScheduler = Scheduler<Problem, HopperPolicy>;
using Fixup = StreamKFixup<kCtas, kMathThreads>;

// A tile of zero tokens ends the kernel.
struct alignas(16) Tile : WorkTile {
  u32 requests_next;  // warp 1 must arrive at `tile_wanted` before the scheduler claims another tile

  __device__ __forceinline__ u32 k_tiles() const { return ceil_div(k, kTileK); }

  // The producers pad the mainloop's last iteration with zeros, so that no block_m needs its own code for the end of K.
  __device__ __forceinline__ u32 padded_end_k_tile() const {
    const u32 spare = unrolled_k_tiles(wgmma_block_m(tokens)) - 1;
    return (end_k_tile + spare) & ~spare;
  }
};

struct Storage {
  u8 weights[kWeightStages][kWeightStageBytes];
  u8 activations[kActivationPipelineBytes];
  u8 results[kMathWarps / 4][kStagedTokens * 128];
  u8 bounce[NVFP4 ? kBounceBytes : 16];  // warp 3's, for dequantizing. The math warps use `results`
#if FP8
  MagnitudeTable magnitudes;
  float row_scales[kMathWarps / 4][HopperPolicy::kMaxBlockM];
#endif
  TileQueue<Tile, kCtas> queue;
  u64 weights_full[kWeightStages], weights_empty[kWeightStages];
  u64 activations_full[kMaxActivationStages], activations_empty[kMaxActivationStages];
  u64 tile_wanted, partials_stored;
  u64 share_claimed, start_stored, share_stored, share_announced, activations_converted;
  uint2 own_units;  // the range in which the units of this CTA's share are to be converted
  SchedulerStorage<HopperPolicy> schedule;
};
static_assert(kWeightStageBytes % 1024 == 0 && kActivationPipelineBytes % 1024 == 0, "the swizzle repeats at 1 KiB");
static_assert(sizeof(Storage) <= SHARED_BYTES);

// The size of an activation stage depends on the tile's block_m, so the buffer is divided anew when that changes. The
// producer and the math warps each keep one of these states, and so agree on where a stage lies.
struct ActivationPipelineState {
  u32 block_m = 0;
  u32 stage = 0;
  u32 parities = 0;  // bit s is the parity of stage s's next use

  static __device__ constexpr u32 stage_k_tiles(u32 block_m) {
    if (FP8) return block_m <= 128 ? 4 : 2;
    return (PREPARED || NVFP4) && block_m <= 64 ? 4 : block_m <= 128 ? 2 : 1;
  }
  static __device__ constexpr u32 k_tile_bytes(u32 block_m) { return block_m * (kRowBytes / kRowKTiles); }
  static __device__ constexpr u32 stage_bytes(u32 block_m) { return stage_k_tiles(block_m) * k_tile_bytes(block_m); }
  static __device__ constexpr u32 stages(u32 block_m) {
    const u32 fitting = kActivationPipelineBytes / stage_bytes(block_m);
    return fitting < kMaxActivationStages ? fitting : kMaxActivationStages;
  }

  __device__ __forceinline__ void set_block_m(u32 new_block_m) {
    if (new_block_m != block_m) stage = 0;
    block_m = new_block_m;
  }

  __device__ __forceinline__ u32 parity() const { return parities >> stage & 1; }

  __device__ __forceinline__ void advance(u32 stages) {
    parities ^= 1 << stage;
    stage = stage + 1 < stages ? stage + 1 : 0;
  }
};
