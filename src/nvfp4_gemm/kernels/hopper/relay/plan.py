"""Plans the build of `hopper` for a few tiles with a long K. Its parameters are the narrow build's."""

from nvfp4_gemm.compiler.variant import TABLE_BYTES, Variant
from nvfp4_gemm.kernels.hopper.narrow.plan import PROBLEM
from nvfp4_gemm.kernels.hopper.tables import direct_table
from nvfp4_gemm.kernels.hopper.variants import RELAY
from nvfp4_gemm.kernels.layout.tiles import count_max_tiles
from nvfp4_gemm.planning.launch_plan import PlanBuilder
from nvfp4_gemm.planning.problem import Problem
from nvfp4_gemm.runtime.device import DeviceFacts, LaunchShape

THREADS, BLOCK_M, BLOCK_N = map(RELAY[True, "float16"].constant, ("THREADS", "BLOCK_M", "BLOCK_N"))


def plan_launch(problem: Problem, variant: Variant, facts: DeviceFacts, builder: PlanBuilder) -> None:
    fields, table = direct_table(problem, builder)
    ctas = min(count_max_tiles(problem, BLOCK_M, BLOCK_N), facts.sm_count)
    shape = LaunchShape((ctas, 1, 1), THREADS, variant.shared_bytes, pdl=True)
    builder.launch(builder.with_table(PROBLEM, fields, table, TABLE_BYTES), [(variant, shape)])
