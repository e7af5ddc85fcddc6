// Bounds the rows that the groups use, where only the device knows their sizes. A buffer may be far larger.
#pragma once
#include "problem.cuh"

struct LiveRows {
  u32 first, end;
};

// A whole warp calls it. With counts, the bounds hold in each matrix. Offsets may rise and fall, so all are read.
template <class Problem>
__device__ __forceinline__ LiveRows live_rows(const Problem& problem) {
  u32 lowest = ~0u, highest = 0;
#pragma unroll 2
  for (u32 index = lane_index(); index < problem.group_count + (problem.form == kOffsets); index += 32) {
    const u32 size = problem.size(index, problem.record(0).tokens);
    lowest = min(lowest, size);
    highest = max(highest, size);
  }
  __syncwarp();
  return {problem.form == kOffsets ? __reduce_min_sync(kAllLanes, lowest) : 0, __reduce_max_sync(kAllLanes, highest)};
}
