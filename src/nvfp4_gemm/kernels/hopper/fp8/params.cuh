// The parameters of fp8/quantize_rows.cu. hopper/fp8/plan.py packs them.
#pragma once
#include "problem.cuh"

// A group's `activations` become its `out`, and their scales its `activation_scales`. Its units are its rows.
struct alignas(64) Problem : ProblemBase<Problem> {
  u64 source_rows;  // if set, an int32 for each token: its row of the activations
  u32 units;
  u32 team_shift;  // 2^team_shift warps share a row
  ElementType type;
  ExpertStrides expert_strides;
};
