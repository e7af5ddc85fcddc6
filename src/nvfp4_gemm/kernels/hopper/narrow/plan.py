"""Plans the build of `hopper` for groups of a few tokens."""

from nvfp4_gemm.compiler.variant import TABLE_BYTES, Variant
from nvfp4_gemm.kernels.hopper.tables import direct_table
from nvfp4_gemm.kernels.hopper.variants import NARROW
from nvfp4_gemm.kernels.layout.tiles import count_max_tiles
from nvfp4_gemm.planning.launch_plan import CStruct, PlanBuilder
from nvfp4_gemm.planning.problem import ATOM_ROWS, BLOCK_K, Problem
from nvfp4_gemm.planning.records import (
    ACTIVATION,
    EXPERT_STRIDES,
    PROBLEM_BASE,
)
from nvfp4_gemm.planning.views import ceil_div
from nvfp4_gemm.runtime.device import DeviceFacts, LaunchShape

THREADS, MAX_BLOCK_M, SHARED_BYTES = map(
    NARROW[True, "float16"].constant, ("THREADS", "MAX_BLOCK_M", "SHARED_BYTES")
)

# The struct in params.cuh.
PROBLEM = CStruct(
    "Problem",
    64,
    {
        **PROBLEM_BASE,
        **dict.fromkeys(("out_type", "common_k_blocks"), "I"),
        **EXPERT_STRIDES,
        **ACTIVATION,
    },
)

# Up to this K, starting and storing tiles is so much of the work that a second CTA on each SM pays.
_SHORT_K = 512


def plan_launch(problem: Problem, variant: Variant, facts: DeviceFacts, builder: PlanBuilder) -> None:
    fields, table = direct_table(problem, builder)
    k_blocks = {max(ceil_div(group.k, BLOCK_K), 1) for group in problem.groups}
    fields["common_k_blocks"] = k_blocks.pop() if len(k_blocks) == 1 else 0
    shape = _launch_shape(problem, variant, facts)
    builder.launch(builder.with_table(PROBLEM, fields, table, TABLE_BYTES), [(variant, shape)])


def _launch_shape(problem: Problem, variant: Variant, facts: DeviceFacts) -> LaunchShape:
    """A CTA with half an SM lets the next launch wait beside it.

    But two CTAs of one launch may then share an SM while another stays idle, if the launch before leaves
    some SMs free. Small launches do that, and so do a layer's passes.
    """
    tiles, sms = count_max_tiles(problem, MAX_BLOCK_M, ATOM_ROWS), facts.sm_count
    if tiles > sms and all(group.k <= _SHORT_K for group in problem.groups):
        ctas, shared_bytes = min(tiles, 2 * sms), SHARED_BYTES
    else:
        ctas = 2 * tiles if 2 * tiles <= sms else min(tiles, sms)
        shared_bytes = variant.shared_bytes if tiles <= sms or problem.is_settled else SHARED_BYTES
    return LaunchShape((ctas, 1, 1), THREADS, shared_bytes, pdl=True)
