"""What `quantize` and `dequantize` refuse, and how they fill host arrays."""

import numpy as np
import pytest
from quantize.samples import assert_same_bytes, assert_same_floats, normal, upload

import nvfp4_gemm as nv

X = normal(4, 32, dtype="float32")
Q = nv.quantize(X)


def with_parts(data=Q.data, scales=Q.scales, global_scale=Q.global_scale):
    return nv.NVFP4Tensor(data, scales, global_scale, scale_layout="rows")


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize("is_on_device", [False, True])
@pytest.mark.parametrize(
    ("x", "keywords", "error", "message"),
    [
        (X.astype(np.int32), {}, TypeError, "x has dtype int32"),
        (X.tolist(), {}, TypeError, "x is a list"),
        (X[0], {}, ValueError, r"x has shape \(32,\)"),
        (X[:, :24], {}, ValueError, "x has K=24"),
        (X, {"scale_layout": "tiled"}, ValueError, "scale_layout='tiled'"),
        (X, {"global_scale": 0}, ValueError, "global_scale holds 0.0"),
        (X, {"global_scale": 1e300}, ValueError, "global_scale holds inf"),
        (X, {"global_scale": [1, np.nan], "offsets": [0, 1, 4]}, ValueError, "global_scale holds nan"),
        (X, {"global_scale": [1, 2]}, ValueError, "global_scale has 2 values.*pass their offsets"),
        (X, {"offsets": [0, 5]}, ValueError, r"offsets\[1\] is 5"),
        (X, {"offsets": [0, 3, 2]}, ValueError, r"offsets\[2\] is 2"),
        (X, {"offsets": []}, ValueError, "offsets is empty"),
        (X[None], {"offsets": [0, 4]}, ValueError, "offsets divide the rows of one matrix"),
        (X, {"out": Q.data}, TypeError, "out is a ndarray"),
        (X[:3], {"out": Q}, ValueError, r"out has shape \(4, 32\)"),
        (X, {"out": Q, "scale_layout": "blocked"}, ValueError, "but out has 'rows'"),
        (X, {"out": Q, "offsets": [0, 4]}, ValueError, "offsets is not out.offsets"),
        (X, {"out": Q, "global_scale": 2}, ValueError, "global_scale is not out.global_scale"),
        (X, {"out": with_parts(global_scale=1.0)}, ValueError, "out.global_scale is 1.0"),
        (X, {"out": with_parts(global_scale=np.float32(1))}, ValueError, "out.global_scale is"),
        (X, {"out": with_parts(global_scale=np.ones(1))}, ValueError, "must be a float32 array"),
        (X, {"out": with_parts(read_only(Q.data))}, ValueError, "out.data is read-only"),
        (X, {"out": with_parts(X.view(np.uint8)[:, :16])}, ValueError, "out.data overlaps x"),
    ],
)
def test_quantize_refuses(x, keywords, error, message, is_on_device):
    device = nv.Simulator("sm_80") if is_on_device else None
    with pytest.raises(error, match=message):
        nv.quantize(x, device=device, **keywords)
    assert not (device and device.launches)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x", X.astype(np.float64), TypeError, "x has dtype float64"),
        ("global_scale", np.ones(1, np.float16), TypeError, "global_scale has dtype float16"),
        ("offsets", np.int64([0, 4]), TypeError, "offsets has dtype int64"),
        ("offsets", np.int32([[0, 4]]), ValueError, r"offsets has shape \(1, 2\)"),
    ],
)
def test_device_arrays_are_never_converted(name, value, error, message):
    with pytest.raises(error, match=message):
        nv.quantize(**{"x": X, name: upload(value, nv.Simulator("sm_80"))})


def test_arrays_on_another_device_are_refused():
    with pytest.raises(ValueError, match="x is on a simulated sm_80, but device is a simulated sm_86"):
        nv.quantize(upload(X, nv.Simulator("sm_80")), device=nv.Simulator("sm_86"))


@pytest.mark.parametrize("is_on_device", [False, True])
@pytest.mark.parametrize(
    ("q", "keywords", "error", "message"),
    [
        (X, {}, TypeError, "q is a ndarray"),
        (Q, {"dtype": "float64"}, TypeError, "dtype='float64'"),
        (with_parts(global_scale=[1, 2]), {}, ValueError, "q.global_scale has 2 values"),
        (Q, {"out": np.empty((4, 32))}, TypeError, "out has dtype float64"),
        (Q, {"out": X.copy(), "dtype": "float16"}, TypeError, "but dtype is float16"),
        (Q, {"out": X[:3].copy()}, ValueError, r"out has shape \(3, 32\)"),
        (Q, {"out": read_only(X)}, ValueError, "out is read-only"),
        (with_parts(X.view(np.uint8)[:, :16]), {"out": X}, ValueError, "out overlaps q.data"),
    ],
)
def test_dequantize_refuses(q, keywords, error, message, is_on_device):
    with pytest.raises(error, match=message):
        nv.dequantize(q, device=nv.Simulator("sm_80") if is_on_device else None, **keywords)


@pytest.mark.parametrize("is_on_device", [False, True])
@pytest.mark.parametrize(
    "keywords", [{}, {"global_scale": 0.3}, {"offsets": [0, 1, 4]}, {"scale_layout": "blocked"}], ids=str
)
def test_an_earlier_result_serves_as_out(keywords, is_on_device):
    device = nv.Simulator("sm_80", sm_count=2) if is_on_device else None
    q, restored = nv.quantize(X[::-1] * 7, **keywords), np.empty((4, 32), np.float16)
    assert nv.quantize(X, out=q, device=device, **keywords) is q
    assert_same_bytes(q, nv.quantize(X, **keywords))
    assert nv.dequantize(q, out=restored, device=device) is restored
    assert_same_floats(restored, nv.dequantize(q, dtype="float16"))
