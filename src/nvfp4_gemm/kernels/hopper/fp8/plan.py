"""Plans the pass that rounds a problem's activations to FP8, ahead of the GEMM."""

import math

from nvfp4_gemm.compiler.variant import TABLE_BYTES
from nvfp4_gemm.kernels.hopper.variants import QUANTIZE_ROWS
from nvfp4_gemm.kernels.layout.operands import half_activation_fields
from nvfp4_gemm.kernels.layout.staging import Stager
from nvfp4_gemm.planning.launch_plan import CStruct, Packed, PlanBuilder
from nvfp4_gemm.planning.problem import Problem, Quantized
from nvfp4_gemm.planning.records import EXPERT_STRIDES, GROUP, PROBLEM_BASE, size_fields, type_code
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.planning.views import View, ceil_div, dense_view, round_up
from nvfp4_gemm.runtime.device import DeviceFacts, LaunchShape

# The struct in params.cuh.
PROBLEM = CStruct(
    "Problem",
    64,
    {
        **PROBLEM_BASE,
        "source_rows": "P",
        **dict.fromkeys(("units", "team_shift", "type"), "I"),
        **EXPERT_STRIDES,
    },
)

_THREADS = QUANTIZE_ROWS.constant("THREADS")
_WARPS = _THREADS // 32
_PADDED_K = 128
_WARP_K = QUANTIZE_ROWS.constant("WARP_K")
_CTAS_PER_SM = 32


def with_fp8_operands(problem: Problem, facts: DeviceFacts, builder: PlanBuilder) -> Problem:
    """Add the pass, and return the problem that is left. Its weights are all repacked."""
    stager, table = Stager(builder), Packed()
    weights = stager.repacked({f"b{group.label}": group.b for group in problem.groups})
    fields, groups, units = size_fields(problem), [], 0
    for group, b in zip(problem.groups, weights, strict=True):
        assert not isinstance(group.a, Quantized)
        *shape, k = group.a.shape
        rows, width = math.prod(shape), round_up(k, _PADDED_K)
        values = dense_view(builder.scratch(rows * width), "fp8", 1, (*shape, width))
        scales = builder.scratch(4 * rows)
        record = {"tokens": group.tokens, "k": k, "first_unit": units, "out": values.address}
        if k:
            record |= half_activation_fields(f"a{group.label}", group.a, stager, fields)
        table.append(GROUP.pack(record | {"activation_scales": scales}))
        groups.append(group._replace(a=values, b=b, row_scales=scales))
        units += rows
    stager.flush()
    if units > LARGEST_SIZE:
        raise ValueError(
            f"The call's activations have {units} rows; in FP8 they may have 2^31 - 1. Split the call."
        )

    team_warps = 1 if max(group.k for group in groups) <= _WARP_K else _WARPS
    fields |= {"units": units, "team_shift": team_warps.bit_length() - 1}
    fields["type"] = type_code(problem.groups[0].activation_type)
    if isinstance(problem.source_rows, View):
        fields["source_rows"] = problem.source_rows.address
    ctas = min(ceil_div(units * team_warps, _WARPS), _CTAS_PER_SM * facts.sm_count)
    shape_of_launch = LaunchShape((ctas, 1, 1), _THREADS, pdl=True)
    builder.launch(
        builder.with_table(PROBLEM, fields, table, TABLE_BYTES), [(QUANTIZE_ROWS, shape_of_launch)]
    )
    return problem._replace(groups=tuple(groups), source_rows=None, is_settled=True)
