"""A dense layer without state: its weights, its results and if wanted its scratch are the caller's memory."""

import functools
from typing import Any

from nvfp4_gemm.execution.arguments import (
    add_scratch,
    factor,
    flag,
    float_array,
    kernel_name,
    precision_name,
    whole_number,
)
from nvfp4_gemm.execution.first_use import check_on_first_use
from nvfp4_gemm.execution.launch import launch, read_and_launch
from nvfp4_gemm.execution.operands import Arrays, DeviceLike, copy_to_host
from nvfp4_gemm.execution.packed import Functional, filling, half_type, part_of, read_finite, usable_scales
from nvfp4_gemm.execution.plan_cache import Call
from nvfp4_gemm.kernels.dense_layer import (
    DenseLayer,
    lay_out,
    plan_contiguous,
    plan_dense_layer,
    plans_of_every_build,
)
from nvfp4_gemm.kernels.layout.conversion import plan_conversion
from nvfp4_gemm.planning.buckets import bucket_of
from nvfp4_gemm.planning.validation import LARGEST_SIZE, check_float_type, check_per_expert
from nvfp4_gemm.runtime.arrays import Array, as_array, joined_rows
from nvfp4_gemm.tensor import PreparedWeights, Weights
from nvfp4_gemm.tensor.prepared import from_prepared


class FunctionalLinear(Functional):
    """What `linear` computes for one layer, for frameworks that must own all device memory.

    It keeps only the shapes and the place of its arguments. `pack` writes their values into a buffer of
    `weight_bytes`, in a private layout which is not for storing.

    Parameters
    ----------
    w, bias
        An `NVFP4Tensor` or prepared weights `[N, K]`, and None or float16, bfloat16 or float32 `[N]`.
    quantize_activations
        Whether `x` is quantized to NVFP4 (W4A4), or used exactly (W4A16).
    input_scale
        W4A4's multiplying global scale of `x`. By default each call computes it, as `quantize` does.
    batch_invariant, kernel, device, precision
        As in `linear`.
    """

    def __init__(
        self,
        w: Weights,
        bias: Any = None,
        *,
        quantize_activations: bool = False,
        input_scale: Any = None,
        batch_invariant: bool = False,
        kernel: str | None = None,
        device: DeviceLike = None,
        precision: str = "exact",
    ) -> None:
        quantizes = flag(quantize_activations, "quantize_activations")
        if input_scale is not None and not quantizes:
            raise ValueError(
                "input_scale was given, but only quantized activations have a scale. "
                "Omit it, or pass quantize_activations=True."
            )
        arrays, numbers = _read_weights(w, bias, input_scale)
        found = arrays.device(device)
        *parts, nbytes = lay_out(w.shape, "bias" in numbers, "input_scale" in numbers, found.facts)
        options = quantizes, flag(batch_invariant, "batch_invariant"), kernel_name(kernel)
        self._layer = DenseLayer._make((*parts, *options, precision_name(precision, quantizes)))
        super().__init__(nbytes, found, self._layer)
        self.scratch_bytes(1)  # planning refuses a kernel that cannot run the layer

    @property
    def shape(self) -> tuple[int, ...]:
        """The `[N, K]` of the weights."""
        return self._layer.weights.shape

    @property
    def weight_names(self) -> tuple[str, ...]:
        """The arguments of `pack` that this layer has: "w", and perhaps "bias" and "input_scale"."""
        return "w", *self._layer.optional_parts

    def __call__(self, packed: Any, x: Any, *, out: Any, stream: Any = None, scratch: Any = None) -> Any:
        """Multiply float16 or bfloat16 `x` `[..., K]` by the weights in `packed`, into `out` `[..., N]`."""
        read_and_launch(_read_call, (x, out, scratch, packed, self), stream, token_arguments=2)
        return out

    def pack(
        self, w: Weights, bias: Any = None, *, out: Any, input_scale: Any = None, stream: Any = None
    ) -> Any:
        """Write weights of this layer's shape and parts into the buffer `out`, wait for that, and return it.

        Nothing is written if a number is invalid.
        """
        layer, device, buffer = self._layer, self._device, self._buffer(out, "out")
        w = w.to_host() if isinstance(w, PreparedWeights) else w
        arrays, numbers = _read_weights(w, bias, input_scale)
        names = "w", *list(numbers)[1:]
        if (w.shape, names) != (self.shape, self.weight_names):
            raise ValueError(
                f"These weights are {w.shape} with {', '.join(names)}, but the layer's are {self.shape} with "
                f"{', '.join(self.weight_names)}. Pass the same shapes and parts, or make a new layer."
            )
        arrays.refresh()
        arrays.add(buffer, "out", is_output=True)
        arrays.device(device)
        arrays.check_overlap()
        with arrays.queue_uncaptured(
            device, stream, "new weights", "Pack them before the capture."
        ) as queued:
            values = {name: read_finite(name, each, device, queued).ravel() for name, each in numbers.items()}
            if "input_scale" in values:
                usable_scales("input_scale", values["input_scale"])
            views: list[Any] = [layer.weights.global_scale, *layer.optional_parts.values()]
            writes = list(zip(views, values.values(), strict=True))
            with filling(buffer, self._weight_bytes, writes, device, queued) as memory:
                operands = Arrays()
                operands.add(memory, "the layer")
                source = w._add_to(operands, "w")._replace(global_scale=1.0)
                launch(Call(operands, device, plan_conversion, (source, layer.weights)), queued)
        return out

    def unpack(self, packed: Any, *, stream: Any = None) -> dict[str, Any]:
        """Return the arguments of `pack` that give these weights, on the host and with row scales."""
        copy, w = copy_to_host(self._buffer(packed, "packed"), self._device, stream), self._layer.weights
        data, scales, global_scale = (part_of(copy, view).copy() for view in w[2:])
        arguments = {name: part_of(copy, view).copy() for name, view in self._layer.optional_parts.items()}
        return {"w": from_prepared(w.layout, w.shape, data, scales, global_scale), **arguments}

    def scratch_bytes(self, tokens: int) -> int:
        """Return the scratch of a call on contiguous arrays with this many rows. Fewer may need more."""
        return _scratch_bytes(self, bucket_of(whole_number(tokens, "tokens", 0, LARGEST_SIZE)))

    def warm_up(self, dtype: Any) -> None:
        """Compile, load and check every kernel that a call on a contiguous `x` of this dtype could need."""
        device = self._device
        with device.queue(None) as stream:
            for plan, is_checked in plans_of_every_build(self._layer, half_type(dtype), device.facts):
                for each in plan.launches:
                    device.load(each.variant)
                if is_checked:
                    check_on_first_use(plan, device, stream)


