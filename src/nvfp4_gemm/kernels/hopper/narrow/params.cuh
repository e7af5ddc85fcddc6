// The parameters of the narrow and relay builds. hopper/narrow/plan.py packs them.
#pragma once
#include "problem.cuh"

struct alignas(64) Problem : ProblemBase<Problem> {
  ElementType out_type;
  u32 common_k_blocks;  // of each tile, for the narrow build; zero if they differ
  ExpertStrides expert_strides;
  Activation activation;
};
