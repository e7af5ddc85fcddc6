"""Plans the two GEMMs of a layer with a few pairs, and says when they are faster than sorting."""

import math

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
from nvfp4_gemm.runtime.device import DeviceFacts, LaunchShape

# The struct in params.cuh.
HEADER = CStruct("Header", 16, {**ROUTING, "out_type": "I", **EXPERT_STRIDES, **ACTIVATION})

_MAX_TOP_K, _WARP_BYTES = map(PAIRS[True, "float16"].constant, ("MAX_TOP_K", "WARP_BYTES"))
_WARP, _WARP_ROWS = 32, 16
_PACKED_WARPS = 4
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


def plan_launch(problem: Problem, facts: DeviceFacts, builder: PlanBuilder) -> None:
    (group,), unsorted = problem.groups, problem.unsorted
    assert unsorted is not None and not isinstance(group.a, Quantized)
    tokens, top_k = unsorted.ids.shape
    fields = epilogue_fields(problem) | routing_fields(unsorted.ids, unsorted.experts)
    record = group_fields(group) | prepared_weight_fields(group.b, fields)
    record |= {"activations": group.a.address, "activation_stride": row_stride(group.a.as_stack())}
    variant = PAIRS[unsorted.weights is not None, group.a.dtype]
    most_warps = variant.constant("MAX_THREADS") // _WARP
    # Under PDL a launch is placed wherever there is room. A grid of at most one CTA for each SM asks for more
    # shared memory than it needs, so that it spreads evenly. A larger grid is packed as tightly as it can be.
    if (weights := unsorted.weights) is None:
        all_warps = tokens * top_k * group.n // _WARP_ROWS
        warps = ceil_div(all_warps, facts.sm_count)
        if warps > most_warps:
            warps = _PACKED_WARPS
        grid = ceil_div(all_warps, warps), 1, 1
    else:
        fields |= {"routing.weights": weights.address, "routing.weight_type": type_code(weights.dtype)}
        warps = ceil_div(top_k, ceil_div(top_k, most_warps))
        grid = group.n // _WARP_ROWS, int(tokens), 1
    shared_bytes = variant.shared_bytes if math.prod(grid) <= facts.sm_count else warps * _WARP_BYTES
    parameters = HEADER.pack(fields)
    parameters.append(GROUP.pack(record))
    shape = LaunchShape(grid, warps * _WARP, shared_bytes, pdl=True)
    builder.launch(parameters, [(variant, shape)])
