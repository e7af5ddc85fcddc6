"""The rows that W4A4 gives its GEMMs are the host quantizer's, value for value.

A layer's result cannot show that: its bound allows for a hidden value that rounds the other way.
"""

from dataclasses import replace

import numpy as np
import pytest
from moe.layers import device_at, each_device
from quantize.samples import TIES, any_bits

import nvfp4_gemm as nv
from nvfp4_gemm import formats
from nvfp4_gemm.execution.launch import launch
from nvfp4_gemm.execution.operands import Arrays
from nvfp4_gemm.execution.plan_cache import Call
from nvfp4_gemm.kernels.moe.passes import Passes
from nvfp4_gemm.planning.launch_plan import PlanBuilder
from nvfp4_gemm.planning.problem import Quantized
from nvfp4_gemm.planning.views import dense_view
from nvfp4_gemm.runtime.arrays import as_array, numpy_dtype

pytestmark = [
    each_device,
    pytest.mark.parametrize("dtype", ["float16", "bfloat16"]),
    pytest.mark.parametrize("is_hidden", [False, True], ids=["tokens", "hidden rows"]),
    pytest.mark.parametrize("packs", [False, True], ids=["float16", "packed"]),
]

TOP_K = 4


def quantized_on(device, x, scales, is_hidden, packs):
    """Return the codes and scales, or the values. Row r is of token r // TOP_K, and is expert r's one row."""
    rows, k = len(scales), x.shape[1]
    outputs = [np.full((rows, k), np.nan, np.float16)]
    if packs:
        outputs = [np.full((rows, width), 0xFF, np.uint8) for width in (k // 2, k // 16)]
    inputs = (
        x.repeat(TOP_K, 0) if is_hidden else x,
        np.arange(rows, dtype=np.int32).reshape(-1, TOP_K),
        scales,
    )
    arrays, builder = Arrays(), PlanBuilder()
    source, ids, global_scales = (arrays.add(as_array(array, "input"), "input") for array in inputs)
    views = [arrays.add(as_array(array, "out"), "out", is_output=True) for array in outputs]
    destination = Quantized((rows, k), "rows", *views, global_scales) if packs else views[0]

    # On one SM, a warp takes all the slots of a token, and so quantizes one block with several scales.
    passes = Passes(ids, range(rows), replace(device.facts, sm_count=1), builder)
    passes.sort(builder.scratch(16), 16, None)
    if is_hidden:
        # That pass reads the sort's offsets ahead of its wait, so as in a layer another kernel comes between.
        passes.gather(source, dense_view(builder.scratch(2 * rows * k), source.dtype, 2, (rows, k)), None)
    passes.quantize(source, destination, global_scales, None, None, is_hidden)
    launch(Call(arrays, device, builder.finish, ()), None)
    return outputs


def assert_like_the_hosts(x, scales, place, is_hidden, packs):
    found = quantized_on(device_at(place), x, scales, is_hidden, packs)
    q = nv.quantize(x.repeat(TOP_K, 0)[:, None], global_scale=scales)
    expected = [q.data, q.scales]
    if not packs:
        expected = [nv.dequantize(nv.NVFP4Tensor(q.data, q.scales, scale_layout="rows"))]
    for ours, hosts in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, hosts[:, 0])


@pytest.mark.slow
def test_any_bits_with_any_global_scale(packs, is_hidden, dtype, place):
    """Most blocks saturate or vanish, and a token's experts may share a scale."""
    random = np.random.default_rng(0)
    low, high = (-30, 10) if dtype == "float16" else (-126, 117)
    scales = np.exp2(random.uniform(low, high, 24 * TOP_K)).astype(np.float32)
    scales[1::8], scales[2], scales[3] = scales[::8], 2.0**-126, 2.0**117
    assert_like_the_hosts(any_bits(24, 1056, dtype), scales, place, is_hidden, packs)


@pytest.mark.slow
def test_ties_and_the_quotients_beside_them(packs, is_hidden, dtype, place):
    """The values have too few bits to lie just beside a tie, so the global scale moves instead."""
    block_scales = formats.decode_e4m3(np.arange(1, 127, dtype=np.uint8))[:, None]
    x = (block_scales * np.float32([*TIES, 6, *-TIES, -6])).reshape(1, -1).repeat(8, 0)
    x = x * np.float32([1, 1, 3, 3, 5, 5, 7, 7])[:, None]
    steps = np.int32([0, -1, 1, 2, -2, 0, 3, -3])
    scales = (np.float32([1, 3, 5, 7])[:, None].view(np.int32) + steps).view(np.float32).ravel()
    assert_like_the_hosts(x.astype(numpy_dtype(dtype)), scales, place, is_hidden, packs)


def test_quotients_past_six(packs, is_hidden, dtype, place):
    """The largest block scale and the subnormal ones leave them. From 7 on they would round to 8."""
    peaks = np.arange(5.5, 18, 0.125, dtype=np.float32)[:, None] * np.linspace(-1, 1, 16, dtype=np.float32)
    x = np.stack([scale * peaks for scale in (448, 2.0**-9, 2.0**-8)]).reshape(3, -1)
    scales = np.float32([1, 1.03, 0.97, 0.5] * 3)
    assert_like_the_hosts(x.astype(numpy_dtype(dtype)), scales, place, is_hidden, packs)
