// Decodes every group's activations ahead of a GEMM kernel that does not do so itself. A CTA takes one unit.
// Macros: UNIT_TOKENS, UNIT_SLABS, TABLE_BYTES.
#include "activation_run.cuh"

extern "C" __global__ void __launch_bounds__(UNIT_TOKENS* kSlabWords)
    decode_activations(const __grid_constant__ Arguments<TABLE_BYTES> arguments) {
  const Problem& problem = arguments.problem;
  if (problem.table) wait_for_previous_kernel();  // which may have written it
  const ActivationRun<UNIT_TOKENS> run(problem, blockIdx.x, UNIT_SLABS);
  // In this order: the GEMM takes its own start as proof that everything before this kernel has ended.
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (run.has_token(problem)) run.decode<UNIT_SLABS>(0);
}
