"""`torch._grouped_mm`, with both operands decoded to bfloat16 beforehand."""

import functools
from collections.abc import Sequence

import torch

from nvfp4_gemm.benchmark.contender import Contender, Entry
from nvfp4_gemm.benchmark.operands import activation_pattern, weight_pattern
from nvfp4_gemm.benchmark.peers.torch_bridge import (
    as_tensor,
    capture_with_torch,
    on_current_stream,
    queued,
    to_numpy,
)
from nvfp4_gemm.benchmark.shapes import Shape
from nvfp4_gemm.runtime.device import DeviceFacts

VERSION = str(torch.__version__)


def warm_up(shapes: Sequence[Shape], facts: DeviceFacts) -> None:
    """Its kernels are compiled already, but a build without CUDA should fail once and not on every shape."""
    torch.cuda.init()


def entries(shape: Shape, sets: int, facts: DeviceFacts) -> list[Entry]:
    return [Entry("torch._grouped_mm (bfloat16 weights)", False, functools.partial(_set_up, shape, sets))]


def _set_up(shape: Shape, sets: int) -> Contender:
    results: dict[int, torch.Tensor] = {}  # kept, so that outputs rotate as the inputs do

    def multiply(index: int, a: torch.Tensor, b: torch.Tensor) -> None:
        results[index] = torch._grouped_mm(a, b, offs=ends)

    calls = []
    with on_current_stream():
        ends = torch.tensor(shape.offsets[1:], dtype=torch.int32, device="cuda")
        for index in range(sets):
            a = as_tensor(activation_pattern().decoded("bfloat16", sum(shape.tokens), shape.k))
            b = as_tensor(weight_pattern().decoded("bfloat16", shape.groups, shape.rows, shape.k))
            calls.append(queued(functools.partial(multiply, index, a, b.transpose(1, 2))))
    moved_bytes = shape.moved_bytes("bfloat16", "bfloat16")
    return Contender(calls, lambda: to_numpy(results[sets - 1]), moved_bytes, capture_with_torch)
