"""Humming's GEMMs on NVFP4 weights, with activations decoded to 16 bits beforehand."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import cupy
import humming
import torch
from humming.config import LayerConfig
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.transform import prepare_layer_config
from humming.tune import get_heuristics_config

from nvfp4_gemm.benchmark.contenders import Contender, DensePeer, Entry, StackedGemm
from nvfp4_gemm.benchmark.peer_torch import as_tensor, capture_with_torch, on_current_stream, queued
from nvfp4_gemm.benchmark.problems import Shape, activation_pattern, poisoned, weight_pattern
from nvfp4_gemm.benchmark.timing import Work, rotated_sets
from nvfp4_gemm.formats import BLOCK_VALUES
from nvfp4_gemm.runtime.device import DeviceFacts

VERSION = str(humming.__version__)

_WEIGHTS = {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}

_TUNED_ARCHITECTURE = "sm_90a"


class Kernel(NamedTuple):
    """The three configurations, as JSON, that choose one of Humming's kernels."""

    layer: str
    compute: str
    tuning: str

    @property
    def keywords(self) -> dict[str, str]:
        return {"compute_config": self.compute, "tuning_config": self.tuning}


def default_kernel(config: LayerConfig, gemm_type: str, tokens: int) -> Kernel:
    """Left to itself, Humming makes the same choice, but first compiles those for all other token counts."""
    tuning = get_heuristics_config(config, tokens, gemm_type=gemm_type)
    return Kernel(config.to_str(), json.dumps({"gemm_type": gemm_type}), json.dumps(tuning))


def compile_all(choosers: Iterable[Callable[[], Kernel]]) -> None:
    """Compile side by side. A kernel that fails here fails again, and is reported, when it is set up."""
    gpu = torch.cuda.current_device()
    submitted = set()
    with ThreadPoolExecutor() as pool:
        for choose in choosers:
            with contextlib.suppress(Exception):
                if (kernel := choose()) not in submitted:
                    submitted.add(kernel)
                    pool.submit(functools.partial(HummingKernel.prepare_kernels, *kernel, gpu))
        _new_layer(Shape("", (1, 1), 256, 256))  # laying out weights takes a kernel too


def warm_up(shapes: Sequence[Shape], facts: DeviceFacts) -> None:
    compile_all(
        functools.partial(_kernel, shape, each) for shape in shapes for each in choices(shape, facts, TUNED)
    )


def stacked_gemm() -> StackedGemm:
    return StackedGemm(_name("default"), False, _new_layer, _new_call, capture_with_torch)


def release_memory() -> None:
    torch.cuda.empty_cache()


def entries(shape: Shape, sets: int, facts: DeviceFacts) -> list[Entry]:
    @functools.cache
    def shared_layers() -> list[HummingLayer]:
        return [_new_layer(shape) for _ in range(sets)]

    def set_up(choice: str) -> Contender:
        calls, outputs = zip(*(_new_call(shape, layer, choice) for layer in shared_layers()), strict=True)
        return Contender(calls, outputs[-1].get, shape.moved_bytes("float16"), capture_with_torch)

    return [
        Entry(_name(choice), False, functools.partial(set_up, choice))
        for choice in choices(shape, facts, TUNED)
    ]


def dense_peer(shapes: Sequence[Shape], half_types: Sequence[str]) -> DensePeer:
    def kernel(shape: Shape, dtype: str) -> Kernel:
        return default_kernel(layer_config(None, shape.rows, shape.k, dtype), "dense", sum(shape.tokens))

    def set_up(shape: Shape, facts: DeviceFacts, dtype: str) -> Contender:
        (tokens,), keywords = shape.tokens, kernel(shape, dtype).keywords
        outs = [
            poisoned((tokens, shape.rows), dtype) for _ in range(rotated_sets(shape.input_bytes(), facts))
        ]
        with on_current_stream():
            calls = [
                functools.partial(
                    filled_layer([weight_pattern().packed(shape.rows, shape.k)], dtype),
                    as_tensor(activation_pattern().decoded(dtype, tokens, shape.k)),
                    outputs=as_tensor(out),
                    **keywords,
                )
                for out in outs
            ]
        details = outs[-1].get, shape.moved_bytes(dtype), capture_with_torch
        return Contender(list(map(queued, calls)), *details, sums_in_bfloat16=dtype == "bfloat16")

    with contextlib.suppress(Exception):  # `set_up` fails again, and reports it
        compile_all(functools.partial(kernel, *each) for each in itertools.product(shapes, half_types))
    return lambda shape, facts: [
        Entry(f"Humming ({dtype})", False, functools.partial(set_up, shape, facts, dtype))
        for dtype in half_types
    ]


def _name(choice: str) -> str:
    return f"Humming, {choice} (float16)"


