"""Plans how the wide build gets NVFP4 activations as float16: by itself, or from a pass before it."""

from typing import NamedTuple

from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.kernels.hopper.variants import DEQUANTIZE_TOKENS
from nvfp4_gemm.kernels.layout.dequantization import ActivationDequantizer, choose_unit
from nvfp4_gemm.kernels.layout.staging import Stager
from nvfp4_gemm.planning.problem import Form, Problem, Quantized
from nvfp4_gemm.planning.records import Fields
from nvfp4_gemm.planning.views import View, ceil_div
from nvfp4_gemm.runtime.device import DeviceFacts, LaunchShape

# Longer units would share large activations out unevenly.
_MAX_UNIT_K_TILES = 16
_K_TILE_STEP = 2  # that token_blocks.cuh takes at a time
_PASS_WARPS = DEQUANTIZE_TOKENS[True].constant("THREADS") // 32
_PASS_VALUES = 8 * 1024  # for each SM. With more, the GEMM's eight warps overtake the pass's four


class Dequantization(NamedTuple):
    values: View
    fields: Fields
    records: list[Fields]  # one for each group
    passes: list[tuple[Variant, LaunchShape]]  # they take the GEMM's parameters


def plan_dequantization(
    problem: Problem, gemm: Variant, ctas: int, facts: DeviceFacts, stager: Stager
) -> Dequantization:
    """Where the sizes are on the device, a pass gains nothing: the GEMM dequantizes while it schedules."""
    count = sum(group.tokens * group.k for group in problem.groups)
    has_pass = problem.form == Form.LISTED and count <= _PASS_VALUES * facts.sm_count
    if has_pass:  # it announces no start, so a unit needs only one batch
        warps, batch_k_tiles, least_batches = _PASS_WARPS * facts.sm_count, _MAX_UNIT_K_TILES, 1
    else:
        warps = ctas * gemm.constant("MATH_WARPS")
        batch_k_tiles, least_batches = gemm.constant("DEQUANT_BATCH_K_TILES"), 2
    unit_tokens = gemm.constant("DEQUANT_UNIT_TOKENS")
    unit = choose_unit(
        problem, unit_tokens, batch_k_tiles, warps, _MAX_UNIT_K_TILES, _K_TILE_STEP, least_batches
    )

    dequantizer = ActivationDequantizer(stager, unit)
    fields: Fields = {}
    records = []
    for group in problem.groups:
        assert isinstance(group.a, Quantized)
        is_read = group.k > 0
        records.append(
            dequantizer.add(f"a{group.label}", group.a, fields)
            if is_read
            else {"first_unit": dequantizer.units}
        )
    values = dequantizer.reserve_output(fields)
    units = fields["dequant_units"] = dequantizer.units

    if has_pass:
        grid = max(ceil_div(units, _PASS_WARPS), min(units, facts.sm_count)), 1, 1
        variant = DEQUANTIZE_TOKENS[bool(gemm.constant("PREPARED"))]
        return Dequantization(
            values, fields, records, [(variant, LaunchShape(grid, 32 * _PASS_WARPS, pdl=True))]
        )
    if units <= warps:
        fields["dequant_start_k_tiles"] = unit.start_k_tiles
    return Dequantization(values, fields, records, [])
