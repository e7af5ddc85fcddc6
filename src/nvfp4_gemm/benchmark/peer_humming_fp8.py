"""Humming's MXFP4 x FP8, which rounds bfloat16 activations inside the call. It has no FP8 for NVFP4."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import cupy
import ml_dtypes
import numpy as np
import torch
from humming.config import LayerConfig
from humming.layer import HummingLayer
from humming.transform import prepare_layer_config
from numpy.typing import NDArray

from nvfp4_gemm import reference
from nvfp4_gemm.benchmark import peer_humming
from nvfp4_gemm.benchmark.contenders import Contender, Entry
from nvfp4_gemm.benchmark.peer_humming import Kernel, choices, compile_all, default_kernel, wgmma_tuning
from nvfp4_gemm.benchmark.peer_torch import as_tensor, capture_with_torch, on_current_stream, queued
from nvfp4_gemm.benchmark.problems import (
    Expected,
    Shape,
    ValuePattern,
    activation_pattern,
    poisoned,
    weight_pattern,
)
from nvfp4_gemm.benchmark.timing import Work
from nvfp4_gemm.runtime.device import DeviceFacts

VERSION = peer_humming.VERSION

_WEIGHTS = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
_ACTIVATIONS = {"dtype": "float8e4m3"}
# A block's scale is the power of two in the NVFP4 scale of its first half.
_EXPONENT_SHIFT, _EXPONENT_OFFSET = 3, 127 - 7


def warm_up(shapes: Sequence[Shape], facts: DeviceFacts) -> None:
    compile_all(
        functools.partial(_kernel, shape, each) for shape in shapes for each in choices(shape, facts, TUNED)
    )


def entries(shape: Shape, sets: int, facts: DeviceFacts) -> list[Entry]:
    @functools.cache
    def shared_layers() -> list[HummingLayer]:
        return [new_layer(shape) for _ in range(sets)]

    def set_up(choice: str) -> Contender:
        kernel = _kernel(shape, choice)
        calls, outputs = zip(*(new_call(shape, layer, kernel) for layer in shared_layers()), strict=True)
        saved_bytes = shape.groups * shape.rows * shape.k // 32  # by half as many scales
        details = outputs[-1].get, shape.moved_bytes("bfloat16") - saved_bytes, capture_with_torch
        return Contender(calls, *details, expected=expected_product(shape))

    return [
        Entry(f"Humming, {choice} (MXFP4 x FP8)", False, functools.partial(set_up, choice))
        for choice in choices(shape, facts, TUNED)
    ]


def new_layer(shape: Shape) -> HummingLayer:
    data, scales = weight_pattern().packed(shape.groups, shape.rows, shape.k)
    with on_current_stream():
        exponents = (as_tensor(scales)[..., ::2] >> _EXPONENT_SHIFT) + _EXPONENT_OFFSET
        layer = _empty_layer(shape, "cuda")
        layer.load_from_tensors(
            {
                "weight": as_tensor(data).view(torch.int32),
                "weight_scale": exponents.contiguous().view(torch.float8_e8m0fnu),
            }
        )
        layer.transform()
    return layer


def new_call(shape: Shape, layer: HummingLayer, kernel: Kernel) -> tuple[Work, cupy.ndarray]:
    out = poisoned((shape.buffer_rows, shape.rows), "bfloat16")
    with on_current_stream():
        call = functools.partial(
            layer,
            as_tensor(_activations().decoded("bfloat16", shape.buffer_rows, shape.k)),
            outputs=as_tensor(out),
            expert_layout=torch.tensor(shape.layout, dtype=torch.int32, device="cuda"),
            use_pdl=json.loads(kernel.tuning).get("use_pdl"),  # its rounding pass does as its GEMM does
            **kernel.keywords,
        )
    return queued(call), out


def expected_product(shape: Shape) -> Expected:
    def weights(group: int, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        data, scales = weight_pattern().packed_rows(group * shape.rows + rows, shape.k)
        return reference.decode(
            data, (scales[:, ::2] >> _EXPONENT_SHIFT << _EXPONENT_SHIFT).repeat(2, axis=1)
        )

    offsets = shape.offsets
    return Expected(
        shape, lambda group, tokens: _activations().rows(offsets[group] + tokens, shape.k), weights, "fp8"
    )


def untuned_kernel(shape: Shape) -> Kernel:
    return default_kernel(_layer_config(shape), "grouped_contiguous", shape.buffer_rows)


def _kernel(shape: Shape, choice: str) -> Kernel:
    kernel = untuned_kernel(shape)
    return kernel._replace(tuning=json.dumps(TUNED[shape.name])) if choice == "tuned" else kernel


@functools.cache
def _activations() -> ValuePattern:
    """Humming scales a row's largest value to 448. From 7, that leaves E4M3 values as they are."""
    return activation_pattern().mapped(
        lambda values: np.clip(values, -7, 7).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)
    )


@functools.cache
def _layer_config(shape: Shape) -> LayerConfig:
    layer = _empty_layer(shape, "meta")
    schemas = layer.weight_schema, layer.input_schema
    return prepare_layer_config(
        shape.rows, shape.k, *schemas, num_experts=shape.groups, torch_dtype=torch.bfloat16
    )


def _empty_layer(shape: Shape, device: str) -> HummingLayer:
    with torch.device(device):
        return HummingLayer(
            shape.rows,
            shape.k,
            weight_config=dict(_WEIGHTS),
            input_config=dict(_ACTIVATIONS),
            num_experts=shape.groups,
            torch_dtype=torch.bfloat16,
        )


def _wgmma(block_m: int, block_n: int, warp_rows: int, **options: Any) -> dict[str, Any]:
    return wgmma_tuning((block_m, block_n, 128), warp_rows, 128, use_pdl=True) | options


_UNROLLED = {"consumer_stage_unroll": 4, "smem_reuse_mode": "all_stages"}
_KEEPS_WEIGHTS = {"evict_weights_first": False, "multi_cast_size_a": 1}

# The fastest configurations that a search found for Humming 0.1.21 on an H100. For decode and small, none
# was faster than its default.
TUNED = {
    "A": _wgmma(128, 256, 32, **_UNROLLED, use_stream_k=True),
    "B": _wgmma(168, 128, 16, **_KEEPS_WEIGHTS),
    "C": _wgmma(112, 128, 16, **_KEEPS_WEIGHTS, producer_stage_unroll=2, raster_group_m=16),
    "D": _wgmma(128, 128, 16, **_KEEPS_WEIGHTS, producer_stage_unroll=2, use_pdl=False),
    "prefill": _wgmma(256, 128, 16, **_UNROLLED, wgmma_split_issue_wait=False),
}
