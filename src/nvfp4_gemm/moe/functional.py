"""The expert layer without state: its weights, and if wanted its scratch, are the caller's memory."""

import functools
import itertools
from typing import Any

import numpy as np

from nvfp4_gemm.execution.arguments import add_scratch, float_array, numbers_of, whole_number
from nvfp4_gemm.execution.first_use import check_on_first_use
from nvfp4_gemm.execution.launch import read_and_launch
from nvfp4_gemm.execution.operands import Arrays, copy_to_host
from nvfp4_gemm.execution.packed import Functional, half_type
from nvfp4_gemm.execution.plan_cache import Call
from nvfp4_gemm.kernels.dispatch import default_kernels, forced_builds
from nvfp4_gemm.kernels.moe.plan import ID_TYPES, Layer, LayerCall, plan_layer
from nvfp4_gemm.kernels.moe.weights import WEIGHT_SLOT
from nvfp4_gemm.moe.weights import GivenWeights, unpacked, weight_names
from nvfp4_gemm.planning.buckets import bucket_before, bucket_of
from nvfp4_gemm.planning.launch_plan import LaunchPlan
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.planning.views import Address, dense_view
from nvfp4_gemm.runtime.arrays import Array, as_array, converted
from nvfp4_gemm.runtime.device import Device, DeviceFacts
from nvfp4_gemm.tensor import Weights

# A few pairs have kernels of their own.
_WARM_UP_TOKENS = 1, 64


class FunctionalMoE(Functional):
    """What a `MoE` computes, without its weights. It is for frameworks that must own all device memory.

    Only `MoE.functional` makes one. The weights are a buffer of `weight_bytes` in a private layout, which is
    not for storing. Layers of the same shapes, options and device have equal functionals.
    """

    def __init__(self, layer: Layer, total_experts: int, weight_bytes: int, device: Device) -> None:
        super().__init__(weight_bytes, device, layer, total_experts)
        self._layer, self._total_experts = layer, total_experts

    @property
    def weight_names(self) -> tuple[str, ...]:
        """The arguments of `pack` that this layer has, such as "up" and "down_bias"."""
        return weight_names(self._layer.up, self._layer.down)

    def __call__(
        self,
        packed: Any,
        x: Any,
        expert_ids: Any,
        expert_weights: Any,
        *,
        out: Any = None,
        stream: Any = None,
        scratch: Any = None,
    ) -> Any:
        """Do what `MoE.__call__` does, with the weights in `packed`. To be captured, it needs `out`."""
        arguments = x, expert_ids, expert_weights, out, scratch, packed, self
        results = read_and_launch(read_call, arguments, stream, token_arguments=4)
        return results[0] if out is None else out

    def pack(
        self,
        gate: Weights | None,
        up: Weights,
        down: Weights,
        *,
        out: Any,
        input_scale: Any = None,
        hidden_scale: Any = None,
        gate_bias: Any = None,
        up_bias: Any = None,
        down_bias: Any = None,
        stream: Any = None,
    ) -> Any:
        """Write other weights into the buffer `out`, wait for that, and return it.

        The arguments are those of `MoE`, and must have the shapes, biases and scales that the layer had.
        """
        device = self._device
        given = GivenWeights(
            {"gate": gate, "up": up, "down": down},
            {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias},
            {"input_scale": input_scale, "hidden_scale": hidden_scale},
        )
        given.check_fits(self._layer.up, self._layer.down, device.facts)
        given.copy_to(self._buffer(out, "out"), given.device(device), stream)
        return out

    def unpack(self, packed: Any, *, stream: Any = None) -> dict[str, Any]:
        """Return the arguments of `pack` that give these weights, on the host and with row scales."""
        buffer = self._buffer(packed, "packed")
        return unpacked(copy_to_host(buffer, self._device, stream), self._layer.up, self._layer.down)

    def scratch_bytes(self, tokens: int, top_k: int) -> int:
        """Return the scratch that serves calls on contiguous arrays with up to this many tokens."""
        tokens = whole_number(tokens, "tokens", 0, LARGEST_SIZE)
        top_k = whole_number(top_k, "top_k", 0, LARGEST_SIZE)
        return _scratch_bytes(self._layer, bucket_of(tokens), top_k, self._device.facts)

    def warm_up(self, dtype: Any) -> None:
        """Compile, load and check every kernel that a call on `x` of this dtype could need."""
        layer, device, name = self._layer, self._device, half_type(dtype)
        activation_type = "nvfp4" if layer.quantizes else name
        with device.queue(None) as stream:
            defaults = default_kernels(device.facts, activation_type, layer.precision)
            for kernel in [layer.kernel] if layer.kernel else defaults:
                for build, tokens in itertools.product(forced_builds(kernel), _WARM_UP_TOKENS):
                    plan = _dense_plan(layer._replace(kernel=build), name, tokens, 1, device.facts)
                    for launch in plan.launches:
                        device.load(launch.variant)
                plan = _dense_plan(layer._replace(kernel=kernel), name, 1, 1, device.facts)
                check_on_first_use(plan, device, stream)


