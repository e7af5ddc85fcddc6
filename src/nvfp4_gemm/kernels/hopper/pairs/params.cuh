// The parameters of pairs/gemm.cu. hopper/pairs/plan.py packs them.
#pragma once
#include "moe/routing.cuh"

struct alignas(16) Header {
  Routing routing;  // it has weights only in the second GEMM, and never offsets or ranks
  ElementType out_type;
  ExpertStrides expert_strides;
  Activation activation;
};

// All experts share one record. `load_destination` reads this as it does the grouped kernels' problems.
struct Problem : Header {
  Group group;

  __device__ __forceinline__ const Group& record(u32) const { return group; }
  __device__ __forceinline__ u32 expert(u32 index) const { return index; }
};
