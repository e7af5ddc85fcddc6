"""The structs of kernels/problem.cuh, and the fields of them that every GEMM kernel reads alike."""

import math
from typing import Any

import numpy as np

from nvfp4_gemm.planning.launch_plan import CStruct
from nvfp4_gemm.planning.problem import FLOAT_TYPES, Form, FusedActivation, Group, Problem, Quantized, Scalar
from nvfp4_gemm.planning.views import View

BLOCKED_SCALES = -(1 << 62)
SIGMOID_WEIGHTED, SQUARED_RELU, GELU, SOFTCAPPED, LIMITS_AFTER = 1, 2, 3, 4, 8  # the kernels' ActivationKind


def scalar_members(*names: str) -> dict[str, str]:
    """Return the fields of some of a struct's members of the type `Scalar`."""
    codes = {"address": "P", "value": "f", "expert_stride": "i"}
    return {f"{name}.{field}": code for name in names for field, code in codes.items()}


GROUP = CStruct(
    "Group",
    16,
    {
        **dict.fromkeys(("tokens", "n", "k", "first_unit", "first_dequantized_row"), "I"),
        **dict.fromkeys(("weight_map", "activation_map", "bias_type"), "I"),
        **dict.fromkeys(("weights", "weight_scales"), "P"),
        "weight_stride": "q",
        **dict.fromkeys(("activations", "activation_scales"), "P"),
        "activation_stride": "q",
        "activation_scale_stride": "q",
        "out": "P",
        "out_token_stride": "q",
        "out_n_stride": "q",
        "bias": "P",
        "bias_stride": "q",
        **scalar_members("alpha", "activation_global", "weight_global"),
    },
)

# The parts from which each kernel puts together the CStruct of its own `Problem`.
PROBLEM_BASE = {
    **dict.fromkeys(("table", "sizes"), "P"),
    "size_stride": "q",
    **dict.fromkeys(("map_count", "group_count", "form", "is_settled"), "I"),
}
EXPERT_STRIDES = {
    f"expert_strides.{name}": "q"
    for name in ("weights", "weight_scales", "activations", "activation_scales", "out", "bias")
}
ACTIVATION = {
    "activation.up_global_scales": "P",
    "activation.kind": "I",
    **{f"activation.{name}": "f" for name in ("limit", "linear", "cubic", "up_offset")},
    "activation.amax_stride": "I",
    "activation.amax": "P",
}
# The struct in kernels/moe/routing.cuh.
ROUTING = {
    **dict.fromkeys(("routing.ids", "routing.weights", "routing.offsets", "routing.ranks"), "P"),
    **{
        f"routing.{name}": "I"
        for name in ("tokens", "top_k", "first_expert", "experts", "id_bytes", "weight_type")
    },
}

Fields = dict[str, Any]


def group_fields(group: Group) -> Fields:
    """Return the sizes of a group, and all that the epilogue needs."""
    assert group.out is not None
    fields = {
        "tokens": group.tokens,
        "n": group.n,
        "k": group.k,
        "out": group.out.address,
        "out_token_stride": group.out.strides[-2],
        "out_n_stride": group.out.strides[-1],
        **_scalar_fields("alpha", group.alpha),
        **_scalar_fields(
            "activation_global", group.a.global_scale if isinstance(group.a, Quantized) else 1.0
        ),
        **_scalar_fields("weight_global", group.b.global_scale),
    }
    if group.row_scales is not None:
        fields["activation_scales"] = group.row_scales
    if (bias := group.bias) is not None:
        fields |= {"bias": bias.address, "bias_stride": bias.strides[-1], "bias_type": type_code(bias.dtype)}
    return fields


def size_fields(problem: Problem) -> Fields:
    """Return how the groups are found."""
    fields: Fields = {
        "form": problem.form,
        "group_count": problem.group_count,
        "is_settled": problem.is_settled,
    }
    if problem.sizes is not None:
        fields |= {"sizes": problem.sizes.address, "size_stride": problem.sizes.strides[0]}
    return fields


def problem_fields(problem: Problem) -> Fields:
    return size_fields(problem) | epilogue_fields(problem)


def epilogue_fields(problem: Problem) -> Fields:
    """Return what becomes of the sums, and where each expert's output and bias are."""
    assert problem.out_type is not None
    fields: Fields = {"out_type": type_code(problem.out_type)}
    if problem.form == Form.LISTED:
        return fields
    (group,) = problem.groups
    assert group.out is not None
    if problem.activation is not None:
        fields |= _activation_fields(problem.activation)
    return fields | {
        "expert_strides.out": group.out.strides[0] if problem.form == Form.COUNTS else 0,
        "expert_strides.bias": group.bias.strides[0] if group.bias and len(group.bias.shape) == 2 else 0,
    }


def routing_fields(ids: View, experts: range) -> Fields:
    """`ids` is a dense `[tokens, top_k]`, and `experts` are those that the layer holds."""
    return {
        "routing.ids": ids.address,
        "routing.tokens": ids.shape[0],
        "routing.top_k": ids.shape[1],
        "routing.first_expert": experts.start,
        "routing.experts": len(experts),
        "routing.id_bytes": ids.item_bytes,
    }


def _activation_fields(activation: FusedActivation) -> Fields:
    # (1 + tanh z) / 2 is the sigmoid of 2 z.
    gelu_slope = 2 * math.sqrt(2 / math.pi)
    is_gelu = activation.function == "gelu_tanh"
    linear, cubic = (gelu_slope, 0.044715 * gelu_slope) if is_gelu else (activation.alpha, 0.0)
    kind = {"relu2": SQUARED_RELU, "gelu": GELU}.get(activation.function, SIGMOID_WEIGHTED)
    fields: Fields = {
        "activation.kind": kind + LIMITS_AFTER * activation.limit_after,
        "activation.limit": activation.limit or math.inf,
        "activation.linear": -linear / math.log(2),
        "activation.cubic": -cubic / math.log(2),
        "activation.up_offset": activation.up_offset,
    }
    if activation.gate_softcap or activation.up_softcap:  # the kernels' struct has them in unions
        fields["activation.kind"] = SOFTCAPPED
        fields["activation.cubic"] = activation.gate_softcap or 0.0
        fields["activation.limit"] = activation.up_softcap or 0.0
    if activation.up_global_scales is not None:
        fields["activation.up_global_scales"] = activation.up_global_scales.address
    if (amax := activation.amax) is not None:
        fields |= {"activation.amax": amax.address, "activation.amax_stride": amax.strides[0]}
    return fields


def type_code(dtype: str) -> int:
    return list(FLOAT_TYPES).index(dtype)


def _scalar_fields(name: str, scalar: Scalar) -> Fields:
    if not isinstance(scalar, View):
        with np.errstate(over="ignore"):
            return {f"{name}.value": float(np.float32(scalar))}
    stride = next((stride for size, stride in zip(scalar.shape, scalar.strides, strict=True) if size > 1), 0)
    return {f"{name}.address": scalar.address, f"{name}.expert_stride": stride}