def read_call(
    x: Any, expert_ids: Any, expert_weights: Any, out: Any, scratch: Any, packed: Any, layer: FunctionalMoE
) -> Call:
    device, arrays, tokens = layer._device, Arrays(), as_array(x, "x")
    arrays.add(layer._buffer(packed, "packed"), "the layer")
    views = [
        arrays.add(tokens, "x"),
        arrays.add(_checked_ids(expert_ids, layer._total_experts), "expert_ids"),
        arrays.add(float_array(expert_weights, "expert_weights"), "expert_weights"),
    ]
    if out is None:
        is_on_host = tokens.place is None or device.gpu is None
        views.append(arrays.add_result(tokens.shape, tokens.dtype, 2, is_on_host, is_short_lived=True))
    else:
        views.append(arrays.add(as_array(out, "out"), "out", is_output=True))
    add_scratch(arrays, scratch)
    return Call(arrays, arrays.device(device), plan_layer, (layer._layer, LayerCall(*views), device.facts))


def _checked_ids(expert_ids: Any, total_experts: int) -> Array:
    """Only ids on the host can be looked at. They may have any integer type."""
    ids = numbers_of(expert_ids, "expert_ids")
    if ids.place is not None or not ids.dtype.startswith(("int", "uint")):
        return ids
    values = ids.on_host().view(ids.dtype)
    if len(wrong := np.argwhere((values < -1) | (values >= total_experts))):
        index = wrong[0].tolist()
        raise ValueError(
            f"expert_ids{index} is {values[tuple(index)]}; it must be below {total_experts}, "
            "and not below -1, which is none. If other ranks hold more, give the MoE total_experts."
        )
    return ids if ids.dtype in ID_TYPES else converted(ids, "int32")


@functools.lru_cache(maxsize=1024)
def _scratch_bytes(layer: Layer, bucket: int, top_k: int, facts: DeviceFacts) -> int:
    """Fewer tokens may take another build, which needs more."""
    own = _dense_plan(layer, "float16", bucket, top_k, facts).scratch_bytes
    return max(own, _scratch_bytes(layer, bucket_before(bucket), top_k, facts)) if bucket else own


def _dense_plan(layer: Layer, dtype: str, tokens: int, top_k: int, facts: DeviceFacts) -> LaunchPlan:
    rows, choices = (dtype, 2, (tokens, layer.hidden_size)), (tokens, top_k)
    kinds = rows, ("int32", 4, choices), ("float32", 4, choices), rows
    views = [dense_view(Address(slot, 0), *kind) for slot, kind in enumerate(kinds, WEIGHT_SLOT + 1)]
    return plan_layer(layer, LayerCall(*views), facts)