def _read_weights(w: Any, bias: Any, input_scale: Any) -> tuple[Arrays, dict[str, Array | float]]:
    """Check shapes and types. Return all the arrays, and the float parts in their order in the buffer."""
    if not isinstance(w, Weights):
        raise TypeError(
            f"w is a {type(w).__name__}; weights must be an NVFP4Tensor. Use quantize(), or wrap packed data "
            "and scales in NVFP4Tensor."
        )
    if len(w.shape) != 2 or 0 in w.shape:
        raise ValueError(f"w has shape {w.shape}; it must be [N, K], neither of them zero. Pass one matrix.")
    numbers = {"w.global_scale": w._global_scale}
    if bias is not None:
        numbers["bias"] = array = float_array(bias, "bias")
        if array.shape != w.shape[:1]:
            raise ValueError(
                f"bias has shape {array.shape}; it must be {w.shape[:1]}, one value for each row of w. "
                "Reshape it."
            )
    if input_scale is not None:
        numbers["input_scale"] = factor(input_scale, "input_scale")
    arrays = Arrays()
    w._add_to(arrays, "w")
    for name, value in numbers.items():
        if isinstance(value, Array):
            check_float_type(name, value)
            if name != "bias":
                check_per_expert(name, value.shape, None)
            arrays.add(value, name)
    return arrays, numbers


def _read_call(x: Any, out: Any, scratch: Any, packed: Any, layer: FunctionalLinear) -> Call:
    arrays, x, out = Arrays(), as_array(x, "x"), as_array(out, "out")
    arrays.add(layer._buffer(packed, "packed"), "the layer")
    rows = arrays.add(joined_rows(x, "x"), "x")
    if out.shape != (shape := (*x.shape[:-1], layer.shape[0])):
        raise ValueError(f"out has shape {out.shape}; the product is {shape}. Pass that shape.")
    results = arrays.add(joined_rows(out, "out"), "out", is_output=True)
    add_scratch(arrays, scratch)
    device = arrays.device(layer._device)
    return Call(arrays, device, plan_dense_layer, (layer._layer, rows, results, device.facts))


@functools.lru_cache(maxsize=4096)
def _scratch_bytes(layer: FunctionalLinear, bucket: int) -> int:
    return plan_contiguous(layer._layer, "float16", bucket, layer._device.facts).scratch_bytes
