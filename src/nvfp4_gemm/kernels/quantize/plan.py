"""Plans the kernels of kernels/quantize/, which turn floats into NVFP4 and back."""

import math
from typing import NamedTuple

from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.formats import blocked_size
from nvfp4_gemm.kernels.layout.staging import Stager
from nvfp4_gemm.kernels.quantize.variants import DEQUANTIZE, FIND_AMAX, QUANTIZE
from nvfp4_gemm.planning.launch_plan import CStruct, LaunchPlan, PlanBuilder
from nvfp4_gemm.planning.limits import check_sizes
from nvfp4_gemm.planning.problem import ATOM_ROWS, Quantized, Scalar
from nvfp4_gemm.planning.records import Fields, scalar_members, type_code
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.planning.views import ALIGNMENT, Address, View, ceil_div, dense_view, round_up
from nvfp4_gemm.runtime.device import LaunchShape

_LAYOUTS = ("rows", "blocked", "repacked")  # in the order of the kernels' Layout
_BLOCK_BYTES = 8

TENSORS = CStruct(
    "Tensors",
    8,
    {
        **{
            f"{name}.{field}": code
            for name in ("floats", "data", "scales")
            for field, code in (("address", "P"), ("matrix_stride", "q"), ("row_stride", "q"))
        },
        **scalar_members("global_scale"),
        "amax": "P",
        "offsets": "P",
        "offset_stride": "q",
        **dict.fromkeys(("matrices", "rows", "k", "experts", "covered_rows", "layout", "type"), "I"),
    },
)


class Tensors(NamedTuple):
    """The same values as floats and as NVFP4. The global scale holds one value, or one for each expert."""

    floats: View
    packed: Quantized
    offsets: View | None  # of the experts in one matrix; without them, each matrix is an expert


def plan_quantization(tensors: Tensors, computes_global_scale: bool) -> LaunchPlan:
    """Fill `tensors.packed`. If it computes the global scale, each run must first clear the scratch."""
    builder = PlanBuilder()
    add_quantization(tensors, computes_global_scale, builder)
    return builder.finish()


def add_quantization(tensors: Tensors, computes_global_scale: bool, builder: PlanBuilder) -> None:
    operands = _Operands(builder)
    fields = _size_fields(tensors) | _global_scale_fields(tensors, operands, computes_global_scale)
    if tensors.floats.size:
        fields |= _stack_fields("floats", operands.stack(tensors.floats, ALIGNMENT, is_output=False))
        fields |= _packed_fields(tensors.packed, operands, is_output=True)
    operands.copy_in()

    scales_to_write = fields["experts"] if computes_global_scale else 0
    if scales_to_write:
        fields["amax"] = builder.scratch(4 * scales_to_write, zeroed=True)
        _launch(FIND_AMAX, fields, builder)
    if tensors.packed.layout == "blocked":
        fields["covered_rows"] = round_up(fields["covered_rows"], ATOM_ROWS)
    _launch(QUANTIZE[tensors.floats.dtype], fields, builder, least_threads=scales_to_write)
    operands.copy_out()


def plan_dequantization(tensors: Tensors) -> LaunchPlan:
    """Fill `tensors.floats`."""
    builder = PlanBuilder()
    add_dequantization(tensors, builder)
    return builder.finish()


def add_dequantization(tensors: Tensors, builder: PlanBuilder) -> None:
    if tensors.floats.size:
        operands = _Operands(builder)
        fields = _size_fields(tensors) | _packed_fields(tensors.packed, operands, is_output=False)
        fields |= _stack_fields("floats", operands.stack(tensors.floats, ALIGNMENT, is_output=True))
        fields |= _global_scale_fields(tensors, operands, is_output=False)
        operands.copy_in()
        _launch(DEQUANTIZE, fields, builder)
        operands.copy_out()


