"""Plans the wide build of `hopper`. Except for a short list, its tiles are chosen on the device."""

from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.kernels.hopper.dequantization import plan_dequantization
from nvfp4_gemm.kernels.hopper.fp8.plan import Rounding
from nvfp4_gemm.kernels.hopper.schedule import Costs, listed_schedule, padded_block_m
from nvfp4_gemm.kernels.hopper.tables import (
    append_groups,
    count_prefetch_ctas,
    prefetchable_bytes,
    weight_fields,
)
from nvfp4_gemm.kernels.hopper.variants import WIDE
from nvfp4_gemm.kernels.layout.dequantization import DEQUANT
from nvfp4_gemm.kernels.layout.staging import Stager, swizzled_rows_map
from nvfp4_gemm.kernels.layout.tiles import count_max_tiles
from nvfp4_gemm.planning.launch_plan import CStruct, Packed, PlanBuilder
from nvfp4_gemm.planning.problem import ATOM_ROWS, Form, Problem, Quantized
from nvfp4_gemm.planning.records import (
    ACTIVATION,
    EXPERT_STRIDES,
    PROBLEM_BASE,
    Fields,
    group_fields,
    problem_fields,
)
from nvfp4_gemm.planning.views import View, ceil_div, round_up
from nvfp4_gemm.runtime.device import DeviceFacts, LaunchShape

_macro = WIDE[True, "float16"].constant
CTAS, THREADS, MATH_WARPS, BOX_TOKENS = map(_macro, ("CTAS", "THREADS", "MATH_WARPS", "BOX_TOKENS"))
BLOCK_M_STEP, MIN_BLOCK_M, MAX_BLOCK_M = map(_macro, ("BLOCK_M_STEP", "MIN_BLOCK_M", "MAX_BLOCK_M"))
_BLOCK_MS = sorted({padded_block_m(tokens) for tokens in range(1, MAX_BLOCK_M, BLOCK_M_STEP)})

# The struct in params.cuh.
PROBLEM = CStruct(
    "Problem",
    64,
    {
        **PROBLEM_BASE,
        **dict.fromkeys(("counters", "partials"), "P"),
        "cached_activation_kib": "I",
        **dict.fromkeys(("spin_limit", "schedule_offset"), "H"),
        **EXPERT_STRIDES,
        **dict.fromkeys(("partials_block_m", "out_type", "dequant_units", "dequant_shares"), "I"),
        **DEQUANT,
        "prefetch_ctas": "I",
        "dequant_start_k_tiles": "H",
        "activation_type": "I",
        **ACTIVATION,
    },
)

_ROUNDED_ROWS = 2  # by one math warp
_PREFETCHED_BYTES = 160 * 1024  # by one CTA

# Polls about a microsecond apart. A stream-K tile's partial sums are normally there at the first.
SPIN_LIMIT = 2000


def can_round(problem: Problem, rounding: Rounding, facts: DeviceFacts) -> bool:
    """Return whether the rows are so few that the kernel rounds them to FP8 faster than a pass does."""
    _, workers = _count_tiles_and_workers(problem, facts)
    return rounding.rows <= _ROUNDED_ROWS * workers * CTAS * MATH_WARPS


def _count_tiles_and_workers(problem: Problem, facts: DeviceFacts) -> tuple[int, int]:
    max_tiles = count_max_tiles(problem, MIN_BLOCK_M, CTAS * ATOM_ROWS)
    return max_tiles, min(facts.sm_count // CTAS, max_tiles)


def plan_launch(
    problem: Problem,
    variant: Variant,
    facts: DeviceFacts,
    builder: PlanBuilder,
    rounding: Rounding | None = None,
) -> None:
    """With a `rounding`, the kernel makes its FP8 activations itself."""
    stager = Stager(builder)
    max_tiles, workers = _count_tiles_and_workers(problem, facts)
    ctas = workers * CTAS
    table, fields = Packed(), problem_fields(problem)
    records = [group_fields(group) for group in problem.groups]
    for group, record in zip(problem.groups, records, strict=True):
        if group.k:
            record |= weight_fields(group, stager, table, fields)
            if not isinstance(group.a, Quantized):
                a = stager.for_tma(f"a{group.label}", group.a)
                record |= {"activation_map": _add_maps(table, a, [BOX_TOKENS]), "activations": a.address}

    if variant.constant("NVFP4") and any(group.k for group in problem.groups):
        values, own_fields, own_records = plan_dequantization(problem, variant, ctas, stager)
        tallest = padded_block_m(max(group.tokens for group in problem.groups))
        shared = {"activation_map": _add_maps(table, values, [each for each in _BLOCK_MS if each <= tallest])}
        fields |= own_fields
        records = [record | own | shared for record, own in zip(records, own_records, strict=True)]
    elif rounding:
        fields |= rounding.fields
        records = [record | own for record, own in zip(records, rounding.records, strict=True)]
    stager.flush()
    fields["prefetch_ctas"] = _count_prefetch_ctas(problem, rounding, ctas, facts)
    fields["dequant_shares"] = min(ctas, fields.get("dequant_units", 0))

    append_groups(table, records, fields)
    if problem.form == Form.LISTED:
        room = variant.constant("TABLE_BYTES") - len(table)
        if schedule := listed_schedule(problem.groups, Costs(variant), workers, _cached_bytes(facts), room):
            fields["schedule_offset"] = len(table)
            table.data += schedule

    if fields["dequant_shares"] or max_tiles > workers:
        fields |= {"counters": builder.counters, "spin_limit": SPIN_LIMIT}
    if max_tiles > workers:
        fields |= _scheduler_fields(problem, workers, facts, builder)
    shape = LaunchShape((ctas, 1, 1), THREADS, variant.shared_bytes, CTAS, pdl=True)
    parameters = builder.with_table(PROBLEM, fields, table, variant.constant("TABLE_BYTES"))
    builder.launch(parameters, [(variant, shape)])


def _count_prefetch_ctas(problem: Problem, rounding: Rounding | None, ctas: int, facts: DeviceFacts) -> int:
    if problem.precision == "fp8" and not rounding:  # a pass has just written them
        return 0
    nbytes = rounding.prefetchable_bytes if rounding else prefetchable_bytes(problem)
    if rounding or isinstance(problem.groups[0].a, Quantized):
        # Converting wants its input at once. Only the first CTAs, on idle SMs, can be ahead of it.
        ctas = min(2 * ceil_div(nbytes, _PREFETCHED_BYTES) - 1, ctas)
    return count_prefetch_ctas(nbytes, ctas, facts)


def _add_maps(table: Packed, activations: View, heights: list[int]) -> int:
    """A box's height is fixed in its map. Return the index of the first."""
    return min(table.append_map(activations.slot, swizzled_rows_map(activations, each)) for each in heights)


def _scheduler_fields(problem: Problem, workers: int, facts: DeviceFacts, builder: PlanBuilder) -> Fields:
    """Return what the scheduler needs when there may be more tiles than workers."""
    block_m = min(round_up(max(group.tokens for group in problem.groups), BLOCK_M_STEP), MAX_BLOCK_M)
    return {
        "partials": builder.scratch((workers - 1) * CTAS * ATOM_ROWS * block_m * 4),
        "partials_block_m": block_m,
        "cached_activation_kib": _cached_bytes(facts) // 1024,
    }


def _cached_bytes(facts: DeviceFacts) -> int:
    """Each half of L2 keeps its own copy of what its SMs read, and weights stream through both."""
    return facts.l2_bytes // 3
