"""Plans the build of `hopper` for groups of tens of tokens."""

from nvfp4_gemm.compiler.variant import TABLE_BYTES, Variant
from nvfp4_gemm.kernels.hopper.tables import direct_table
from nvfp4_gemm.kernels.layout.tiles import count_max_tiles
from nvfp4_gemm.planning.launch_plan import CStruct, PlanBuilder
from nvfp4_gemm.planning.problem import ATOM_ROWS, Problem
from nvfp4_gemm.planning.records import ACTIVATION, EXPERT_STRIDES, PROBLEM_BASE
from nvfp4_gemm.runtime.device import DeviceFacts, LaunchShape

# The struct in params.cuh.
PROBLEM = CStruct(
    "Problem",
    64,
    {
        **PROBLEM_BASE,
        "source_rows": "P",
        "out_type": "I",
        **EXPERT_STRIDES,
        **ACTIVATION,
    },
)

_MIN_BLOCK_M = 16


def plan_launch(problem: Problem, variant: Variant, facts: DeviceFacts, builder: PlanBuilder) -> None:
    fields, table = direct_table(problem, builder)
    if problem.source_rows is not None:
        fields["source_rows"] = problem.source_rows.address
    ctas = min(count_max_tiles(problem, _MIN_BLOCK_M, ATOM_ROWS), facts.sm_count)
    shape = LaunchShape((ctas, 1, 1), variant.constant("THREADS"), variant.shared_bytes, pdl=True)
    builder.launch(builder.with_table(PROBLEM, fields, table, TABLE_BYTES), [(variant, shape)])
