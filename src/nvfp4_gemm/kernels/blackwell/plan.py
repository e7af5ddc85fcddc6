"""Plans `blackwell_1cta` and `blackwell_2cta`, and chooses between them."""

import struct
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from itertools import accumulate

from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.formats import blocked_size
from nvfp4_gemm.kernels.blackwell.schedule import (
    BLOCK_M_STEP,
    MAX_BLOCK_M,
    Tiling,
    n_blocks,
    reciprocal,
    schedule,
)
from nvfp4_gemm.kernels.blackwell.variants import (
    BLACKWELL,
    BLACKWELL_ARCHITECTURES,
    BLACKWELL_TABLE_BYTES,
    LISTED,
    LISTED_CAPACITIES,
    SCALE_ATOMS,
)
from nvfp4_gemm.kernels.layout.staging import Stager, swizzled_rows_map
from nvfp4_gemm.planning.gemm_kernel import W4A4, GemmKernel
from nvfp4_gemm.planning.launch_plan import CStruct, Packed, PlanBuilder
from nvfp4_gemm.planning.problem import (
    ATOM_BYTES,
    ATOM_ROWS,
    BLOCK_K,
    TILE_K,
    Form,
    Group,
    Problem,
    Quantized,
)
from nvfp4_gemm.planning.records import (
    ACTIVATION,
    BLOCKED_SCALES,
    EXPERT_STRIDES,
    GROUP,
    PROBLEM_BASE,
    Fields,
    group_fields,
    problem_fields,
)
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.planning.views import Address, ceil_div, round_up
from nvfp4_gemm.runtime.device import DeviceFacts, LaunchShape, TensorMapSpec

# The struct in params.cuh.
PROBLEM = CStruct(
    "Problem", 64, {**PROBLEM_BASE, "scale_atoms": "P", "out_type": "I", **EXPERT_STRIDES, **ACTIVATION}
)

# Those in listed_tiles.cuh.
TILING = CStruct(
    "Tiling",
    16,
    {
        **dict.fromkeys(("first_tile", "n_blocks", "reciprocal", "reciprocal_shift"), "I"),
        **dict.fromkeys(("block_m", "last_m_block", "last_block_m", "first_map", "k", "tokens", "n"), "I"),
        "box_tokens": "I",
    },
)
SCHEDULE = CStruct(
    "ListedSchedule",
    16,
    {"tiles": "I", "early_workers": "I", "prefetched_k_blocks": "I", "first_tiles": "8I"},
)

# A pair must save this share of the bytes that SMs receive, to pay for its coarser tiles and its barriers.
LEAST_PAIR_SAVING = 0.1

_ROW_BYTES = BLOCK_K // 2
_SF_BLOCK_BYTES = BLOCK_K // TILE_K * ATOM_BYTES
_SCALE_ELEMENT_BYTES = 8
_STACKED_BOX_TOKENS = (16, 32, 48, 64, 128, 192)  # stacked_tiles.cuh picks from them
_NO_TILE = 2**32 - 1
_PARAMETER_ALIGNMENT = 64


def pair_suits(problem: Problem, facts: DeviceFacts) -> bool:
    """A pair halves the tokens that each SM receives, but pads the weights to 256 rows."""
    single, paired = (_bytes_received(problem, ctas) for ctas in (1, 2))
    return paired < (1 - LEAST_PAIR_SAVING) * single


def _bytes_received(problem: Problem, ctas: int) -> int:
    """Estimate the bytes that all SMs load, at the largest BLOCK_M and with tokens routed evenly."""
    total = 0
    for group in problem.groups:
        sharers = max(problem.group_count, 1) if problem.form == Form.OFFSETS else 1
        tokens = ceil_div(group.tokens, sharers)
        weight_bytes = ceil_div(tokens, MAX_BLOCK_M) * (ATOM_ROWS * _ROW_BYTES + _SF_BLOCK_BYTES)
        token_bytes = round_up(tokens, BLOCK_M_STEP) * _ROW_BYTES // ctas
        scale_bytes = ceil_div(tokens, ATOM_ROWS) * _SF_BLOCK_BYTES
        stages = n_blocks(group, ctas) * ctas * ceil_div(group.k, BLOCK_K)
        total += stages * (weight_bytes + token_bytes + scale_bytes)
    return total


