"""FP8's roundings, and that its bound holds for the simulator's model of the tensor core and can fail."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_gemm import reference
from nvfp4_gemm.reference import fp8
from nvfp4_gemm.reference.interval import Interval
from nvfp4_gemm.simulator.machine.short_sums import short_sums

pytestmark = pytest.mark.filterwarnings("error")

FP8 = {"precision": "fp8"}


def e4m3(values):
    return values.astype(np.float32).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)


def row_scale(row):
    return next(2.0**e for e in range(-126, 128) if np.abs(row).max() <= 448 * 2.0**e)


def kernel(a, b, rng, factor=1.0, bias=0.0):
    scales = np.array([[row_scale(row)] for row in a])
    left, right = (np.pad(e4m3(each), [(0, 0), (0, -a.shape[1] % 128)]) for each in (a / scales, b / 8))
    total = np.zeros((len(a), len(b)), np.float32)
    for start in range(0, left.shape[1], 128):
        for ks in start + rng.permutation(128).reshape(4, 32):
            total = short_sums(left[:, ks], right[:, ks], total)
    return np.float32(np.float64(total) * np.float32(scales * np.float32(8 * factor)) + bias)


def weights(rng, rows, k, scales=(0, 0x7F), mask=0xFF):
    data = rng.integers(0, 256, (rows, k // 2), np.uint8) & mask
    return reference.decode(data, rng.integers(*scales, (rows, k // 16), np.uint8))


def gaussian(rng, rows, k):
    return np.float64(np.float16(rng.standard_normal((rows, k))))


def test_every_weight_rounds_as_a_cast_does():
    codes = np.tile(np.arange(16, dtype=np.uint8) * 0x11, (256, 1))
    b = reference.decode(codes, np.arange(256, dtype=np.uint8).repeat(2).reshape(256, 2))
    np.testing.assert_array_equal(reference.gemm(np.eye(32), b, **FP8), 8 * e4m3(b / 8).T)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_activation_rounds_as_a_cast_does(dtype):
    finite = np.arange(np.array(np.inf, dtype).view(np.uint16), dtype=np.uint16).view(dtype).astype(float)
    a = finite[:, None] * [1, -(2.0**-7), 2.0**-15, -(2.0**-18)]
    powers = 2.0 ** np.arange(-126, 128)
    scales = powers[np.searchsorted(448 * powers, finite)][:, None]
    np.testing.assert_array_equal(reference.gemm(a, np.eye(4), **FP8), scales * e4m3(a / scales))


def test_special_rows_stay_in_their_own_results():
    a = np.float64([[1, 2], [0, 0], [np.nan, 1], [1, -np.inf], [3, 4]])
    expected = [[6, 7], [5, 5], [np.nan] * 2, [np.nan] * 2, [8, 9]]
    np.testing.assert_array_equal(reference.gemm(a, np.eye(2), bias=5, **FP8), expected)
    assert (reference.error_bound(a, np.eye(2), bias=5, **FP8)[[0, 1, 4]] < 1e-5).all()


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    blocks=st.integers(1, 80),
    kind=st.sampled_from(["gaussian", "positive", "cancelling", "outliers", "tiny", "few bits"]),
    scales=st.sampled_from([(0, 0x7F), (0, 0x10), (0x38, 0x39), (0x70, 0x7F)]),
    dtype=st.sampled_from(["float16", "bfloat16", "float32"]),
)
def test_a_right_kernel_is_within_the_bound(seed, blocks, kind, scales, dtype):
    rng, k = np.random.default_rng(seed), 16 * blocks
    a, b = gaussian(rng, 6, k), weights(rng, 6, k, scales)
    if kind in ("positive", "cancelling"):
        a, b = np.abs(a), np.abs(b)
    if kind == "cancelling":
        a[:, k // 2 :], b[:, k // 2 :] = -a[:, : k // 2], b[:, : k // 2]
    elif kind == "outliers":
        a[:, 0] *= 2.0**15
    elif kind == "tiny":
        a *= 2.0**-122
    elif kind == "few bits":
        a = np.rint(4 * a)
    factor = float(np.float32(rng.uniform(-1, 1) / 4096))
    bias = np.float32(rng.standard_normal(6)) * (seed % 2)
    result = reference.round_to(kernel(a, b, rng, factor, bias), dtype)
    truth, bound = (
        reference.gemm(a, b, factor, bias, **FP8),
        reference.error_bound(a, b, factor, bias, dtype, **FP8),
    )
    assert reference.within_bound(result, truth, bound).all()


def test_the_worst_case_comes_close_to_the_bound():
    # After the first product, each one is just too small to survive alignment.
    a, b = np.full((1, 1024), 1.875), np.full((1, 1024), 32.0)
    a[0, 0], b[0, 0] = 256, 2048
    error = np.abs(kernel(a, b, np.random.default_rng(0)) - reference.gemm(a, b, **FP8)).item()
    assert 0.7 < error / reference.error_bound(a, b, **FP8).item() <= 1


@pytest.mark.parametrize(("k", "measured"), [(1536, 7e-4), (7168, 1.7e-3)])
def test_the_model_has_the_error_that_an_h100_has(k, measured):
    rng = np.random.default_rng(0)
    a, b = gaussian(rng, 32, k), weights(rng, 32, k, (0x70, 0x7F))
    truth = reference.gemm(a, b, **FP8)
    assert np.linalg.norm(kernel(a, b, rng) - truth) / np.linalg.norm(truth) == pytest.approx(
        measured, rel=0.25
    )


@pytest.mark.parametrize("k", [64, 336])
def test_a_lost_block_shows_in_most_elements(k):
    rng = np.random.default_rng(0)
    a, b = gaussian(rng, 32, k), weights(rng, 32, k, (0x30, 0x40))
    truth, bound = reference.gemm(a, b, **FP8), reference.error_bound(a, b, **FP8)
    b[:, 16:32] = 0
    assert reference.within_bound(kernel(a, b, rng), truth, bound).mean() < 0.4


def test_sums_that_fit_have_no_error():
    rng = np.random.default_rng(0)
    a, b = weights(rng, 16, 7168, (0x38, 0x39), 0xBB), weights(rng, 16, 7168, (0x38, 0x39))
    truth = reference.gemm(a, b, **FP8)
    np.testing.assert_array_equal(kernel(a, b, rng), truth)
    assert reference.error_bound(a, b, **FP8).max() < 1e-6 * np.abs(truth).max()


def test_an_interval_holds_the_rounding_of_all_its_values_under_either_scale():
    rng = np.random.default_rng(0)
    truth = np.r_[448, rng.standard_normal(200) * 2.0 ** rng.integers(-12, 6, 200)][None]
    rows = Interval.around(truth, np.abs(truth) / 100)
    rounded, _ = fp8.round_rows(rows)
    samples = np.float64(np.float32(rng.uniform(rows.low, rows.high, (200, 201))))
    scales = np.array([[row_scale(row)] for row in samples])
    found = scales * e4m3(samples / scales)
    assert set(scales.flat) == {1, 2}
    assert ((rounded.low <= found) & (found <= rounded.high)).all()


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="precision='FP8' is unknown"):
        reference.gemm(np.ones((1, 16)), np.ones((1, 16)), precision="FP8")
