// The medium build's parameters. hopper/medium/plan.py packs them.
#pragma once
#include "problem.cuh"

struct alignas(64) Problem : ProblemBase<Problem> {
  u64 source_rows;  // if set, an int32 for each token: its row of the 16-bit activations
  ElementType out_type;
  ExpertStrides expert_strides;
  Activation activation;
};
