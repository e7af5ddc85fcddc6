"""A MoE layer of Humming's indexed GEMMs, with Triton kernels for the activation and the weighted sum."""

import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cupy
import numpy as np
import torch
import triton
import triton.language as tl
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from numpy.typing import NDArray

from nvfp4_gemm.benchmark.contenders import LayerContender
from nvfp4_gemm.benchmark.moe_problems import projections
from nvfp4_gemm.benchmark.peer_humming import Kernel, compile_all, default_kernel, filled_layer, layer_config
from nvfp4_gemm.benchmark.peer_torch import as_tensor, capture_with_torch, on_current_stream, queued
from nvfp4_gemm.benchmark.timing import Work
from nvfp4_gemm.checking.models import Model

# Each of a program's 128 threads then moves 16 bytes at a time.
_BLOCK = 1024


def layers(
    token_counts: Mapping[Model, Sequence[int]], half_types: Iterable[str]
) -> dict[tuple[Model, str], LayerContender]:
    """Compile for these token counts, and return the layer of each model in each type."""
    cases = list(itertools.product(token_counts, half_types))
    compile_all(
        functools.partial(_kernel, model, dtype, gemm, tokens)
        for model, dtype in cases
        for gemm, tokens in itertools.product(model.gemms(), token_counts[model])
    )
    return {
        case: LayerContender(
            functools.partial(_new_layer, *case), functools.partial(_new_call, *case), capture_with_torch
        )
        for case in cases
    }


def _kernel(model: Model, dtype: str, gemm: str, tokens: int) -> Kernel:
    config = layer_config(model.experts, *model.gemms()[gemm], dtype)
    return default_kernel(config, "indexed", tokens * model.top_k)


def _new_layer(model: Model, dtype: str) -> tuple[HummingLayer, HummingLayer]:
    gate, up, down = projections(model)
    packed = [each.pattern.packed(model.experts, each.rows, each.k) for each in (gate, up, down)]
    # Gate and up must share a global scale. The layer is linear in up, so down's makes up the difference.
    down_scale = down.global_scale * up.global_scale / gate.global_scale
    return filled_layer(packed[:2], dtype, gate.global_scale), filled_layer(packed[2:], dtype, down_scale)


def _new_call(
    model: Model,
    dtype: str,
    layer: tuple[HummingLayer, HummingLayer],
    x: cupy.ndarray,
    ids: NDArray[np.int32],
    weights: NDArray[np.float32],
    out: cupy.ndarray,
) -> Work:
    def sorted_for(gemm: str) -> dict[str, Any]:
        """The rows of each expert are padded to the height of this kernel's tiles."""
        kernel = _kernel(model, dtype, gemm, len(ids))
        height = json.loads(kernel.tuning)["block_shape"][0]
        tensors = generate_moe_tensors(torch.from_numpy(ids), model.experts, "indexed", height)[2:]
        names = "sorted_ids", "expert_ids", "num_tokens_padded"
        return kernel.keywords | {name: tensor.cuda() for name, tensor in zip(names, tensors, strict=True)}

    with on_current_stream():
        first = functools.partial(layer[0], as_tensor(x), top_k=model.top_k, **sorted_for("up"))
        second = functools.partial(layer[1], top_k=1, **sorted_for("down"))
        factors, result = torch.from_numpy(weights).cuda(), as_tensor(out)

    activate = _silu_times_up[(triton.cdiv(ids.size * model.expert_width, _BLOCK),)]
    add_up = _weighted_sum[len(ids), triton.cdiv(model.hidden_size, _BLOCK)]

    def call() -> None:
        # In a graph, torch gives every call the same memory for these, as a server's workspace would.
        gate_and_up = first()
        hidden = gate_and_up.new_empty(ids.size, model.expert_width)
        activate(gate_and_up, hidden, hidden.numel(), model.expert_width, _BLOCK)
        add_up(second(hidden), factors, result, model.top_k, model.hidden_size, _BLOCK)

    return queued(call)


@triton.jit
def _silu_times_up(
    gate_and_up: tl.tensor, out: tl.tensor, size: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    source = gate_and_up + index // width * (2 * width) + index % width
    gate = tl.load(source, index < size).to(tl.float32)
    up = tl.load(source + width, index < size).to(tl.float32)
    tl.store(out + index, gate * tl.sigmoid(gate) * up, index < size)


@triton.jit
def _weighted_sum(
    results: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    top_k: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for choice in tl.static_range(top_k):
        row = token * top_k + choice
        result = tl.load(results + row * width + columns, columns < width)
        total += tl.load(weights + row) * result.to(tl.float32)
    tl.store(out + token * width + columns, total, columns < width)
