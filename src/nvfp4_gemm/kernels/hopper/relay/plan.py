"""Plans the build of `hopper` for a few tiles with a long K. Its parameters are the narrow build's."""

from nvfp4_gemm.compiler.variant import TABLE_BYTES, Variant
from nvfp4_gemm.kernels.hopper.narrow.plan import PROBLEM
from nvfp4_gemm.kernels.hopper.tables import direct_table
from nvfp4_gemm.kernels.hopper.variants import RELAY
from nvfp4_gemm.kernels.layout.tiles import count_max_tiles
from nvfp4_gemm.planning.launch_plan import PlanBuilder
from nvfp4_gemm.planning.problem import Form, Problem
from nvfp4_gemm.planning.views import ceil_div
from nvfp4_gemm.runtime.device import DeviceFacts, LaunchShape

THREADS, BLOCK_M, BLOCK_N = map(RELAY[True, "float16"].constant, ("THREADS", "BLOCK_M", "BLOCK_N"))
_MOST_CTAS_PER_TILE = 4


def takes_one_wave(problem: Problem, facts: DeviceFacts) -> bool:
    """Return whether each tile is likely to have an SM. In two waves, the narrow build is faster."""
    group, experts = problem.groups[0], problem.group_count
    # Where the mean is at most half a tile, an expert seldom needs a second.
    if problem.form == Form.OFFSETS and 2 * group.tokens <= experts * BLOCK_M:
        return min(experts, group.tokens) * ceil_div(group.n, BLOCK_N) <= facts.sm_count
    return count_max_tiles(problem, BLOCK_M, BLOCK_N) <= facts.sm_count


def plan_launch(problem: Problem, variant: Variant, facts: DeviceFacts, builder: PlanBuilder) -> None:
    fields, table = direct_table(problem, builder)
    ctas = min(_MOST_CTAS_PER_TILE * count_max_tiles(problem, BLOCK_M, BLOCK_N), facts.sm_count)
    shape = LaunchShape((ctas, 1, 1), THREADS, variant.shared_bytes, pdl=True)
    builder.launch(builder.with_table(PROBLEM, fields, table, TABLE_BYTES), [(variant, shape)])
