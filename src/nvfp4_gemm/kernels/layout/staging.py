"""Brings operands into the layouts that a kernel takes, through a copy on each run where it must."""

import math
from collections.abc import Mapping

from nvfp4_gemm.formats import blocked_size
from nvfp4_gemm.kernels.layout.rearrange import Rearranger, repacked_bytes
from nvfp4_gemm.planning.problem import Quantized
from nvfp4_gemm.planning.views import ALIGNMENT, Address, View, dense_view, round_up
from nvfp4_gemm.runtime.device import TensorMapSpec

_LARGEST_TMA_STRIDE = 2**40 - 1


class Stager(Rearranger):
    """Each method returns its operand as it is if that will do. `name` then stays out of `plan.staged`."""

    def for_tma(self, name: str, view: View) -> View:
        """Return rows that are dense, 16-byte aligned and in rising order."""
        row_bytes = view.shape[-1] * view.item_bytes
        outer = zip(view.shape[:-1], view.strides[:-1], strict=True)
        rises = all(size == 1 or row_bytes <= stride <= _LARGEST_TMA_STRIDE for size, stride in outer)
        return self.in_rows(name, view, ALIGNMENT) if rises else self._copied(name, view, ALIGNMENT)

    def in_rows(self, name: str, view: View, alignment: int) -> View:
        """Return rows that are dense and start on multiples of `alignment`."""
        return (
            view
            if view.has_dense_rows and view.is_aligned(alignment)
            else self._copied(name, view, alignment)
        )

    def dense(self, name: str, view: View) -> View:
        """Return elements that follow each other in row-major order."""
        return view if view.is_dense else self._copied(name, view, 1)

    def blocked_scales(self, name: str, tensor: Quantized, alignment: int = ALIGNMENT) -> Address:
        """Return dense scales in the blocked layout."""
        scales = tensor.scales
        if tensor.layout == "blocked":
            is_usable = scales.is_dense and scales.offset % alignment == 0
            return (scales if is_usable else self._copied(name, scales, 1)).address
        self.builder.staged.append(name)
        blocked = self.builder.scratch(math.prod(tensor.shape[:-2]) * blocked_size(*tensor.shape[-2:]))
        self.block_scales(scales, blocked)
        return blocked

    def repacked(self, weights: Mapping[str, Quantized]) -> list[Quantized]:
        """Return the weights in the repacked layout."""
        raw = {name: b for name, b in weights.items() if b.layout != "repacked" and all(b.shape)}
        scales = {name: self.blocked_scales(f"{name}.scales", b, alignment=1) for name, b in raw.items()}
        self.flush()
        results = []
        for name, b in weights.items():
            if b.layout != "repacked":
                shape = *b.shape[:-2], repacked_bytes(*b.shape[-2:])
                data = dense_view(self.builder.scratch(math.prod(shape)), "uint8", 1, shape)
                if name in raw:
                    self.builder.staged.append(f"{name}.data")
                    self.repack(b.data, scales[name], data.address)
                b = b._replace(layout="repacked", data=data, scales=data)
            results.append(b)
        return results

    def _copied(self, name: str, view: View, pitch_multiple: int) -> View:
        self.builder.staged.append(name)
        pitch = round_up(view.shape[-1] * view.item_bytes, pitch_multiple)
        address = self.builder.scratch(math.prod(view.shape[:-1]) * pitch)
        copy = dense_view(address, view.dtype, view.item_bytes, view.shape, pitch_multiple)
        self.copy(view, copy)
        return copy


def swizzled_rows_map(view: View, box_rows: int, box_bytes: int = 128) -> TensorMapSpec:
    """Describe `[matrices, rows, columns]` from `for_tma`, for swizzled boxes of that size."""
    stack = view.as_stack()
    matrices, rows, columns = stack.shape
    # The stride of an axis of one may be anything, but the driver checks it all the same.
    row_stride = stack.strides[1] if rows > 1 else round_up(columns * view.item_bytes, ALIGNMENT)
    matrix_stride = stack.strides[0] if matrices > 1 else row_stride
    return TensorMapSpec(
        f"UINT{8 * view.item_bytes}",
        view.offset,
        (columns, rows, matrices),
        (row_stride, matrix_stride),
        (box_bytes // view.item_bytes, box_rows, 1),
        swizzle_bytes=box_bytes,
        l2_promotion_bytes=128,
    )
