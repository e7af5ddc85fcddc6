"""Tensor maps: the driver's rules for encoding one, and the part of a tensor that a box covers.

The real encoding is opaque, so the simulator has one of its own, with a checksum.
"""

import struct
import zlib
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from nvfp4_gemm.runtime.device import TENSOR_MAP_BYTES, TensorMapSpec
from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.machine.lanes import Array

ELEMENT_BITS = {
    "UINT8": 8,
    "UINT16": 16,
    "UINT32": 32,
    "INT32": 32,
    "UINT64": 64,
    "INT64": 64,
    "FLOAT16": 16,
    "BFLOAT16": 16,
    "FLOAT32": 32,
    "FLOAT64": 64,
    "16U4_ALIGN8B": 4,
}
_MAX_RANK = 5
_FIELDS = struct.Struct("<3HQ5Q4Q5H28x")


def _broken_rule(spec: TensorMapSpec, capability: int) -> str | None:
    bits, rank = ELEMENT_BITS.get(spec.element_type), len(spec.dimensions)
    if capability < 90:
        return "tensor maps need sm_90 or later"
    if bits is None:
        return f"the element type must be one of {', '.join(ELEMENT_BITS)}"
    if not 1 <= rank <= _MAX_RANK or len(spec.box) != rank or len(spec.byte_strides) != rank - 1:
        return "there must be 1 to 5 dimensions, as many box extents, and one stride fewer"
    rules = {
        "packed 4-bit elements need sm_100 or later": bits != 4 or capability >= 100,
        "packed 4-bit elements need an even first dimension": bits != 4 or spec.dimensions[0] % 2 == 0,
        "the address must be a nonzero multiple of 16": spec.address > 0 and spec.address % 16 == 0,
        "each dimension must be 1 to 2^32": all(1 <= size <= 2**32 for size in spec.dimensions),
        "each stride must be a multiple of 16 below 2^40": all(
            0 <= stride < 2**40 and stride % 16 == 0 for stride in spec.byte_strides
        ),
        "each box extent must be 1 to 256": all(1 <= size <= 256 for size in spec.box),
        "the box's first extent must be a multiple of 16 bytes": spec.box[0] * bits % 128 == 0,
        "the swizzle must be 0, 32, 64 or 128 bytes": spec.swizzle_bytes in (0, 32, 64, 128),
        "the box's first extent must fit in the swizzle": not 0
        < spec.swizzle_bytes
        < spec.box[0] * bits // 8,
        "the L2 promotion must be 0, 64, 128 or 256 bytes": spec.l2_promotion_bytes in (0, 64, 128, 256),
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


def encode(spec: TensorMapSpec, capability: int) -> bytes:
    if rule := _broken_rule(spec, capability):
        raise SimulationError("tensor-map", f"the driver would refuse {spec}: {rule}")
    padding = (0,) * (_MAX_RANK - len(spec.dimensions))
    head = ELEMENT_BITS[spec.element_type], len(spec.dimensions), spec.swizzle_bytes, spec.address
    fields = _FIELDS.pack(
        *head, *spec.dimensions, *padding, *spec.byte_strides, *padding, *spec.box, *padding
    )
    return fields + struct.pack("<I", zlib.crc32(fields, 1))


class Overlap(NamedTuple):
    """The part of a box that is inside its tensor. Axes are outermost first, and the last counts bytes."""

    address: int
    span: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    in_box: tuple[slice, ...]

    def view(self, array: Array, offset: int) -> Array:
        """Return this part of an array that has an element for each byte, and `address` at `offset`."""
        size = array.itemsize
        return np.ndarray(
            self.shape, array.dtype, array.data, offset * size, [s * size for s in self.strides]
        )


class TensorMap(NamedTuple):
    """A decoded map. Axes are innermost first, and the first counts bytes."""

    element_bits: int
    swizzle_bytes: int
    address: int
    dimensions: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    @property
    def box_bytes(self) -> int:
        return prod(self.box)

    def overlap(self, coordinates: list[int]) -> Overlap | None:
        if coordinates[0] * self.element_bits % 128:
            raise SimulationError("misaligned", f"the box starts at element {coordinates[0]}, off 16 bytes")
        corner = [coordinates[0] * self.element_bits // 8, *coordinates[1:]]
        address, span, shape, in_box = self.address, 1, [], []
        for start, extent, size, stride in zip(corner, self.box, self.dimensions, self.strides, strict=True):
            first, last = max(start, 0), min(start + extent, size)
            if first >= last:
                return None
            address += first * stride
            span += (last - first - 1) * stride
            shape.append(last - first)
            in_box.append(slice(first - start, last - start))
        return Overlap(address, span, tuple(shape[::-1]), self.strides[::-1], tuple(in_box[::-1]))


@lru_cache(maxsize=4096)
def decode(encoded: bytes) -> TensorMap:
    fields = encoded[: _FIELDS.size]
    if encoded[_FIELDS.size : TENSOR_MAP_BYTES] != struct.pack("<I", zlib.crc32(fields, 1)):
        raise SimulationError("tensor-map", "these 128 bytes did not come from `encode_tensor_map`")
    bits, rank, swizzle_bytes, address, *rest = _FIELDS.unpack(fields)
    dimensions, strides, box = rest[:rank], rest[5 : 4 + rank], rest[9 : 9 + rank]
    dimensions[0], box[0] = dimensions[0] * bits // 8, box[0] * bits // 8
    return TensorMap(bits, swizzle_bytes, address, tuple(dimensions), (1, *strides), tuple(box))
