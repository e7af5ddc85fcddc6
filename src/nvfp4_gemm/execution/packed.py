"""What layers share whose weights are packed into one buffer, which may be the caller's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.execution.arguments import byte_buffer, float_type
from nvfp4_gemm.execution.operands import describe_place, new_array, place_of, read_array
from nvfp4_gemm.execution.signature import Fixed
from nvfp4_gemm.formats.arguments import real_numbers
from nvfp4_gemm.formats.quantization import LARGEST_GLOBAL_SCALE, SMALLEST_GLOBAL_SCALE
from nvfp4_gemm.planning.views import View
from nvfp4_gemm.runtime.arrays import Array
from nvfp4_gemm.runtime.device import Device, Stream

Floats = NDArray[np.float32]


class Functional(Fixed):
    """A layer without its weights. Those of the same shapes, options and device are equal."""

    def __init__(self, weight_bytes: int, device: Device, *description: object) -> None:
        self._weight_bytes, self._device = weight_bytes, device
        self._fix(repr(description), id(device))

    @property
    def weight_bytes(self) -> int:
        """The size of the packed weights, with their biases and scales."""
        return self._weight_bytes

    @property
    def gpu(self) -> int | None:
        """The number of the GPU that it runs on, or None for a `Simulator`, which takes host buffers."""
        return self._device.gpu

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Functional) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        place = describe_place(place_of(self._device))
        return f"{type(self).__name__}(weight_bytes={self._weight_bytes}, on {place})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} belongs to one process's device. Store what unpack() returns."
        )

    def _buffer(self, given: Any, name: str) -> Array:
        buffer, place = byte_buffer(given, name), place_of(self._device)
        if buffer.shape != (self._weight_bytes,):
            raise ValueError(
                f"{name} has {buffer.shape[0]} bytes; this layer's packed weights take {self._weight_bytes}. "
                "Pass a buffer of weight_bytes."
            )
        if buffer.place != place and (buffer.place is not None or self.gpu is not None):
            raise ValueError(
                f"{name} is on {describe_place(buffer.place)}, but the layer is on {describe_place(place)}. "
                "Keep the packed weights there."
            )
        return buffer


def half_type(dtype: Any) -> str:
    """Read the `dtype` of a layer's `warm_up`."""
    name = float_type(dtype, "dtype")
    if name == "float32":
        raise TypeError(f"dtype={dtype!r} is not one that x may have. Use float16 or bfloat16.")
    return name


@contextmanager
def filling(
    packed: Array | None, nbytes: int, writes: list[tuple[View, Floats]], device: Device, stream: Stream
) -> Iterator[Array]:
    """Give the device memory that is or stands for `packed`, with these float32 parts written.

    The block queues the rest. Afterwards the buffer is complete, as any stream may be the first to use it.
    """
    memory = new_array(device, (nbytes,), "uint8") if packed is None or packed.place is None else packed
    for view, values in writes:
        dense = np.ascontiguousarray(np.broadcast_to(values, view.shape or 1))
        device.write(memory.address + view.offset, dense.reshape(-1).view(np.uint8), stream)
    yield memory
    device.synchronize(stream)
    if packed is not None and packed.place is None:
        packed.on_host()[...] = read_array(memory, device, stream)


def part_of(packed: NDArray[np.uint8], view: View | float) -> NDArray[Any]:
    """Return a part of a host copy of packed weights."""
    assert isinstance(view, View)
    return np.ndarray(view.shape, view.dtype, packed, view.offset, view.strides)


def read_finite(name: str, numbers: Array | float, device: Device, stream: Stream) -> Floats:
    given = read_array(numbers, device, stream) if isinstance(numbers, Array) else numbers
    values = real_numbers(given, name)
    _refuse_unless(np.isfinite(values), name, values, "finite in float32. Check where it came from")
    return values


def usable_scales(name: str, scales: Floats) -> Floats:
    is_usable = (scales >= SMALLEST_GLOBAL_SCALE) & (scales <= LARGEST_GLOBAL_SCALE)
    _refuse_unless(is_usable, name, scales, "positive, from 2^-126 to 2^117. Omit it to have it computed")
    return scales


def _refuse_unless(holds: NDArray[np.bool_], name: str, values: Floats, rule_and_remedy: str) -> None:
    if not holds.all():
        index = np.unravel_index(np.argmin(holds), holds.shape)
        place = f"[{', '.join(map(str, index))}]" if values.size > 1 else ""
        raise ValueError(f"{name}{place} is {values[index]}; it must be {rule_and_remedy}.")
