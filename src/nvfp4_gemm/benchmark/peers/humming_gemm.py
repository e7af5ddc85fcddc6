"""Humming's grouped GEMM on NVFP4 weights, with activations decoded to float16 beforehand."""

import functools
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import humming
import torch
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from nvfp4_gemm.benchmark.contender import Contender, Entry
from nvfp4_gemm.benchmark.memory import poisoned
from nvfp4_gemm.benchmark.operands import activation_pattern, weight_pattern
from nvfp4_gemm.benchmark.peers import humming_tuning
from nvfp4_gemm.benchmark.peers.torch_bridge import (
    as_tensor,
    capture_with_torch,
    on_current_stream,
    queued,
    to_numpy,
)
from nvfp4_gemm.benchmark.shapes import Shape
from nvfp4_gemm.runtime.device import DeviceFacts

VERSION = str(humming.__version__)

_WEIGHTS = {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
_GEMM_TYPE = "grouped_contiguous"
_COMPUTE = json.dumps({"gemm_type": _GEMM_TYPE})


def warm_up(shapes: Sequence[Shape], facts: DeviceFacts) -> None:
    """Compile side by side. A kernel that fails here fails again, and is reported, when it is set up."""
    gpu = torch.cuda.current_device()
    with ThreadPoolExecutor() as pool:
        for shape in shapes:
            layer = _new_layer(shape)
            for choice in _choices(shape, facts):
                config, tuning = layer.humming_config.to_str(), _tuning(layer, shape, choice)
                pool.submit(functools.partial(HummingKernel.prepare_kernels, config, _COMPUTE, tuning, gpu))


def entries(shape: Shape, sets: int, facts: DeviceFacts) -> list[Entry]:
    @functools.cache
    def shared_layers() -> list[HummingLayer]:
        return [_new_layer(shape) for _ in range(sets)]

    def set_up(choice: str) -> Contender:
        tokens = sum(shape.tokens)
        calls = []
        with on_current_stream():
            offsets = torch.tensor(shape.offsets, dtype=torch.int32, device="cuda")
            tuning = _tuning(shared_layers()[0], shape, choice)
            keywords = {"expert_layout": offsets, "compute_config": _COMPUTE, "tuning_config": tuning}
            for layer in shared_layers():
                a = as_tensor(activation_pattern().decoded("float16", tokens, shape.k))
                out = as_tensor(poisoned((tokens, shape.rows), "float16"))
                calls.append(queued(functools.partial(layer, a, outputs=out, **keywords)))
        return Contender(calls, lambda: to_numpy(out), shape.moved_bytes("float16"), capture_with_torch)

    return [
        Entry(f"Humming, {choice} (float16)", False, functools.partial(set_up, choice))
        for choice in _choices(shape, facts)
    ]


def _choices(shape: Shape, facts: DeviceFacts) -> tuple[str, ...]:
    is_tuned = facts.architecture == humming_tuning.ARCHITECTURE and shape.name in humming_tuning.TUNED
    return ("tuned", "default") if is_tuned else ("default",)


def _tuning(layer: HummingLayer, shape: Shape, choice: str) -> str:
    if choice == "tuned":
        return json.dumps(humming_tuning.TUNED[shape.name])
    # Left to itself, Humming makes the same choice, but first compiles those for all other token counts.
    return json.dumps(get_heuristics_config(layer.humming_config, sum(shape.tokens), gemm_type=_GEMM_TYPE))


def _new_layer(shape: Shape) -> HummingLayer:
    with on_current_stream():
        with torch.device("cuda"):
            layer = HummingLayer(
                shape.rows, shape.k, dict(_WEIGHTS), num_experts=shape.groups, torch_dtype=torch.float16
            )
        data, scales = map(as_tensor, weight_pattern().packed(shape.groups, shape.rows, shape.k))
        layer.load_from_tensors(
            {
                "weight": data.view(torch.int32),
                "weight_scale": scales.view(torch.float8_e4m3fn),
                "weight_scale_2": torch.ones_like(layer.weight_scale_2),
            }
        )
        layer.transform()
    return layer