class _Operands:
    """Stands dense scratch in for each array whose layout the kernels do not take."""

    def __init__(self, builder: PlanBuilder) -> None:
        self._stager = Stager(builder)
        self._results: list[tuple[View, View]] = []

    def stack(self, view: View, alignment: int, is_output: bool) -> View:
        """Return `[matrices, rows, columns]` with dense, aligned rows."""
        if view.has_dense_rows and view.is_aligned(alignment) and (stack := _joined(view, 2)):
            return stack
        shape = (math.prod(view.shape[:-2]), *view.shape[-2:])
        return dense_view(self._stand_in(view, is_output), view.dtype, view.item_bytes, shape)

    def vector(self, view: View, is_output: bool) -> View:
        """Return the elements along one axis."""
        vector = _joined(view, 0)
        if vector and abs(vector.strides[0]) <= LARGEST_SIZE:
            return vector
        return dense_view(self._stand_in(view, is_output), view.dtype, view.item_bytes, (view.size,))

    def dense(self, view: View, is_output: bool) -> Address:
        return view.address if view.is_dense else self._stand_in(view, is_output)

    def copy_in(self) -> None:
        self._stager.flush()

    def copy_out(self) -> None:
        for stand_in, view in self._results:
            self._stager.copy(stand_in, view)
        self._stager.flush()

    def _stand_in(self, view: View, is_output: bool) -> Address:
        address = self._stager.builder.scratch(view.size * view.item_bytes)
        stand_in = dense_view(address, view.dtype, view.item_bytes, view.shape)
        if is_output:
            self._results.append((stand_in, view))
        else:
            self._stager.copy(view, stand_in)
        return address


def _joined(view: View, kept_axes: int) -> View | None:
    """Join all axes but the last `kept_axes` into one, if one stride steps through them."""
    split = len(view.shape) - kept_axes
    count, step = 1, 0
    for size, stride in zip(view.shape[:split][::-1], view.strides[:split][::-1], strict=True):
        if size > 1 and count > 1 and stride != count * step:
            return None
        step = stride if size > 1 and count == 1 else step
        count *= size
    return view._replace(shape=(count, *view.shape[split:]), strides=(step, *view.strides[split:]))


def _size_fields(tensors: Tensors) -> Fields:
    *leading, rows, k = shape = tensors.floats.shape
    check_sizes("The tensor", shape)
    check_sizes("The tensor, as one stack,", (math.prod(leading), rows, k))
    return {
        "matrices": math.prod(leading) if tensors.floats.size else 0,
        "rows": rows,
        "covered_rows": max(rows, 1),
        "k": k,
        "layout": _LAYOUTS.index(tensors.packed.layout),
        "type": type_code(tensors.floats.dtype),
    }


def _stack_fields(name: str, stack: View) -> Fields:
    return _stride_fields(name, stack.address, *stack.strides[:2])


def _stride_fields(name: str, address: Address, matrix_stride: int, row_stride: int = 0) -> Fields:
    return {
        f"{name}.address": address,
        f"{name}.matrix_stride": matrix_stride,
        f"{name}.row_stride": row_stride,
    }


def _packed_fields(packed: Quantized, operands: _Operands, is_output: bool) -> Fields:
    if packed.layout == "repacked":
        return _stride_fields("data", packed.data.address, packed.data.strides[0])
    fields = _stack_fields("data", operands.stack(packed.data, _BLOCK_BYTES, is_output))
    if packed.layout == "rows":
        return fields | _stack_fields("scales", operands.stack(packed.scales, 1, is_output))
    address = operands.dense(packed.scales, is_output)
    return fields | _stride_fields("scales", address, blocked_size(*packed.shape[-2:]))


def _global_scale_fields(tensors: Tensors, operands: _Operands, is_output: bool) -> Fields:
    scale: Scalar = tensors.packed.global_scale
    if not isinstance(scale, View):
        return {"experts": 1, "global_scale.value": scale}
    check_sizes("global_scale", (scale.size,))
    vector = operands.vector(scale, is_output)
    fields = {
        "experts": vector.size,
        "global_scale.address": vector.address,
        "global_scale.expert_stride": vector.strides[0],
    }
    if tensors.offsets is not None:
        fields |= {"offsets": tensors.offsets.address, "offset_stride": tensors.offsets.strides[0]}
    return fields


def _launch(variant: Variant, fields: Fields, builder: PlanBuilder, least_threads: int = 0) -> None:
    threads = variant.constant("THREADS")
    spans = fields["matrices"] * fields["covered_rows"] * ceil_div(fields["k"], variant.constant("SPAN_K"))
    if spans > LARGEST_SIZE:
        raise ValueError(f"The tensor has {spans} pieces of rows; a device takes 2^31 - 1 at once. Split it.")
    if ctas := ceil_div(max(32 * spans, least_threads), threads):
        builder.launch(TENSORS.pack(fields), [(variant, LaunchShape((ctas, 1, 1), threads))])
