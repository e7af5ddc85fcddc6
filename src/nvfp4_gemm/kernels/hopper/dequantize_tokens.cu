// Dequantizes a short list's few NVFP4 activations ahead of the wide build, whose parameters it shares. A warp takes
// one unit (dequant_unit.cuh).
//
// A CTA of this pass fits on an SM beside one of the GEMM. So under PDL, it sets itself up while the kernel before it
// runs, and the GEMM does so while it runs. Inside the GEMM (conversion.cuh), the same work would follow the set-up.
//
// Macros: PREPARED (the weights that the tokens will meet), BFLOAT16 (always 0), THREADS, REGISTERS,
// DEQUANT_UNIT_TOKENS, DEQUANT_BATCH_K_TILES, TABLE_BYTES.
#include "hopper/dequant_unit.cuh"

extern "C" __global__ void __maxnreg__(REGISTERS)
    hopper_dequantize_tokens(const __grid_constant__ Arguments<Problem, TABLE_BYTES> arguments) {
  __shared__ __align__(16) u8 bounce[THREADS / 32][kBounceBytes];
  const Problem& problem = arguments.problem;
  wait_for_sizes(problem);
  pdl_launch_dependents();
  // Neighbouring units go to different CTAs, so that even a few units use many SMs.
  const u32 warp = warp_index(), index = warp * gridDim.x + blockIdx.x;
  if (index >= problem.dequant_units) return pdl_wait();
  const DequantUnit unit(problem, activations_of_unit(problem, index), index, bounce[warp]);
  unit.convert_in_few_registers();
}
