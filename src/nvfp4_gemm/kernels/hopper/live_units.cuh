// The units of dequantizing (dequant_unit.cuh) whose tokens belong to a group. The host numbers the units of
// whole buffers, of which sizes on the device may leave most unused.
#pragma once
#include "hopper/params.cuh"
#include "live_rows.cuh"

// A whole warp uses it, once the sizes may be read. Every warp of the grid finds the same.
class LiveUnits {
 public:
  u32 first = 0, end;

  __device__ __forceinline__ explicit LiveUnits(const Problem& problem)
      : end(problem.dequant_units), problem_(problem) {
    if (problem.form == kListed) return;
    const auto [lowest, highest] = live_rows(problem);
    if (lowest == highest) {
      end = 0;
    } else if (problem.form == kOffsets) {
      first = lowest / DEQUANT_UNIT_TOKENS << problem.dequant.shift;
      end = ceil_div(highest, DEQUANT_UNIT_TOKENS) << problem.dequant.shift;
    }
  }

  // Returns the first live one of `unit`, `unit + step` and so on. If there is none, the result is at least `end`.
  __device__ __forceinline__ u32 next(u32 unit, u32 step) const {
    if (__builtin_expect(problem_.form != kCounts, true)) return unit;
    const u32 capacity = problem_.record(0).tokens, m_blocks = ceil_div(capacity, DEQUANT_UNIT_TOKENS);
#pragma unroll 1
    for (; unit < end; unit += 32 * step) {
      const u32 own = unit + lane_index() * step, m_block = own >> problem_.dequant.shift, matrix = m_block / m_blocks;
      const u32 token = (m_block - matrix * m_blocks) * DEQUANT_UNIT_TOKENS;
      const u32 live = __ballot_sync(kAllLanes, own < end && token < problem_.size(matrix, capacity));
      if (live) return unit + (__ffs(live) - 1) * step;
    }
    return unit;
  }

 private:
  const Problem& problem_;
};
