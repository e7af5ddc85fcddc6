"""Plans how activations are rounded to FP8: by the wide build itself, or by a pass before the GEMM."""

import math
from typing import NamedTuple

from nvfp4_gemm.compiler.variant import TABLE_BYTES
from nvfp4_gemm.kernels.hopper.tables import count_prefetch_ctas, prefetchable_bytes
from nvfp4_gemm.kernels.hopper.variants import QUANTIZE_ROWS
from nvfp4_gemm.kernels.layout.dequantization import DEQUANT
from nvfp4_gemm.kernels.layout.operands import half_activation_fields
from nvfp4_gemm.kernels.layout.staging import Stager
from nvfp4_gemm.planning.buckets import TokenBound
from nvfp4_gemm.planning.launch_plan import CStruct, Packed, PlanBuilder
from nvfp4_gemm.planning.problem import Problem, Quantized
from nvfp4_gemm.planning.records import EXPERT_STRIDES, GROUP, PROBLEM_BASE, Fields, size_fields, type_code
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
        **dict.fromkeys(("dequant_units", "prefetch_ctas", "team_shift", "activation_type"), "I"),
        **EXPERT_STRIDES,
        **DEQUANT,
    },
)

_THREADS = QUANTIZE_ROWS[True].constant("THREADS")
_WARPS = _THREADS // 32
_PADDED_K = 128
_WARP_K = 2048  # longer rows are shared among warps
_CTAS_PER_SM = 32


class Rounding(NamedTuple):
    """The parameters of row_unit.cuh: those that all groups share, and each one's own."""

    fields: Fields
    records: list[Fields]
    prefetchable_bytes: int  # of the 16-bit rows

    @property
    def rows(self) -> int:
        return int(self.fields["dequant_units"])


def with_fp8_operands(problem: Problem, builder: PlanBuilder) -> tuple[Problem, Rounding]:
    """Return the problem on rounded activations, whose weights are all repacked, and how to make those."""
    stager = Stager(builder)
    weights = stager.repacked({f"b{group.label}": group.b for group in problem.groups})
    sizes = [(math.prod(group.a.shape[:-1]), round_up(group.k, _PADDED_K)) for group in problem.groups]
    nbytes, all_rows = sum(map(math.prod, sizes)), sum(rows for rows, _ in sizes)
    if max(all_rows, nbytes // _PADDED_K) > LARGEST_SIZE:
        raise ValueError(
            f"The call's activations have {all_rows} rows; in FP8 they may have 2^31 - 1 rows and 2^38 "
            "values. Split the call."
        )
    if isinstance(tokens := problem.groups[0].tokens, TokenBound):
        all_rows = tokens  # so that the launch writes the real count, and no row past it is read
    out = builder.scratch(nbytes)
    fields: Fields = {"dequant.out": out, "dequant_units": all_rows}
    fields["activation_type"] = type_code(problem.groups[0].activation_type)
    groups, records, first_row, first_byte = [], [], 0, 0
    for group, b, (rows, width) in zip(problem.groups, weights, sizes, strict=True):
        assert not isinstance(group.a, Quantized)
        values = dense_view(out.plus(first_byte), "fp8", 1, (*group.a.shape[:-1], width))
        scales = builder.scratch(4 * rows)
        record: Fields = {"tokens": group.tokens, "k": group.k, "activation_scales": scales}
        record |= {"first_unit": first_row, "first_dequantized_row": first_byte // _PADDED_K}
        if group.k:
            record |= half_activation_fields(f"a{group.label}", group.a, stager, fields)
        records.append(record)
        groups.append(group._replace(a=values, b=b, row_scales=scales))
        first_row, first_byte = first_row + rows, first_byte + rows * width
    stager.flush()
    rounding = Rounding(fields, records, prefetchable_bytes(problem))
    return problem._replace(groups=tuple(groups), source_rows=None), rounding


def has_early_pass(problem: Problem, facts: DeviceFacts) -> bool:
    """Return whether a pass needs only one CTA for each SM, and so can overlap the kernels on both sides."""
    warps = sum(math.prod(group.a.shape[:-1]) for group in problem.groups) << _team_shift(problem)
    return problem.sizes is None and warps <= _WARPS * facts.sm_count


def plan_pass(problem: Problem, rounding: Rounding, facts: DeviceFacts, builder: PlanBuilder) -> bool:
    """Add the pass, and return whether the GEMM's sizes and weights are settled when it starts."""
    shift = _team_shift(problem)
    ctas = min(ceil_div(rounding.rows << shift, _WARPS), _CTAS_PER_SM * facts.sm_count)
    fields = size_fields(problem) | rounding.fields | {"team_shift": shift}
    fields["prefetch_ctas"] = count_prefetch_ctas(rounding.prefetchable_bytes, ctas, facts)
    if isinstance(problem.source_rows, View):
        fields["source_rows"] = problem.source_rows.address
    table = Packed()
    for record in rounding.records:
        table.append(GROUP.pack(record))
    variant = QUANTIZE_ROWS[has_early_pass(problem, facts)]
    shape = LaunchShape((ctas, 1, 1), _THREADS, pdl=True)
    builder.launch(builder.with_table(PROBLEM, fields, table, TABLE_BYTES), [(variant, shape)])
    return problem.is_settled or problem.sizes is not None


def _team_shift(problem: Problem) -> int:
    warps = ceil_div(max(1, *(group.k for group in problem.groups)), _WARP_K)
    return (min(warps, _WARPS) - 1).bit_length()
