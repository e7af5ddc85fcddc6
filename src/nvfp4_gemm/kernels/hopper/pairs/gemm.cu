// The two GEMMs of a MoE layer with a few pairs of a token and an expert, on sm_90a. Such a layer takes microseconds,
// so it has no sort, no gather and no scheduler: each warp multiplies 16 weight rows of one pair. mma.sync adds the
// same products in the same order as the other builds do, so the results have the same bits.
//
//   SUMS  grid                    a CTA
//   0     pairs x rows, in turn   takes 16 rows of a pair for each warp, applies the activation, and writes them to h
//   1     16 columns x tokens     shares the token's slots among its warps, and adds up their results like moe/sum.cu
//
// A CTA of each GEMM fits on one SM, so under PDL the second loads its first weights while the first one runs.
//
// Macros: SUMS, PREPARED (always 1), BFLOAT16 (activations), MAX_THREADS, MAX_TOP_K, STAGES, WARP_BYTES.
#include "hopper/pairs/dot.cuh"

__device__ __forceinline__ void multiply_and_activate(const Problem& problem, u32 stages, u32 warp) {
  const u32 index = blockIdx.x * (blockDim.x / 32) + warp, pair_warps = problem.group.n / kWarpRows;
  const u32 pair = index / pair_warps, first_n = (index - pair * pair_warps) * kWarpRows;
  const u32 token = pair / problem.routing.top_k;
  if (threadIdx.x == 0) prefetch_to_l2(problem.routing.ids);
  pdl_wait();
  const u32 expert = token < problem.routing.tokens ? problem.routing.expert_of(pair) : kNoExpert;
  if (expert == kNoExpert) return;
  WarpDot dot(problem, stages, expert, first_n, token);
  dot.start(false);
  // The second GEMM reads the ids at once, so it may not start before the PDL wait. Its loads should follow ours.
  if (problem.group.k <= STAGES * kTileK) pdl_launch_dependents();
  const WarpEpilogue epilogue(load_destination(problem, expert, pair), problem.activation, problem.out_type, first_n,
                              problem.group.n, stages);
  Part acc{dot.finish()};
  epilogue.store(acc, 0, 1);
}

__device__ __forceinline__ void multiply_and_sum(const Problem& problem, u32 stages, u32 warp) {
  __shared__ float results[MAX_TOP_K][kWarpRows], weights[MAX_TOP_K];
  const Routing& routing = problem.routing;
  const u32 token = blockIdx.y, first_n = blockIdx.x * kWarpRows, lane = lane_index();
  pdl_launch_dependents();  // This may precede the wait, because no GEMM of this layer follows.
  if (token >= routing.tokens) return;
  invalidate_l1();
#pragma unroll 1
  for (u32 slot = warp; slot < routing.top_k; slot += blockDim.x / 32) {
    const u32 pair = token * routing.top_k + slot, row = lane / 4;
    const Place choice = routing.choice_of(pair);
    float2 values{};
    if (choice.expert != kNoExpert) {
      WarpDot dot(problem, stages, choice.expert, first_n, pair);
      dot.prefetch_weights();
      const Destination destination = load_destination(problem, choice.expert, 0);
      const float2 biases{destination.load_bias(first_n + row), destination.load_bias(first_n + row + 8)};
      pdl_wait();
      dot.start(true);
      const float4 sums = dot.finish();
      const float factor = destination.factor * kWeightRescale;
      const u32 rounded = round_pair(scale_and_bias(sums.x, factor, biases.x), scale_and_bias(sums.z, factor, biases.y),
                                     problem.out_type);
      values = BFLOAT16 ? float2{widen_bfloat16(rounded), widen_bfloat16(rounded >> 16)}
                        : float2{widen_float16(rounded), widen_float16(rounded >> 16)};
    }
    if (lane % 4 == 0) results[slot][row] = values.x, results[slot][row + 8] = values.y;
    if (lane == 0) weights[slot] = choice.weight;
  }
  pdl_wait();
  __syncthreads();
  if (threadIdx.x >= kWarpRows) return;
  float sum = 0.0f;
#pragma unroll 4
  for (u32 slot = 0; slot < routing.top_k; ++slot) sum = __fmaf_rn(weights[slot], results[slot][threadIdx.x], sum);
  if (routing.top_k % 8) sum = __fadd_rn(sum, 0.0f);  // moe/sum.cu pads the slots, which turns -0 into 0
  store_element(problem.group.out + problem.group.out_token_stride * token + 2 * (first_n + threadIdx.x), sum,
                problem.out_type);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
    hopper_pairs_gemm(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(16) u8 shared[];
  const u32 warp = warp_index(), stages = shared_address(shared) + warp * WARP_BYTES;
  if constexpr (SUMS)
    multiply_and_sum(problem, stages, warp);
  else
    multiply_and_activate(problem, stages, warp);
}
