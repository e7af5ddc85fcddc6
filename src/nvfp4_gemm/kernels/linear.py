"""From a dense layer's problem to its launch plan: that of the grouped GEMM, or one that splits K."""

from nvfp4_gemm.kernels.dispatch import choose_kernel
from nvfp4_gemm.kernels.gemm import plan_gemm
from nvfp4_gemm.kernels.split_k import plan as split_k
from nvfp4_gemm.kernels.split_k.tiling import choose_tiling, forced_tiling
from nvfp4_gemm.planning.launch_plan import FirstUseCheck, LaunchPlan, PlanBuilder
from nvfp4_gemm.planning.problem import Problem
from nvfp4_gemm.planning.validation import completed
from nvfp4_gemm.runtime.device import DeviceFacts

SPLITTING_KERNEL = "hopper"
# A private name for `kernel=`, with which checks reach that build on any problem that it can run.
SPLIT_K_BUILD = "hopper (split-K build)"


def plan_linear(
    problem: Problem, facts: DeviceFacts, is_batch_invariant: bool, builder: PlanBuilder | None = None
) -> LaunchPlan:
    """Validate a problem of one listed group, and plan its launches, after any that `builder` has."""
    is_forced = problem.kernel == SPLIT_K_BUILD
    problem = completed(problem._replace(kernel=SPLITTING_KERNEL) if is_forced else problem)
    (group,) = problem.groups
    may_split = not is_batch_invariant and problem.precision == "exact"
    if not may_split or choose_kernel(problem, facts) != SPLITTING_KERNEL or not split_k.can_run(group):
        return plan_gemm(problem, facts, builder)
    tiling = (forced_tiling if is_forced else choose_tiling)(group, facts)
    if tiling is None:
        return plan_gemm(problem, facts, builder)
    builder = builder or PlanBuilder()
    split_k.plan_launches(problem, tiling, builder)
    check = FirstUseCheck(SPLIT_K_BUILD, False, (("activation_type", group.activation_type),))
    return builder.finish(SPLITTING_KERNEL, [check])
