"""Plans the two GEMMs of a layer with a few pairs, and says when they are faster than sorting."""

from nvfp4_gemm.kernels.hopper.variants import PAIRS
from nvfp4_gemm.kernels.layout.operands import prepared_weight_fields, row_stride
from nvfp4_gemm.planning.launch_plan import CStruct, PlanBuilder
from nvfp4_gemm.planning.problem import Problem, Quantized
from nvfp4_gemm.planning.records import (
    ACTIVATION,
    EXPERT_STRIDES,
    GROUP,
    ROUTING,
    epilogue_fields,
    group_fields,
    routing_fields,
    type_code,
)
from nvfp4_gemm.planning.views import ceil_div
from nvfp4_gemm.runtime.device import LaunchShape

# The struct in params.cuh.
HEADER = CStruct("Header", 16, {**ROUTING, "out_type": "I", **EXPERT_STRIDES, **ACTIVATION})

_MAX_THREADS, _MAX_TOP_K, _WARP_BYTES = map(
    PAIRS[True, "float16"].constant, ("MAX_THREADS", "MAX_TOP_K", "WARP_BYTES")
)
_WARP, _WARP_ROWS = 32, 16
_FIRST_WARPS = 4
# Skipping the sort saves the time of reading this much. With far more, the other builds read faster.
_SAVED_BYTES, _MOST_BYTES = 8_000_000, 100_000_000


def is_faster(problem: Problem) -> bool:
    """An expert that several tokens choose is read for each of them."""
    assert problem.unsorted is not None
    (group,), (tokens, top_k) = problem.groups, problem.unsorted.ids.shape
    pairs, experts, expert_bytes = tokens * top_k, problem.group_count, group.b.data.strides[0]
    # A shard's ids may name more experts than it has.
    repeats = tokens * (tokens - 1) / 2 * top_k * min(top_k / experts, 1)
    is_small = pairs <= _MAX_TOP_K and pairs * expert_bytes <= _MOST_BYTES
    return is_small and repeats * expert_bytes <= _SAVED_BYTES


def plan_launch(problem: Problem, builder: PlanBuilder) -> None:
    (group,), unsorted = problem.groups, problem.unsorted
    assert unsorted is not None and not isinstance(group.a, Quantized)
    tokens, top_k = unsorted.ids.shape
    fields = epilogue_fields(problem) | routing_fields(unsorted.ids, unsorted.experts)
    record = group_fields(group) | prepared_weight_fields(group.b, fields)
    record |= {"activations": group.a.address, "activation_stride": row_stride(group.a.as_stack())}
    if (weights := unsorted.weights) is None:
        warps = _FIRST_WARPS
        grid = ceil_div(group.n, warps * _WARP_ROWS), tokens * top_k, 1
    else:
        fields |= {"routing.weights": weights.address, "routing.weight_type": type_code(weights.dtype)}
        warps = ceil_div(top_k, ceil_div(top_k * _WARP, _MAX_THREADS))
        grid = group.n // _WARP_ROWS, int(tokens), 1
    parameters = HEADER.pack(fields)
    parameters.append(GROUP.pack(record))
    shape = LaunchShape(grid, warps * _WARP, warps * _WARP_BYTES, pdl=True)
    builder.launch(parameters, [(PAIRS[weights is not None, group.a.dtype], shape)])
