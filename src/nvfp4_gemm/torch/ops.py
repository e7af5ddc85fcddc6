"""The custom ops. torch.compile treats each as one node, and all their memory is torch's."""

import functools
import math
import threading
from typing import Any

import torch

from nvfp4_gemm import FunctionalLinear, FunctionalMoE

_ALIGNMENT = 16
_LARGEST_SIZE_STEP = 512 << 20

# An op takes only tensors and plain values, so it names its layer by a position here. Layers of one shape
# have one position, and therefore share their compiled code.
LAYERS: list[Any] = []
_registering = threading.Lock()


def register(layer: FunctionalLinear | FunctionalMoE) -> int:
    with _registering:
        if layer not in LAYERS:
            LAYERS.append(layer)
        return LAYERS.index(layer)


def needs_op(*inputs: torch.Tensor) -> bool:
    """Whether a compiler, a tracer or autograd must see the call. The op costs as much host time again."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    for tensor in inputs:
        if type(tensor) is not torch.Tensor or (tensor.requires_grad and torch.is_grad_enabled()):
            return True
    return False


def run_experts(
    x: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor, packed: torch.Tensor, layer: int
) -> torch.Tensor:
    functional = LAYERS[layer]
    tokens, ids, weights = _matrix(x), _matrix(expert_ids), _matrix(expert_weights)
    scratch = _scratch(x, layer, _experts_scratch_bytes(layer, ids.shape), "the experts run")
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    functional(
        packed, tokens, ids, weights, out=out if x.dim() == 2 else out.view(tokens.shape), scratch=scratch
    )
    return out


# Compiled code is cached between processes, whose `LAYERS` differ. So the result's width is an argument.
def run_linear(x: torch.Tensor, packed: torch.Tensor, layer: int, out_features: int) -> torch.Tensor:
    out_shape, scratch_bytes = _linear_sizes(layer, x.shape, out_features)
    scratch = _scratch(x, layer, scratch_bytes, "the layer runs")
    return LAYERS[layer](packed, _aligned(x), out=x.new_empty(*out_shape), scratch=scratch)


experts = torch.library.custom_op("nvfp4_gemm::experts", run_experts, mutates_args=())
linear = torch.library.custom_op("nvfp4_gemm::linear", run_linear, mutates_args=())


@linear.register_fake
def _linear_shape(x: torch.Tensor, packed: torch.Tensor, layer: int, out_features: int) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], out_features)


@experts.register_fake
def _experts_shape(
    x: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor, packed: torch.Tensor, layer: int
) -> torch.Tensor:
    return x.new_empty(x.shape)


# Eager decoding waits for the host, so what follows from a call's shapes is worked out only once.
@functools.lru_cache(maxsize=4096)
def _linear_sizes(layer: int, x_shape: torch.Size, out_features: int) -> tuple[tuple[int, ...], int]:
    leading = x_shape[:-1]
    return (*leading, out_features), _size_class(LAYERS[layer].scratch_bytes(math.prod(leading)))


@functools.lru_cache(maxsize=4096)
def _experts_scratch_bytes(layer: int, ids_shape: torch.Size) -> int:
    return _size_class(LAYERS[layer].scratch_bytes(*ids_shape))


def _scratch(x: torch.Tensor, layer: int, nbytes: int, what_runs: str) -> torch.Tensor | None:
    if x.is_cuda:
        return x.new_empty(nbytes, dtype=torch.uint8) if nbytes else None
    if (gpu := LAYERS[layer].gpu) is not None:
        raise ValueError(f"x is on {x.device}, but {what_runs} on cuda:{gpu}. Move it there.")
    return None


def _matrix(tensor: torch.Tensor) -> torch.Tensor:
    return _aligned(tensor if tensor.dim() == 2 else torch.atleast_2d(tensor).flatten(0, -2))


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Return contiguous, aligned rows, for which `scratch_bytes` is enough."""
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _size_class(nbytes: int) -> int:
    """A graph pool keeps a block of each size that was the largest so far, so scratch comes in few sizes."""
    return min(1 << max(nbytes - 1, 0).bit_length(), nbytes + -nbytes % _LARGEST_SIZE_STEP)


# torch.compile traces the backward pass while it compiles the forward one. So the refusal is an op, which
# raises only if a backward pass really runs.
@torch.library.custom_op("nvfp4_gemm::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise RuntimeError(
        "nvfp4_gemm's modules are for inference, and have no backward pass. Run them under torch.no_grad(), "
        "or detach their inputs to train only what follows them."
    )


@_refuse_gradient.register_fake
def _gradient_shape(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.kinds = [(each.shape, each.dtype) if isinstance(each, torch.Tensor) else None for each in inputs]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    wanted = zip(ctx.kinds, ctx.needs_input_grad, strict=True)
    return tuple(_refuse_gradient(gradient, *kind) if is_wanted else None for kind, is_wanted in wanted)


experts.register_autograd(_backward, setup_context=_remember_inputs)
linear.register_autograd(_backward, setup_context=_remember_inputs)
