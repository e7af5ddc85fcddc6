// The Hopper kernel's sizes, costs and shared memory.
#pragma once
#include "hopper/hand_over.cuh"
#include "scheduler.cuh"
#include "tile_queue.cuh"

constexpr u32 kCtas = 2;
constexpr u32 kCtaRows = kAtomRows;
constexpr u32 kMathWarps = 8;
constexpr u32 kMathThreads = 32 * kMathWarps;
constexpr u32 kWeightStages = 4;
constexpr u32 kWeightStageBytes = kBlockSlabs * kPieceBytes;
constexpr u32 kRawScalesOffset = kBlockSlabs * kPieceDataBytes;  // raw weights: all the data, then the atoms
constexpr u32 kTokenBytes = 2 * kSlabK;
constexpr u32 kActivationSlots = 8;
constexpr u32 kActivationRingBytes = 135 * 1024;
constexpr u32 kBoxTokens = 16;
constexpr u32 kStagedTokens = 64;
constexpr u32 kDecodeBandTokens = 4, kDecodeBatchSlabs = 8;
constexpr u32 kStoreBarriers = 1;  // named barriers, one for each math warpgroup

// The slabs in one turn of the main loop. Every instruction counts in a narrow tile, so its turn is a whole block.
// A wider one's is half, to compile faster, and so is one of raw weights, which need more registers.
__device__ constexpr u32 turn_slabs(u32 tokens) { return PREPARED && tokens <= 112 ? kBlockSlabs : kBlockSlabs / 2; }

// Costs count the time in which the tensor cores multiply one token by 128 rows and 256 k: 16 cycles.
struct HopperPolicy {
  static constexpr u32 kThreads = kMathThreads + 128;
  static constexpr u32 kTileRows = kCtas * kCtaRows;
  static constexpr u32 kTokenStep = kWidthStep, kNarrowest = 32, kWidest = 256;
  static constexpr Sharing kBestSharing = kByCost;
  static constexpr u32 kStartCost = 120;

  // Measured. The tensor cores set the pace from about 128 tokens, the decoding below that, and memory at the end.
  static __device__ __forceinline__ u32 block_cost(u32 tokens) {
    const u32 width = instruction_width(tokens);
    const u32 decoding = BFLOAT16 ? 56 + width * 21 / 32 : 50 + width * 20 / 32;
    return max(max(decoding, 8 + width * 31 / 32), width * 35 / 32 - 21);
  }
  static __device__ __forceinline__ u32 tile_cost(u32 width) { return kStartCost + width * 11 / 16; }
  static __device__ __forceinline__ float width_for(float cost, u32 blocks) {
    return __fdividef(cost - kStartCost, blocks + 11.0f / 16) - 4;
  }
  static __device__ __forceinline__ u32 cut_slabs(u32 tokens) { return turn_slabs(tokens); }
};

using SumHandOver = HandOver<kCtas, kMathThreads>;

// No tokens end the kernel.
struct alignas(16) Tile : Assignment {
  u32 gives_notice;    // the scheduler waits to hear that the next tile is wanted
  u32 freed_decoding;  // it has arrived at `rest_wanted` in warp 2's place

  __device__ __forceinline__ u32 slabs() const { return ceil_div(k, kSlabK); }

  // The loading warps fill the main loop's last turn with zeros, so no width needs code of its own for the end of K.
  __device__ __forceinline__ u32 padded_end_slab() const {
    const u32 spare = turn_slabs(instruction_width(tokens)) - 1;
    return (end_slab + spare) & ~spare;
  }
};

struct Storage {
  u8 weights[kWeightStages][kWeightStageBytes];
  u8 activations[kActivationRingBytes];
  u8 results[kMathWarps / 4][kStagedTokens * 128];
  TileQueue<Tile, kCtas> queue;
  u64 weights_loaded[kWeightStages], weights_read[kWeightStages];
  u64 activations_loaded[kActivationSlots], activations_read[kActivationSlots];
  u64 tile_wanted, sums_stored;
  u64 share_claimed, start_stored, rest_wanted, share_stored, activations_decoded;
  u32 share_was_taken;
  ScheduleStorage<HopperPolicy> schedule;
};
static_assert(kWeightStageBytes % 1024 == 0 && kActivationRingBytes % 1024 == 0, "the swizzle repeats at 1 KiB");
static_assert(sizeof(Storage) <= SHARED_BYTES);

// A stage of activations is as large as its tile's width needs, so the ring is cut up anew when that changes.
// The loading warp and the math warps each keep one of these, and so agree on where a stage lies.
struct ActivationRing {
  u32 width = 0;
  u32 slot = 0;
  u32 parities = 0;  // bit s is that of slot s's next use

  static __device__ constexpr u32 stage_slabs(u32 width) { return PREPARED && width <= 64 ? 4 : width <= 128 ? 2 : 1; }
  static __device__ constexpr u32 slab_bytes(u32 width) { return width * kTokenBytes; }
  static __device__ constexpr u32 stage_bytes(u32 width) { return stage_slabs(width) * slab_bytes(width); }
  static __device__ constexpr u32 stages(u32 width) {
    const u32 fitting = kActivationRingBytes / stage_bytes(width);
    return fitting < kActivationSlots ? fitting : kActivationSlots;
  }

  __device__ __forceinline__ void set_width(u32 new_width) {
    if (new_width != width) slot = 0;
    width = new_width;
  }

  __device__ __forceinline__ u32 parity() const { return parities >> slot & 1; }

  __device__ __forceinline__ void advance(u32 stages) {
    parities ^= 1 << slot;
    slot = slot + 1 < stages ? slot + 1 : 0;
  }
};
