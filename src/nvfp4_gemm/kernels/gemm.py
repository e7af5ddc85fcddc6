"""From a GEMM problem to its launch plan."""

import math

from nvfp4_gemm.kernels.dispatch import choose_kernel, kernel_named
from nvfp4_gemm.planning.launch_plan import FirstUseCheck, LaunchPlan, PlanBuilder, precision_option
from nvfp4_gemm.planning.limits import check_claimed_tiles
from nvfp4_gemm.planning.problem import Problem
from nvfp4_gemm.planning.validation import completed
from nvfp4_gemm.runtime.device import DeviceFacts


def plan_gemm(problem: Problem, facts: DeviceFacts, builder: PlanBuilder | None = None) -> LaunchPlan:
    """Validate a problem and plan its launches. No address and no array's contents play a part."""
    problem = completed(problem)
    check_claimed_tiles(problem)
    kernel = choose_kernel(problem, facts)
    groups = tuple(group for group in problem.groups if math.prod(group.out_shape) and problem.group_count)
    builder = builder or PlanBuilder()
    if groups:
        kernel_named(kernel).plan(problem._replace(groups=groups), facts, builder)
    builds = [
        (
            ("activation_type", group.activation_type),
            ("is_prepared", group.b.layout == "repacked"),
            *precision_option(problem.precision),
        )
        for group in groups
    ]
    return builder.finish(kernel, [FirstUseCheck(kernel, False, build) for build in builds])
