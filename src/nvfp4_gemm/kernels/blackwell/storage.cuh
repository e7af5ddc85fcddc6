// What lies where in shared memory and in tensor memory.
#pragma once
#include "blackwell/tile.cuh"
#include "ptx/tcgen05.cuh"

constexpr u32 kStoringWarps = 8, kLoadingWarp = 8, kMultiplyingWarp = 9;
static_assert(THREADS == 32 * (kMultiplyingWarp + 1));

constexpr u32 kSlots = 12;  // pairs of barriers for the stages in flight
constexpr u32 kStripTokens = kWidthStep, kStripRows = 32;

struct Bookkeeping {
  u8 strips[kStoringWarps][kStripTokens * kStripRows * 2];
  ScheduleStorage<BlackwellPolicy> schedule;
  u64 loaded[kSlots], consumed[kSlots];
  u64 summed[2], middle_read[2], all_read[2];
  u32 tensor_memory;
};

constexpr u32 kRingBytes = (SHARED_BYTES - sizeof(Bookkeeping)) / 1024 * 1024;
static_assert(kRingBytes / kSmallestStageBytes < kSlots, "the ring runs out of bytes before it does of slots");

struct StageRing {
  u8 ring[kRingBytes];
};

struct Storage : StageRing, Bookkeeping {};
static_assert(sizeof(Storage) <= SHARED_BYTES);

// Which barriers a stage uses, and which of their phases.
struct Turn {
  u32 slot = 0, parity = 0;

  __device__ __forceinline__ void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
};

// A stage is as large as its tile needs, so narrow tiles have more of them in flight. Each warp that
// follows the ring keeps one of these, and they agree because they walk the same tiles.
struct RingCursor {
  u32 end = 0;

  // Returns the next stage's offset. A stage that would wrap starts at zero instead.
  __device__ __forceinline__ u32 place(u32 bytes) {
    const u32 offset = end + bytes <= kRingBytes ? end : 0;
    end = offset + bytes;
    return offset;
  }
};

// PTX does not order a copy after an MMA that still reads its columns. So stages alternate between two
// sets of scale columns, and a set is refilled only once the stage that used it has been consumed.
// A set holds every slab's token scales, then its weight scales. PTX gives no rule for their alignment,
// and in this order an MMA's scales never cross a multiple of eight columns.
constexpr u32 kAtomColumns = 4;
constexpr u32 kTokenScaleColumns = kMostTokenPanels * kAtomColumns;
constexpr u32 kFirstWeightScaleColumn = kBlockSlabs * kTokenScaleColumns;
constexpr u32 kScaleSetColumns = kFirstWeightScaleColumn + kBlockSlabs * kAtomColumns;
constexpr u32 kScaleSets = 2;
constexpr u32 kSumColumns = kTensorMemoryColumns - kScaleSets * kScaleSetColumns;
static_assert(kSlots % kScaleSets == 0 && kSumColumns % 16 == 0 && kScaleSetColumns % kTokenScaleColumns == 0);

// Tiles alternate between two accumulators, which grow towards each other from the two ends of the
// sum columns. The middle is the columns that the widest tiles of both sides would use.
struct Accumulator {
  u32 number = 0;  // of the tile, among those with any k

  __device__ __forceinline__ u32 side() const { return number % 2; }
  __device__ __forceinline__ u32 parity() const { return number / 2 % 2; }
  __device__ __forceinline__ u32 first_column(u32 width) const { return side() ? kSumColumns - width : 0; }

  static __device__ __forceinline__ u32 middle_columns(u32 width) {
    constexpr u32 kOwnColumns = kSumColumns - BlackwellPolicy::kWidest;
    return max(width, kOwnColumns) - kOwnColumns;
  }
};
