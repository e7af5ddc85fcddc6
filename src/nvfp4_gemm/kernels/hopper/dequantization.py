"""Plans how the wide build's math warps turn NVFP4 activations into float16."""

from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.kernels.layout.dequantization import ActivationDequantizer, choose_unit, count_m_blocks
from nvfp4_gemm.kernels.layout.staging import Stager
from nvfp4_gemm.planning.problem import Problem, Quantized
from nvfp4_gemm.planning.records import Fields
from nvfp4_gemm.planning.views import View

# Longer units would share large activations out unevenly.
_MAX_UNIT_K_TILES = 16
_K_TILE_STEP = 2  # that token_blocks.cuh takes at a time


def plan_dequantization(
    problem: Problem, gemm: Variant, ctas: int, stager: Stager
) -> tuple[View, Fields, list[Fields]]:
    """Return the float16 values, the fields that all groups share, and each group's own."""
    warps = ctas * gemm.constant("MATH_WARPS")
    unit_tokens = gemm.constant("DEQUANT_UNIT_TOKENS")
    unit = choose_unit(problem, unit_tokens, _K_TILE_STEP, warps, _MAX_UNIT_K_TILES, _K_TILE_STEP)
    m_blocks = sum(count_m_blocks(group.a.shape, unit_tokens) for group in problem.groups if group.k)
    if m_blocks << unit.shift > warps:
        # conversion.cuh then takes two pairs of k-tiles at a time, and announces no start.
        unit = unit._replace(batch_k_tiles=2 * _K_TILE_STEP, start_k_tiles=0)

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
    fields |= {"dequant_units": dequantizer.units, "dequant_start_k_tiles": unit.start_k_tiles}
    return values, fields, records
