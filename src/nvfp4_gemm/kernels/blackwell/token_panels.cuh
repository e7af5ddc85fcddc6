// Where a group's token scales are. A panel is the atoms of 128 tokens, along all of k.
#pragma once
#include "problem.cuh"

// Each expert's tokens start a panel of their own. With offsets, giving each expert one spare panel
// keeps them apart without a running sum, in at most tokens / 128 + experts panels.
__device__ __forceinline__ u32 first_token_panel(const Problem& problem, u32 group) {
  if (problem.form == kListed) return 0;
  const u32 tokens = problem.record(group).tokens;
  return problem.form == kOffsets ? problem.size(group, tokens) / kAtomRows + group
                                  : ceil_div(tokens, kAtomRows) * group;
}
