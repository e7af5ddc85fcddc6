"""The fields by which a kernel finds operands that it reads without a tensor map.

Each function returns a group's own fields, and puts the strides between experts in `shared_fields`.
"""

from nvfp4_gemm.formats import blocked_size
from nvfp4_gemm.kernels.layout.staging import Stager
from nvfp4_gemm.planning.problem import Quantized
from nvfp4_gemm.planning.records import BLOCKED_SCALES, Fields
from nvfp4_gemm.planning.views import ALIGNMENT, View

_WORD_BYTES = 4


def prepared_weight_fields(b: Quantized, shared_fields: Fields) -> Fields:
    shared_fields["expert_strides.weights"] = b.data.strides[0]
    return {"weights": b.data.address}


def half_activation_fields(name: str, a: View, stager: Stager, shared_fields: Fields) -> Fields:
    stack = stager.in_rows(name, a, ALIGNMENT).as_stack()
    shared_fields["expert_strides.activations"] = stack.strides[0]
    return {"activations": stack.address, "activation_stride": row_stride(stack)}


def packed_activation_fields(
    name: str, a: Quantized, stager: Stager, shared_fields: Fields
) -> tuple[Fields, bool]:
    """Also return whether every token's data is 16-byte aligned, and its scales 4-byte aligned."""
    *leading, tokens, k = a.shape
    data = stager.in_rows(f"{name}.data", a.data, _WORD_BYTES).as_stack()
    if a.layout == "blocked":
        scales = stager.blocked_scales(f"{name}.scales", a, alignment=1)
        scale_strides = blocked_size(tokens, k) if leading else 0, BLOCKED_SCALES
    else:
        rows = stager.in_rows(f"{name}.scales", a.scales, 1).as_stack()
        scales, scale_strides = rows.address, (rows.strides[0], rows.strides[1])
    shared_fields["expert_strides.activations"] = data.strides[0]
    shared_fields["expert_strides.activation_scales"] = scale_strides[0]
    is_aligned = data.is_aligned(ALIGNMENT) and not any(
        step % _WORD_BYTES for step in (scales.offset, *scale_strides)
    )
    fields = {
        "activations": data.address,
        "activation_stride": data.strides[1],
        "activation_scales": scales,
        "activation_scale_stride": scale_strides[1],
    }
    return fields, is_aligned


def row_stride(stack: View) -> int:
    """The stride of a single row may be anything, but even a copy that reads nothing must be aligned."""
    return stack.strides[1] if stack.shape[1] > 1 else 0
