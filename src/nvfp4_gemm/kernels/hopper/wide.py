"""Plans the wide build of `hopper`. Except for a short list, its tiles are chosen on the device."""

from nvfp4_gemm.compiler.variant import TABLE_BYTES, Variant
from nvfp4_gemm.kernels.hopper.schedule import Costs, listed_schedule
from nvfp4_gemm.kernels.hopper.tables import append_groups, weight_fields
from nvfp4_gemm.kernels.hopper.variants import WIDE
from nvfp4_gemm.kernels.layout.dequantization import DEQUANT, ActivationDequantizer, choose_unit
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
_UNIT_TOKENS, _BATCH_K_TILES = map(_macro, ("DEQUANT_UNIT_TOKENS", "DEQUANT_BATCH_K_TILES"))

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
        **ACTIVATION,
    },
)

# Longer units would share large activations out unevenly.
_MAX_UNIT_K_TILES = 16
_K_TILE_STEP = 2  # that hopper/token_blocks.cuh takes at a time
_PREFETCHED_BYTES = 160 * 1024  # by one CTA

# Polls about a microsecond apart. A stream-K tile's partial sums are normally there at the first.
SPIN_LIMIT = 2000


def plan_launch(problem: Problem, variant: Variant, facts: DeviceFacts, builder: PlanBuilder) -> None:
    stager = Stager(builder)
    max_tiles = count_max_tiles(problem, MIN_BLOCK_M, CTAS * ATOM_ROWS)
    workers = min(facts.sm_count // CTAS, max_tiles)
    ctas = workers * CTAS
    unit = choose_unit(
        problem, _UNIT_TOKENS, _BATCH_K_TILES, ctas * MATH_WARPS, _MAX_UNIT_K_TILES, _K_TILE_STEP
    )
    dequantizer = ActivationDequantizer(stager, unit)
    table = Packed()
    fields = problem_fields(problem)
    records = []
    for group in problem.groups:
        record = group_fields(group) | {"first_unit": dequantizer.units}
        if group.k:
            record |= weight_fields(group, stager, table, fields)
            if isinstance(group.a, Quantized):
                record |= dequantizer.add(f"a{group.label}", group.a, fields)
            else:
                a = stager.for_tma(f"a{group.label}", group.a)
                record["activation_map"] = _add_activation_map(table, a)
                record["activations"] = a.address
        records.append(record)
    stager.flush()

    if dequantizer.units:
        dequantized = dequantizer.reserve_output(fields)
        fields |= {"dequant_units": dequantizer.units, "dequant_start_k_tiles": unit.start_k_tiles}
        fields["dequant_shares"] = min(ctas, dequantizer.units)
        shared_map = {"activation_map": _add_activation_map(table, dequantized)}
        records = [record | shared_map for record in records]

    fields["prefetch_ctas"] = _count_prefetch_ctas(problem, ctas, facts)
    append_groups(table, records, fields)
    if problem.form == Form.LISTED:
        room = TABLE_BYTES - len(table)
        if schedule := listed_schedule(problem.groups, Costs(variant), workers, _cached_bytes(facts), room):
            fields["schedule_offset"] = len(table)
            table.data += schedule

    if dequantizer.units or max_tiles > workers:
        fields |= {"counters": builder.counters, "spin_limit": SPIN_LIMIT}
    if max_tiles > workers:
        fields |= _scheduler_fields(problem, workers, facts, builder)
    shape = LaunchShape((ctas, 1, 1), THREADS, variant.shared_bytes, CTAS, pdl=True)
    builder.launch(builder.with_table(PROBLEM, fields, table, TABLE_BYTES), [(variant, shape)])


def _count_prefetch_ctas(problem: Problem, ctas: int, facts: DeviceFacts) -> int:
    """Return how many CTAs prefetch the activations. That must not hold up the first weights for long."""
    if problem.form == Form.COUNTS or problem.is_settled:  # much is padding, or just written
        return 0
    total = 0
    for group in problem.groups:
        a = group.a
        parts = (a.data, a.scales) if isinstance(a, Quantized) else (a,)
        if not all(part.is_dense for part in parts):
            return 0
        total += sum(part.size * part.item_bytes for part in parts)
    if not 0 < total <= facts.l2_bytes // 8:
        return 0
    # Dequantizing wants its input at once. Only the first CTAs, which start on idle SMs, can be ahead of it.
    wanted = ceil_div(total, _PREFETCHED_BYTES) if isinstance(a, Quantized) else ctas
    return 1 << min(2 * wanted - 1, ctas).bit_length() - 1


def _add_activation_map(table: Packed, activations: View) -> int:
    """A box's height is fixed in its map, so a tile's tokens come as several boxes."""
    return table.append_map(activations.slot, swizzled_rows_map(activations, BOX_TOKENS))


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
