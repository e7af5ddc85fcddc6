"""What only a GPU can show: sizes too large to simulate, streams and graphs."""

import cupy
import numpy as np
import pytest
from quantize.samples import DTYPES, any_bits, around_ties, assert_same_bytes, assert_same_floats, normal

import nvfp4_gemm as nv

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("dtype", DTYPES)
def test_millions_of_numbers(dtype):
    x = any_bits(500, 7168, dtype)
    scales = np.exp2(np.random.default_rng(0).uniform(-126, 117, 500)).astype(np.float32)
    for keywords in ({}, {"global_scale": scales, "offsets": np.arange(501), "scale_layout": "blocked"}):
        found, expected = nv.quantize(cupy.asarray(x), **keywords), nv.quantize(x, **keywords)
        assert isinstance(found.data, cupy.ndarray)
        assert_same_bytes(found, expected)
        assert_same_floats(nv.dequantize(found, dtype=dtype).get(), nv.dequantize(expected, dtype=dtype))


def test_ties_under_the_hardest_divisors():
    """A quotient comes nearest to a rounding boundary where the divisor is close to a short fraction."""
    centres = np.linspace(1, 2, 33, dtype=np.float32).view(np.int32)
    scales = (centres[:, None] + np.arange(-1000, 1000, dtype=np.int32)).view(np.float32).reshape(-1)
    x = around_ties(scales, np.uint8([0x38]))
    assert_same_bytes(nv.quantize(cupy.asarray(x), global_scale=scales), nv.quantize(x, global_scale=scales))


def test_a_graph_follows_new_values_and_offsets():
    x, offsets = cupy.asarray(normal(300, 256)), cupy.asarray(np.int32([0, 100, 300]))
    new_x, new_offsets = normal(301, 256)[1:] / 64, np.int32([0, 7, 290])
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.runtime.deviceSynchronize()
        q = nv.quantize(x, offsets=offsets, scale_layout="blocked")
        restored = nv.dequantize(q)
        stream.begin_capture()
        try:
            with pytest.raises(ValueError, match="out="):
                nv.quantize(x)
            nv.dequantize(nv.quantize(x, offsets=offsets, out=q), out=restored)
        finally:
            graph = stream.end_capture()
        graph.launch(stream)
        x.set(new_x.astype(x.dtype)), offsets.set(new_offsets)
        cupy.get_default_memory_pool().free_all_blocks()
        graph.launch(stream)
        expected = nv.quantize(new_x.astype(x.dtype), offsets=new_offsets, scale_layout="blocked")
        assert_same_bytes(q, expected)
        assert_same_floats(restored.get(), nv.dequantize(expected))


def test_the_far_end_of_more_than_four_gib():
    rows, k = 2**19 + 3, 8192
    x, tail = cupy.empty((rows, k), "float16"), normal(3, k, dtype="float16")
    cupy.cuda.runtime.memset(x.data.ptr, 0, x.nbytes)
    x[-3:].set(tail)
    q, expected = nv.quantize(x), nv.quantize(tail)
    assert_same_bytes(
        nv.NVFP4Tensor(q.data[-3:], q.scales[-3:], q.global_scale, scale_layout="rows"), expected
    )
    assert_same_floats(nv.dequantize(q, out=x)[-3:].get(), nv.dequantize(expected, dtype="float16"))
