// The pass that rounds 16-bit activations to FP8 (row_unit.cuh), where the GEMM does not do that itself. With the
// fewest registers, one CTA fits on an SM beside the wide build's.
//
// Macros: NVFP4 (always 0), THREADS, REGISTERS, WORDS, TABLE_BYTES.
#include "hopper/fp8/params.cuh"
#include "hopper/fp8/row_unit.cuh"
#include "hopper/prefetch_activations.cuh"
#include "live_rows.cuh"
#include "ptx/barrier.cuh"

constexpr u32 kWarps = THREADS / 32;

// Returns the largest of the values of the 2^team_shift warps that share a row. The barriers' numbers are constants,
// as ptxas would otherwise reserve all 16, and fewer CTAs would fit on an SM.
__device__ __forceinline__ u32 team_max(u32 value, u32 warp, u32 team_shift) {
  __shared__ u32 of_warp[kWarps];
  if (team_shift == 0) return value;
  const auto sync = [&] {
    if (warp >> team_shift)
      named_barrier_sync(1, 32 << team_shift);
    else
      named_barrier_sync(0, 32 << team_shift);
  };
  sync();
  if (lane_index() == 0) of_warp[warp] = value;
  sync();
  return __reduce_max_sync(kAllLanes, of_warp[warp ^ (lane_index() & (1 << team_shift) - 1)]);
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    fp8_quantize_rows(const __grid_constant__ Arguments<Problem, TABLE_BYTES> arguments) {
  const Problem& problem = arguments.problem;
  // If the sizes need a wait, the GEMM starts only after it, and can rely on its sizes and weights at once.
  prefetch_sizes(problem);
  if (threadIdx.x < 32) prefetch_activations(problem);
  wait_for_sizes(problem);
  pdl_launch_dependents();

  const u32 warp = warp_index(), shift = problem.team_shift, threads = 32 << shift;
  LiveRows live{0, problem.dequant_units};
  if (problem.form == kOffsets) live = live_rows(problem);
#pragma unroll 1
  for (u32 unit = live.first + ((blockIdx.x * kWarps + warp) >> shift); unit < live.end;
       unit += gridDim.x * kWarps >> shift) {
    const Group& record = problem.record(find_group(problem, unit));
    const UnitPlace place = place_of_unit<1>(problem, record, unit);
    if (problem.form == kCounts && place.first_token >= problem.size(place.matrix, record.tokens)) continue;
    const RowUnit<Problem> row(problem, record, unit);
    pdl_wait();
    row.round<4, WORDS>(threadIdx.x & threads - 1, threads, [&](u32 amax) { return team_max(amax, warp, shift); });
  }
  pdl_wait();  // a warp without a row has not yet
}
