// The narrow build's parameters. hopper/narrow/plan.py packs them.
#pragma once
#include "moe/routing.cuh"

struct alignas(64) Problem : ProblemBase<Problem> {
  // Set only for a layer of at most 32 pairs, which needs no sort. Pair p has row p of the output, and reads the
  // activations' row p / pairs_per_row.
  Routing routing;
  u16 pairs_per_row;
  u16 has_aligned_k_tiles;  // NVFP4 activations suit `PackedTokens::load_aligned`
  ElementType out_type;
  ExpertStrides expert_strides;
  Activation activation;
};