def plan(ctas: int, problem: Problem, facts: DeviceFacts, builder: PlanBuilder) -> None:
    narrow_tiles = sum(_token_sf_blocks(problem, group) * n_blocks(group, ctas) for group in problem.groups)
    if narrow_tiles > LARGEST_SIZE:
        raise ValueError(f"The outputs hold over 2^31 tiles of 128 x {ctas * ATOM_ROWS}. Split the call.")
    if problem.form == Form.LISTED:
        _plan_listed(ctas, problem, facts, builder)
    else:
        _plan_stacked(ctas, problem, min(narrow_tiles, facts.sm_count // ctas), builder)


def _plan_stacked(ctas: int, problem: Problem, workers: int, builder: PlanBuilder) -> None:
    (group,) = problem.groups
    stager, table, fields = Stager(builder), Packed(), problem_fields(problem)
    boxes = [tokens for tokens in _STACKED_BOX_TOKENS if tokens <= round_up(group.tokens, BLOCK_M_STEP)]
    record = _record(ctas, problem, group, boxes, stager, table, fields)
    stager.flush()
    fields["map_count"] = len(table.maps)
    table.append(GROUP.pack(record))
    kernels = [_launch(BLACKWELL[ctas], workers)]
    if "scale_atoms" in fields:
        kernels.insert(0, (SCALE_ATOMS, _scale_atoms_shape(problem)))
    builder.launch(builder.with_table(PROBLEM, fields, table, BLACKWELL_TABLE_BYTES), kernels)


def _plan_listed(ctas: int, problem: Problem, facts: DeviceFacts, builder: PlanBuilder) -> None:
    """Pack the `Parameters` of listed_tiles.cuh, for the smallest build that holds the groups."""
    chosen = schedule(problem.groups, ctas, facts)
    stager, table, fields = Stager(builder), Packed(), problem_fields(problem)
    # Operands are staged in the caller's order, which `plan.staged` shows.
    boxes = {each.position: each.boxes for each in chosen.tilings}
    records = [
        _record(ctas, problem, group, boxes[position], stager, table, fields)
        for position, group in enumerate(problem.groups)
    ]
    stager.flush()
    fields["map_count"] = len(table.maps)
    *first_tiles, tiles = accumulate((tiling.tiles for tiling in chosen.tilings), initial=0)
    capacity = next((groups for groups in LISTED_CAPACITIES if groups >= len(records)), 0)
    parameters = SCHEDULE.pack(
        {
            "tiles": tiles,
            "early_workers": chosen.early_workers,
            "prefetched_k_blocks": chosen.prefetched_k_blocks,
            "first_tiles": (first_tiles + [_NO_TILE] * 8)[:8],
        }
    )
    for tiling in chosen.tilings:
        table.append(GROUP.pack(records[tiling.position]))
    for tiling, first_tile in zip(chosen.tilings, first_tiles, strict=True):
        first_map = records[tiling.position].get("weight_map", 0)
        (parameters if capacity else table).append(_packed_tiling(tiling, first_tile, first_map))
    parameters.pad_to(SCHEDULE.nbytes + capacity * TILING.nbytes)
    if not capacity:
        first_groups = [bisect_right(first_tiles, worker) - 1 for worker in range(chosen.workers)]
        table.data += struct.pack(f"<{chosen.workers}I", *first_groups)
        _aligned(table)
    variant = LISTED[ctas, capacity]
    _aligned(parameters).append(builder.with_table(PROBLEM, fields, table, variant.constant("TABLE_BYTES")))
    builder.launch(_aligned(parameters), [_launch(variant, chosen.workers)])


def _packed_tiling(tiling: Tiling, first_tile: int, first_map: int) -> Packed:
    factor, shift = reciprocal(tiling.n_blocks)
    return TILING.pack(
        {
            "first_tile": first_tile,
            "n_blocks": tiling.n_blocks,
            "reciprocal": factor,
            "reciprocal_shift": shift,
            "block_m": tiling.block_m,
            "last_m_block": tiling.m_blocks - 1,
            "last_block_m": tiling.last_block_m,
            "first_map": first_map,
            "k": tiling.group.k,
            "tokens": tiling.group.tokens,
            "n": tiling.group.n,
            "box_tokens": tiling.box_tokens,
        }
    )


def _aligned(packed: Packed) -> Packed:
    return packed.pad_to(round_up(len(packed), _PARAMETER_ALIGNMENT))


def _launch(variant: Variant, workers: int) -> tuple[Variant, LaunchShape]:
    ctas, threads = variant.constant("CTAS"), variant.constant("THREADS")
    return variant, LaunchShape((workers * ctas, 1, 1), threads, variant.shared_bytes, ctas, pdl=True)


def _record(
    ctas: int,
    problem: Problem,
    group: Group,
    box_tokens: Iterable[int],
    stager: Stager,
    table: Packed,
    shared_fields: Fields,
) -> Fields:
    """Return a group's fields, and add its tensor maps in the order of `MapIndex` in tile.cuh."""
    if not group.k:
        return group_fields(group)
    a, b = group.a, group.b
    assert isinstance(a, Quantized)
    tokens = stager.for_tma(f"a{group.label}.data", a.data)
    sf_blocks = _token_sf_blocks(problem, group)
    if problem.form == Form.LISTED or (problem.form == Form.COUNTS and a.layout == "blocked"):
        token_scales = stager.blocked_scales(f"a{group.label}.scales", a)
        fields: Fields = {"activation_scales": token_scales}
    else:
        token_scales = shared_fields["scale_atoms"] = stager.builder.scratch(
            blocked_size(sf_blocks * ATOM_ROWS, group.k)
        )
        fields = _scale_source_fields(a, stager, shared_fields)
    weights = stager.for_tma(f"b{group.label}.data", b.data)
    weight_scales = stager.blocked_scales(f"b{group.label}.scales", b)
    shared_fields["expert_strides.weight_scales"] = blocked_size(group.n, group.k)

    first_map = table.append_map(weights.slot, swizzled_rows_map(weights, ATOM_ROWS))
    experts = weights.as_stack().shape[0]
    table.append_map(weight_scales.slot, _scale_map(weight_scales, group.k, n_blocks(group, 1), experts))
    table.append_map(token_scales.slot, _scale_map(token_scales, group.k, sf_blocks, 1))
    for height in box_tokens:
        table.append_map(tokens.slot, swizzled_rows_map(tokens, height // ctas))
    return group_fields(group) | fields | {"weight_map": first_map, "weight_scales": weight_scales}


def _scale_map(scales: Address, k: int, sf_blocks: int, matrices: int) -> TensorMapSpec:
    """Describe SFA or SFB to TMA. A plain bulk copy would do, but cannot signal a CTA pair's leader."""
    sf_block_bytes = blocked_size(ATOM_ROWS, k)
    return TensorMapSpec(
        f"UINT{8 * _SCALE_ELEMENT_BYTES}",
        scales.offset,
        (sf_block_bytes // _SCALE_ELEMENT_BYTES, sf_blocks, matrices),
        (sf_block_bytes, sf_blocks * sf_block_bytes),
        (_SF_BLOCK_BYTES // _SCALE_ELEMENT_BYTES, 1, 1),
        l2_promotion_bytes=128,
    )


def _scale_source_fields(a: Quantized, stager: Stager, shared_fields: Fields) -> Fields:
    """Say where kernels/blackwell/scale_atoms.cu finds the scales, which may have either layout."""
    if a.layout == "blocked":
        address = stager.blocked_scales("a.scales", a, alignment=1)
        return {"activation_scales": address, "activation_scale_stride": BLOCKED_SCALES}
    rows = stager.in_rows("a.scales", a.scales, 1).as_stack()
    shared_fields["expert_strides.activation_scales"] = rows.strides[0]
    return {"activation_scales": rows.address, "activation_scale_stride": rows.strides[1]}


def _scale_atoms_shape(problem: Problem) -> LaunchShape:
    (group,) = problem.groups
    units = _token_sf_blocks(problem, group) * ceil_div(
        group.k, TILE_K * SCALE_ATOMS.constant("UNIT_K_TILES")
    )
    return LaunchShape((units, 1, 1), SCALE_ATOMS.constant("THREADS"), pdl=True)


def _token_sf_blocks(problem: Problem, group: Group) -> int:
    """Return how many SF blocks, of 128 tokens each, kernels/blackwell/sf_blocks.cuh may address."""
    if problem.form == Form.OFFSETS:
        return group.tokens // ATOM_ROWS + problem.group_count
    return ceil_div(group.tokens, ATOM_ROWS) * (problem.group_count if problem.form == Form.COUNTS else 1)


def _kernel(ctas: int) -> GemmKernel:
    return GemmKernel(
        name=f"blackwell_{ctas}cta",
        architectures=BLACKWELL_ARCHITECTURES,
        gpus="B200, B300, Rubin or Thor",
        variants=(BLACKWELL[ctas], *(LISTED[ctas, groups] for groups in LISTED_CAPACITIES), SCALE_ATOMS),
        formats=W4A4,
        native_formats=W4A4,
        prepared_layout="blocked",
        plan=partial(plan, ctas),
        cluster=ctas,
    )


KERNELS = (_kernel(2)._replace(suits=pair_suits), _kernel(1))
