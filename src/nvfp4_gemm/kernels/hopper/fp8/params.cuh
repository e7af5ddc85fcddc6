// The parameters of fp8/quantize_rows.cu. hopper/fp8/plan.py packs them.
#pragma once
#include "activation_dequantizer.cuh"

struct alignas(64) Problem : ProblemBase<Problem> {
  u64 source_rows;  // if set, an int32 for each token: its row of the activations
  u32 dequant_units, prefetch_ctas;
  u32 team_shift;  // 2^team_shift warps share a row
  ElementType activation_type;
  ExpertStrides expert_strides;
  DequantParams dequant;  // only `out` is used

  __device__ __forceinline__ u32 source_row(u32 token) const {
    return source_rows ? global_pointer<u32>(source_rows)[token] : token;
  }
};
