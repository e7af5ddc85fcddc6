"""The bound holds for a bit-level model of a tensor core, and is too tight to hide a wrong product."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_gemm import reference

pytestmark = pytest.mark.filterwarnings("error")

OUTPUT_TYPES = ["float16", "bfloat16", "float32"]


def exponents(values, smallest):
    return np.where(values == 0, -500, np.maximum(np.frexp(values)[1] - 1, smallest))


def truncate(values, unit_exponents):
    return np.ldexp(np.trunc(np.ldexp(values, -unit_exponents)), unit_exponents)


def tensor_core_sum(a, b, order, step=16, kept_bits=25):
    """Sum float16 products, with the weights held divided by 2^7 so that small ones are subnormal."""
    total = np.zeros((len(a), len(b), 1))
    for start in range(0, len(order), step):
        ks = order[start : start + step]
        left, right = a[:, None, ks], b[None, :, ks] / 2**7
        fields = np.concatenate([exponents(left, -14) + exponents(right, -14), exponents(total, -126)], -1)
        addends = np.concatenate([left * right, total], -1)
        total = truncate(addends, fields.max(-1, keepdims=True) - kept_bits).sum(-1, keepdims=True)
        total = truncate(total, exponents(total, -126) - 23)
    return total[..., 0] * 2**7


def nvfp4(rng, rows, k, scales=(0, 0x7F), mask=0xFF):
    data = rng.integers(0, 256, (rows, k // 2), np.uint8) & mask
    return reference.decode(data, rng.integers(*scales, (rows, k // 16), np.uint8))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    blocks=st.integers(1, 80),
    kind=st.sampled_from(["every scale", "positive", "cancelling", "float16", "subnormal"]),
    dtype=st.sampled_from(OUTPUT_TYPES),
    machine=st.sampled_from([{}, {"step": 8, "kept_bits": 24}]),
    splits=st.integers(1, 3),
)
def test_a_right_kernel_is_within_the_bound(seed, blocks, kind, dtype, machine, splits):
    rng, k = np.random.default_rng(seed), 16 * blocks
    a, b = (nvfp4(rng, 6, k, mask=0x77 if kind in ("positive", "cancelling") else 0xFF) for _ in range(2))
    if kind == "cancelling":
        a[:, k // 2 :], b[:, k // 2 :] = -a[:, : k // 2], b[:, : k // 2]
    elif kind == "float16":
        a = np.float64(np.float16(rng.standard_normal(a.shape)))
    elif kind == "subnormal":
        a, b = rng.integers(-3, 4, a.shape) * 2.0**-24, nvfp4(rng, 6, k, scales=(1, 0x50))
    windows = [rng.permutation(np.arange(start, min(k, start + 256))) for start in range(0, k, 256)]
    rng.shuffle(windows)
    total = np.zeros((6, 6), np.float32)
    for first in range(min(splits, len(windows))):
        total += np.float32(tensor_core_sum(a, b, np.concatenate(windows[first::splits]), **machine))

    alpha, global_a, global_b = rng.uniform(-1, 1), np.float32(rng.uniform()), np.float32(rng.uniform())
    bias = np.float32(rng.standard_normal(6)) if seed % 2 else np.zeros(6)
    fused = np.float32(np.float64(total) * (np.float32(alpha) * global_a * global_b) + bias)
    factor = alpha * float(global_a) * float(global_b)
    truth, bound = (
        reference.gemm(a, b, factor, bias),
        reference.error_bound(a, b, factor, bias, dtype, **machine),
    )
    assert reference.within_bound(reference.round_to(fused, dtype), truth, bound).all()


def test_the_worst_case_comes_close_to_the_bound():
    # After the first product, each one is just too small to survive alignment.
    a, b = np.full((1, 4096), 2.0**-13 * (1 - 2**-11)), np.full((1, 4096), 2.0**-2)
    a[0, 0], b[0, 0] = 1, 1024
    error = np.abs(tensor_core_sum(a, b, np.arange(4096)) - reference.gemm(a, b)).item()
    assert 0.7 < error / reference.error_bound(a, b).item() <= 1


def test_subnormal_operands_are_aligned_as_if_they_were_larger():
    a, b = np.full((1, 16), 2.0**-24), np.full((1, 16), 2.0**-10)
    b[0, 0] = 2048
    error = np.abs(tensor_core_sum(a, b, np.arange(16)) - reference.gemm(a, b)).item()
    assert 0 < error <= reference.error_bound(a, b, window=16).item()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_one_dropped_product_of_7168_shows_in_every_element(dtype):
    rng = np.random.default_rng(0)
    a, b = (nvfp4(rng, 32, 7168, scales=(0x38, 0x39)) for _ in range(2))
    a[:, 0], b[:, 0] = 1.5, 2  # smaller than the average product
    truth, bound = reference.gemm(a, b), reference.error_bound(a, b, dtype=dtype)
    assert reference.within_bound(reference.round_to(truth, dtype), truth, bound).all()
    dropped = reference.round_to(reference.gemm(a[:, 1:], b[:, 1:]), dtype)
    assert not reference.within_bound(dropped, truth, bound).any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_output_that_is_truncated_and_not_rounded_shows(dtype):
    rng = np.random.default_rng(0)
    a, b = (nvfp4(rng, 32, 256, scales=(0x30, 0x40)) for _ in range(2))
    truth, bound = reference.gemm(a, b), reference.error_bound(a, b, dtype=dtype)
    bits = {"float16": 11, "bfloat16": 8}[dtype]
    truncated = reference.round_to(truncate(truth, exponents(truth, -14) - (bits - 1)), dtype)
    assert reference.within_bound(truncated, truth, bound).mean() < 0.75


def test_a_bad_window_is_refused():
    with pytest.raises(ValueError, match="window=0"):
        reference.error_bound(np.ones((1, 16)), np.ones((1, 16)), window=0)
