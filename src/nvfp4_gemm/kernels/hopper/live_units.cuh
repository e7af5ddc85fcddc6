// The units of conversion (conversion.cuh) whose tokens belong to a group. The host numbers the units of whole buffers,
// of which sizes on the device may leave most unused.
#pragma once
#include "hopper/params.cuh"
#include "live_rows.cuh"

// A whole warp uses it, once the sizes may be read.
template <u32 kUnitTokens>
struct LiveUnits {
  u32 first = 0, end = 0;

  // Every warp of the grid finds the same.
  static __device__ __forceinline__ LiveUnits find(const Problem& problem) {
    if (problem.form == kListed) return {0, problem.dequant_units};
    const auto [lowest, highest] = live_rows(problem);
    if (lowest == highest) return {};
    if (problem.form == kCounts) return {0, problem.dequant_units};
    return {lowest / kUnitTokens << problem.dequant.shift, ceil_div(highest, kUnitTokens) << problem.dequant.shift};
  }

  // Returns the first live one of `unit`, `unit + step` and so on. If there is none, the result is at least `end`.
  __device__ __forceinline__ u32 next(const Problem& problem, u32 unit, u32 step) const {
    if (__builtin_expect(problem.form != kCounts && unit >= first, true)) return unit;
#pragma unroll 1
    for (; unit < end; unit += 32 * step) {
      const u32 own = unit + lane_index() * step;
      const u32 live = __ballot_sync(kAllLanes, first <= own && own < end && has_tokens(problem, own));
      if (live) return unit + (__ffs(live) - 1) * step;
    }
    return unit;
  }

 private:
  static __device__ __forceinline__ bool has_tokens(const Problem& problem, u32 unit) {
    if (problem.form != kCounts) return true;
    const Group& record = problem.record(0);
    const UnitPlace place = place_of_unit<kUnitTokens>(problem, record, unit);
    return place.first_token < problem.size(place.matrix, record.tokens);
  }
};
