"""Checks a layer's weights, biases and scales, packs them on its device, and reads them back."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.execution.arguments import factor, float_array
from nvfp4_gemm.execution.launch import launch
from nvfp4_gemm.execution.operands import Arrays, DeviceLike
from nvfp4_gemm.execution.packed import Floats, filling, part_of, read_finite, usable_scales
from nvfp4_gemm.execution.plan_cache import Call
from nvfp4_gemm.kernels.dispatch import prepared_layout
from nvfp4_gemm.kernels.moe.weights import Projection, WeightStore, plan_filling
from nvfp4_gemm.planning.limits import check_layer_sizes
from nvfp4_gemm.planning.problem import GATE_ROWS, Quantized
from nvfp4_gemm.planning.validation import check_float_type, check_per_expert
from nvfp4_gemm.planning.views import View
from nvfp4_gemm.runtime.arrays import Array
from nvfp4_gemm.runtime.device import Device, DeviceFacts, Stream
from nvfp4_gemm.tensor import NVFP4Tensor, Weights
from nvfp4_gemm.tensor.prepared import from_prepared

# Experts are copied in runs of about this size, which bounds the memory that the copies take on the way.
_CHUNK_BYTES = 4 << 20


class GivenWeights:
    """The arguments of a layer that hold numbers, by their names, with their shapes and types checked."""

    def __init__(
        self, stacks: Mapping[str, Any], biases: Mapping[str, Any], scales: Mapping[str, Any]
    ) -> None:
        self._stacks = _checked_stacks(stacks)
        self.experts = self._stacks["up"].shape[0]
        self._numbers: dict[str, Array | float] = {
            f"{name}.global_scale": stack._global_scale for name, stack in self._stacks.items()
        }
        for name, bias in biases.items():
            if bias is not None:
                self._numbers[name] = self._checked_bias(name, bias)
        for name, scale in scales.items():
            if scale is not None:
                self._numbers[name] = self._checked_scale(name, scale)

        self._arrays = Arrays()
        for name, stack in self._stacks.items():
            stack._add_to(self._arrays, name)
        for name, numbers in self._numbers.items():
            if isinstance(numbers, Array):
                self._arrays.add(numbers, name)
        self._arrays.refresh()

    def device(self, requested: DeviceLike) -> Device:
        return self._arrays.device(requested)

    def layout(self, facts: DeviceFacts) -> tuple[Projection, Projection, int]:
        """Return where the two GEMMs find their parts in the packed weights, and the size of those."""
        store, projections = WeightStore(prepared_layout(facts)), []
        for names, scale_name in _projection_names("gate" in self._stacks):
            experts, n, k = self._stacks[names[0]].shape
            has_bias = any(f"{name}_bias" in self._numbers for name in names)
            projections.append(
                Projection(
                    store.stack(experts, len(names) * n, k),
                    store.floats(experts) if len(names) == 2 else None,
                    store.floats(experts, len(names) * n) if has_bias else None,
                    store.floats(experts) if scale_name in self._numbers else None,
                )
            )
        return projections[0], projections[1], store.nbytes

    def check_fits(self, up: Projection, down: Projection, facts: DeviceFacts) -> None:
        """Refuse weights that would not lie where those of an existing layer do."""
        given = self.layout(facts)[:2]
        if given != (up, down):
            raise ValueError(
                f"These weights have {_summary(*given)}, but the layer has {_summary(up, down)}. "
                "Pass the same parts in the same shapes, or make a new MoE."
            )

    def copy_to(self, packed: Array | None, device: Device, requested_stream: Any) -> Array:
        """Fill a buffer, or new memory, and wait for that. Nothing is written if a number is invalid."""
        *projections, nbytes = self.layout(device.facts)
        arrays = self._arrays
        if packed is not None:
            arrays.add(packed, "out", is_output=True)
            arrays.check_overlap()
        what, remedy = "a new layer or new weights", "Make it before the capture."
        with arrays.queue_uncaptured(device, requested_stream, what, remedy) as stream:
            numbers = {
                name: read_finite(name, value, device, stream) for name, value in self._numbers.items()
            }
            parts = list(zip(_projection_names("gate" in self._stacks), projections, strict=True))
            writes = [write for names, projection in parts for write in _writes(*names, projection, numbers)]
            with filling(packed, nbytes, writes, device, stream) as memory:
                for (names, _), projection in parts:
                    _fill(projection.weights, memory, [self._stacks[name] for name in names], device, stream)
        return memory

    def _checked_bias(self, name: str, bias: Any) -> Array:
        stack = self._stacks.get(name.removesuffix("_bias"))
        if stack is None:
            raise ValueError(f"{name} was given, but gate is None. Omit it, or pass it as up_bias.")
        array = float_array(bias, name)
        check_float_type(name, array)
        if array.shape != stack.shape[:2]:
            raise ValueError(
                f"{name} has shape {array.shape}; it must be {stack.shape[:2]}, a value for each expert "
                "and output channel. Reshape or broadcast it."
            )
        return array

    def _checked_scale(self, name: str, given: Any) -> Array | float:
        scale = factor(given, name)
        if isinstance(scale, Array):
            check_per_expert(name, scale.shape, self.experts)
            check_float_type(name, scale)
        return scale


def weight_names(up: Projection, down: Projection) -> tuple[str, ...]:
    """Return the names of the arguments that a layer holds. Gate and up have a bias both or neither."""
    found = []
    for (names, scale_name), projection in zip(_projection_names(up.is_gated), (up, down), strict=True):
        found += names
        found += [f"{name}_bias" for name in names if projection.bias is not None]
        found += [scale_name] if projection.input_scales is not None else []
    return tuple(found)


def unpacked(packed: NDArray[np.uint8], up: Projection, down: Projection) -> dict[str, Any]:
    """Return the arguments of a layer that a host copy of its packed weights holds."""

    part = functools.partial(part_of, packed)

    def halves(joined: NDArray[Any], count: int) -> list[NDArray[Any]]:
        """Undo the interleaving of gate and up along the second axis."""
        experts, n, *columns = joined.shape
        runs = joined.reshape(experts, -1, count, GATE_ROWS, *columns)
        return [runs[:, :, half].reshape(experts, n // count, *columns).copy() for half in range(count)]

    arguments: dict[str, Any] = {"gate": None}
    for (names, scale_name), projection in zip(_projection_names(up.is_gated), (up, down), strict=True):
        stack = projection.weights
        # One expert at a time, as undoing the prepared layout takes several times its size.
        matrices = [
            from_prepared(stack.layout, stack.shape[1:], data, scales, np.ones((), np.float32))
            for data, scales in zip(part(stack.data), part(stack.scales), strict=True)
        ]
        data = halves(np.stack([matrix.data for matrix in matrices]), len(names))
        scales = halves(np.stack([matrix.scales for matrix in matrices]), len(names))
        global_scales = stack.global_scale, projection.up_global_scales or 1.0
        for half, name in enumerate(names):
            global_scale = part(global_scales[half]).copy()
            arguments[name] = NVFP4Tensor(data[half], scales[half], global_scale, scale_layout="rows")
            if projection.bias is not None:
                arguments[f"{name}_bias"] = halves(part(projection.bias), len(names))[half]
        if projection.input_scales is not None:
            arguments[scale_name] = part(projection.input_scales).copy()
    return arguments


def _projection_names(is_gated: bool) -> list[tuple[list[str], str]]:
    """Return the names of each GEMM's weights, and of its activations' scale."""
    return [(["gate", "up"] if is_gated else ["up"], "input_scale"), (["down"], "hidden_scale")]


def _writes(
    names: list[str], scale_name: str, projection: Projection, numbers: Mapping[str, Floats]
) -> Iterator[tuple[View, Floats]]:
    """Yield the float32 parts of a projection, each with its values."""
    for name, view in zip(
        names, (projection.weights.global_scale, projection.up_global_scales), strict=False
    ):
        assert isinstance(view, View)
        yield view, numbers[f"{name}.global_scale"].reshape(-1)
    if (bias := projection.bias) is not None:
        zeros = np.zeros((bias.shape[0], bias.shape[1] // len(names)), np.float32)
        halves = [numbers.get(f"{name}_bias", zeros).reshape(len(zeros), -1, GATE_ROWS) for name in names]
        yield bias, np.stack(halves, axis=2).reshape(bias.shape)
    if projection.input_scales is not None:
        yield projection.input_scales, usable_scales(scale_name, numbers[scale_name].reshape(-1))


def _summary(up: Projection, down: Projection) -> str:
    experts, hidden_size, width = down.weights.shape
    return f"E={experts}, H={hidden_size} and I={width}, with {', '.join(weight_names(up, down))}"


def _checked_stacks(given: Mapping[str, Any]) -> dict[str, Weights]:
    stacks = {name: stack for name, stack in given.items() if name != "gate" or stack is not None}
    for name, stack in stacks.items():
        if not isinstance(stack, Weights):
            raise TypeError(
                f"{name} is a {type(stack).__name__}; weights must be an NVFP4Tensor. Use quantize() on all "
                "experts' stacked weights, or wrap packed data and scales in NVFP4Tensor."
            )
        if len(stack.shape) != 3 or 0 in stack.shape:
            raise ValueError(
                f"{name} has shape {stack.shape}; it must be [experts, outputs, inputs], none of them zero. "
                "Stack the experts' matrices."
            )
        check_layer_sizes(name, stack.shape)
    experts, width, hidden_size = stacks["up"].shape
    for name, shape in (("gate", (experts, width, hidden_size)), ("down", (experts, hidden_size, width))):
        if name in stacks and stacks[name].shape != shape:
            raise ValueError(
                f"{name} has shape {stacks[name].shape}; with up of shape {stacks['up'].shape} it must be "
                f"{shape}. Pass gate and up as [E, I, H], and down as [E, H, I]."
            )
    return stacks


def _fill(stack: Quantized, memory: Array, sources: list[Weights], device: Device, stream: Stream) -> None:
    experts, rows, k = stack.shape
    step = max(_CHUNK_BYTES // (rows * k // 2), 1)
    # Blocked scales may have any shape, so they cannot be cut by expert.
    sources = [
        source.with_scale_layout("rows", stream=stream) if isinstance(source, NVFP4Tensor) else source
        for source in sources
    ]
    for first in range(0, experts, step):
        arrays = Arrays()
        arrays.add(memory, "the layer")
        chunks = []
        for source in sources:
            chunk = source._experts(first, min(first + step, experts))
            data, scales = arrays.add(chunk._data, "weights"), arrays.add(chunk._scales, "weights")
            chunks.append(Quantized(chunk.shape, "rows", data, scales, 1.0))
        launch(Call(arrays, device, plan_filling, (tuple(chunks), stack, first)), stream)