def _new_call(shape: Shape, layer: HummingLayer, choice: str = "default") -> tuple[Work, cupy.ndarray]:
    tokens = shape.buffer_rows
    out = poisoned((tokens, shape.rows), "float16")
    with on_current_stream():
        call = functools.partial(
            layer,
            as_tensor(activation_pattern().decoded("float16", tokens, shape.k)),
            outputs=as_tensor(out),
            expert_layout=torch.tensor(shape.layout, dtype=torch.int32, device="cuda"),
            **_kernel(shape, choice).keywords,
        )
    return queued(call), out


def choices(shape: Shape, facts: DeviceFacts, tuned: Container[str]) -> tuple[str, ...]:
    is_tuned = facts.architecture == _TUNED_ARCHITECTURE and shape.name in tuned
    return ("tuned", "default") if is_tuned else ("default",)


def _kernel(shape: Shape, choice: str) -> Kernel:
    """Like ours, it is chosen from the buffer's rows, as only the device knows how many are live."""
    gemm_type = "grouped_masked" if shape.capacity else "grouped_contiguous"
    kernel = default_kernel(layer_config(shape.groups, shape.rows, shape.k), gemm_type, shape.buffer_rows)
    return kernel._replace(tuning=json.dumps(TUNED[shape.name])) if choice == "tuned" else kernel


@functools.cache
def layer_config(experts: int | None, rows: int, k: int, dtype: str = "float16") -> LayerConfig:
    """Return what a layer's `humming_config` will be, without making its weights."""
    layer = _empty_layer(experts, rows, k, dtype, "meta")
    return prepare_layer_config(
        rows,
        k,
        layer.weight_schema,
        layer.input_schema,
        num_experts=experts,
        torch_dtype=getattr(torch, dtype),
    )


def _empty_layer(experts: int | None, rows: int, k: int, dtype: str, device: str) -> HummingLayer:
    with torch.device(device):
        return HummingLayer(rows, k, dict(_WEIGHTS), num_experts=experts, torch_dtype=getattr(torch, dtype))


def _new_layer(shape: Shape) -> HummingLayer:
    return filled_layer([weight_pattern().packed(shape.groups, shape.rows, shape.k)], "float16")


def filled_layer(
    parts: Sequence[tuple[cupy.ndarray, cupy.ndarray]], dtype: str, global_scale: float = 1.0
) -> HummingLayer:
    """Join the rows of some data and scales. Stacks make a layer of experts, and matrices a dense one."""
    with on_current_stream():
        data = torch.cat([as_tensor(each).view(torch.int32) for each, _ in parts], dim=-2)
        scales = torch.cat([as_tensor(each) for _, each in parts], dim=-2)
        experts = len(data) if data.ndim == 3 else None
        layer = _empty_layer(experts, scales.shape[-2], BLOCK_VALUES * scales.shape[-1], dtype, "cuda")
        layer.load_from_tensors(
            {
                "weight": data,
                "weight_scale": scales.view(torch.float8_e4m3fn),
                "weight_scale_2": torch.full_like(layer.weight_scale_2, global_scale),
            }
        )
        layer.transform()
    return layer


def wgmma_tuning(
    block: tuple[int, int, int], warp_rows: int, warp_k: int = 64, **options: Any
) -> dict[str, Any]:
    """Return a warp-specialized configuration. `options` has Humming's own names."""
    return {
        "mma_type": "wgmma",
        "block_shape": block,
        "warp_shape": (block[0], warp_rows, warp_k),
        "num_stages": 4,
        "num_ctas_per_sm": 1,
        "use_warp_spec": True,
        "use_tma": True,
        "use_stream_k": False,
        "wgmma_split_issue_wait": True,
        "producer_stage_unroll": 1,
        "raster_group_m": 4,
        "smem_reuse_mode": "none",
    } | options


def _mma(block: tuple[int, int, int], warp_k: int, ctas_per_sm: int) -> dict[str, Any]:
    return {
        "mma_type": "mma",
        "block_shape": block,
        "warp_shape": (block[0], 64, warp_k),
        "num_stages": 4,
        "num_ctas_per_sm": ctas_per_sm,
        "use_warp_spec": False,
        "use_tma": False,
        "use_stream_k": False,
        "smem_reuse_mode": "all_stages",
    }


# The fastest configurations that a search found for Humming 0.1.21 on an H100, with float16 activations.
TUNED = {
    "A": wgmma_tuning((80, 512, 64), warp_rows=64, wgmma_split_issue_wait=False),
    "B": wgmma_tuning((168, 256, 64), warp_rows=32, raster_group_m=16),
    "C": wgmma_tuning((112, 128, 128), warp_rows=32, smem_reuse_mode="all_stages"),
    "D": wgmma_tuning((128, 128, 64), warp_rows=32, raster_group_m=16),
    "decode": _mma((8, 128, 64), warp_k=32, ctas_per_sm=4),
    "small": _mma((8, 256, 64), warp_k=64, ctas_per_sm=3),
    "prefill": wgmma_tuning((176, 256, 64), warp_rows=32),
}
