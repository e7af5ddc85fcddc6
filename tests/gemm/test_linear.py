"""`linear`: its arguments, leading axes and scratch."""

import re

import numpy as np
import pytest
from operands import assert_equal, decoded, filled, nans, product, random_tensor

import nvfp4_gemm as nv
from nvfp4_gemm import reference
from nvfp4_gemm.checking import small_simulator
from nvfp4_gemm.checking.placement import Placed, poisoned_output
from nvfp4_gemm.execution import plan_cache

W = random_tensor(24, 32)


def halves(*shape):
    return (
        decoded(random_tensor(int(np.prod(shape[:-1])), shape[-1], seed=1)).astype(np.float16).reshape(shape)
    )


@pytest.mark.parametrize("architecture", ["sm_80", pytest.param("sm_100a", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_other_gpus_use_the_grouped_kernels(architecture, is_prepared):
    device, x, bias = small_simulator(architecture), random_tensor(3, 32, seed=1), np.arange(24.0)
    found = nv.linear(x, W.prepared(device=device) if is_prepared else W, bias, alpha=2, device=device)
    assert_equal(found, reference.round_to(reference.gemm(decoded(x), decoded(W), 2, bias), "float16"))


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 2), (0, 3)], ids=str)
def test_leading_axes(leading):
    device, x = small_simulator("sm_80"), halves(*leading, 32)
    expected = product(x.reshape(-1, 32), W).reshape(*leading, 24)
    assert_equal(nv.linear(x, W, device=device), expected)
    wider = nans(*leading, 30)
    out = wider[..., :24]
    assert nv.linear(x, W, None, out, device=device) is out
    assert_equal(out, expected)
    assert np.isnan(wider[..., 24:]).all()


def test_the_last_token_of_each_sequence_and_nvfp4_with_leading_axes():
    device, x, q = small_simulator("sm_80"), halves(3, 4, 32), random_tensor(2, 3, 32, global_scale=0.5)
    assert_equal(nv.linear(x[:, -1:], W, device=device)[:, 0], product(x[:, -1], W))
    expected = product(decoded(q).reshape(6, 32), W).reshape(2, 3, 24)
    assert_equal(nv.linear(q, W, device=device), expected)


@pytest.mark.parametrize("kernel", ["portable"])
def test_token_counts_of_a_bucket_share_a_plan_whatever_their_axes(kernel, device):
    weights = W.prepared(device=device)
    plan_cache.clear()
    for leading in [(2, 9), (19,), (4, 1, 5), (17, 1), (1, 20)]:
        x = halves(*leading, 32)
        out = poisoned_output(device, (*leading, 24), "float16", "dense")
        nv.linear(Placed(device, x).array, weights, out=out.array, kernel=kernel)
        assert_equal(out.read().reshape(-1, 24), product(x.reshape(-1, 32), W))
    assert len(plan_cache._plans) == 3  # one for each rank
    x, out = (Placed(device, nans(*shape)).array for shape in ((2, 9, 32), (9, 2, 24)))
    with pytest.raises(ValueError, match=re.escape("out has shape (9, 2, 24); the product is (2, 9, 24)")):
        nv.linear(x, weights, out=out, kernel=kernel)


@pytest.mark.parametrize("tokens", [[1], np.array(1), True, 1.0], ids=repr)
def test_a_layers_scratch_is_asked_for_by_an_integer(tokens):
    layer = nv.FunctionalLinear(W, device=small_simulator("sm_80"))
    with pytest.raises(TypeError, match=r"tokens=.* it must be an integer"):
        layer.scratch_bytes(tokens)


@pytest.mark.parametrize("kernel", ["portable"])
def test_scratch_is_the_callers_and_its_size_can_be_asked(kernel, device, on_device, monkeypatch):
    q, weights = random_tensor(9, 32, seed=1), W.prepared(device=device)
    x = nv.NVFP4Tensor(on_device(q.data), on_device(q.scales), scale_layout="rows")
    out = poisoned_output(device, (9, 24), "float16", "dense")
    arguments, keywords = (x, weights, None, out.array), {"kernel": kernel}
    launches = len(device.launches)
    nbytes = nv.linear_scratch_bytes(*arguments, **keywords)
    assert (nbytes, len(device.launches)) == (
        10 * 64 * 2,
        launches,
    )  # the bucket's rows, dequantized

    short, enough = (on_device(np.zeros(size, np.uint8)) for size in (nbytes - 1, nbytes))
    with pytest.raises(ValueError, match=f"scratch has {nbytes - 1} bytes, and this call needs {nbytes}"):
        nv.linear(*arguments, **keywords, scratch=short)
    monkeypatch.setattr(device, "borrow", None)
    nv.linear(*arguments, **keywords, scratch=enough)
    assert_equal(out.read(), product(q, W))


X = np.ones((2, 3, 32), np.float16)
BAD_CALLS = {
    "x has dtype float32": {"x": X.astype(np.float32)},
    "x is a list": {"x": X.tolist()},
    "x has no axes": {"x": np.float16(1)},
    "x has K=16 and w has K=32": {"x": X[..., :16]},
    "x has shape (3, 2, 32) and strides": {"x": X.swapaxes(0, 1)},
    "x has shape (2, 3, 32) and blocked scales": {"x": filled(2, 3, 32).with_scale_layout("blocked")},
    "x.global_scale has shape (2,)": {"x": filled(2, 3, 32, global_scale=np.ones(2, np.float32))},
    "w is a ndarray": {"w": X[0]},
    "w has shape (2, 24, 32)": {"w": filled(2, 24, 32)},
    "bias has shape (23,)": {"bias": np.ones(23)},
    "out has shape (3, 2, 24); the product is (2, 3, 24)": {"out": nans(3, 2, 24)},
    "out has shape (2, 3, 25)": {"out": nans(2, 3, 25)},
    "out has shape (2, 3, 24) and strides": {"out": nans(2, 4, 24)[:, :3]},
    "out is read-only": {"out": np.broadcast_to(nans(2, 3, 24), (2, 3, 24))},
    "batch_invariant=1 must be True or False": {"batch_invariant": 1},
    "scratch is on the host": {"scratch": np.zeros(16, np.uint8)},
    "kernel='blackwell_1cta' cannot run": {"kernel": "blackwell_1cta"},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_refused_by_name(message, device):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        nv.linear(**{"x": X, "w": W, "device": device} | BAD_CALLS[message])
    assert device.launches == []
