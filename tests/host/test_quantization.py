import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_gemm import reference
from nvfp4_gemm.formats import dequantize_values, finite_amax, global_scale_for, quantize_values

pytestmark = pytest.mark.filterwarnings("error")

seeded = settings(derandomize=True, database=None, deadline=None)
seeds = st.integers(0, 2**32)
dtypes = st.sampled_from([np.float16, ml_dtypes.bfloat16, np.float32, np.float64])

MAGNITUDES = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SCALES = np.float32(reference.decode(np.full((127, 8), 2, np.uint8), np.arange(127, dtype=np.uint8)[:, None]))
SCALES = SCALES[:, 0]


def nearest(table, value):
    distances = np.abs(table.astype(np.float64) - min(float(value), float(table[-1])))
    return min(np.flatnonzero(distances == distances.min()), key=lambda code: code % 2)


def quantize_by_search(block, g):
    """The documented recipe, one value at a time."""
    largest = max((abs(value) for value in block if not np.isnan(value)), default=0)
    if largest == 0:
        return [0] * 8, 0
    scale = max(1, nearest(SCALES, largest / (np.float32(6) * g)))
    codes = [
        0
        if np.isnan(value)
        else nearest(MAGNITUDES, abs(value) / (SCALES[scale] * g)) + 8 * np.signbit(value)
        for value in block
    ]
    return [low + 16 * high for low, high in zip(codes[::2], codes[1::2], strict=True)], scale


def assert_follows_the_recipe(x, g):
    data, scales = quantize_values(x, g)
    with np.errstate(all="ignore"):
        expected = [quantize_by_search(block, np.float32(g)) for block in np.float32(x).reshape(-1, 16)]
    assert list(zip(data.reshape(-1, 8).tolist(), scales.ravel().tolist(), strict=True)) == expected


@seeded
@given(seeds, dtypes)
def test_blocks_of_every_size_follow_the_recipe(seed, dtype):
    rng = np.random.default_rng(seed)
    x = (rng.standard_normal((12, 16)) * 2 ** rng.uniform(-16, 13, (12, 1))).astype(dtype)
    assert_follows_the_recipe(x.reshape(2, 3, 32), rng.uniform(0.1, 3))


@seeded
@given(seeds, dtypes)
def test_arbitrary_bits_follow_the_recipe_with_a_computed_global_scale(seed, dtype):
    x = np.frombuffer(np.random.default_rng(seed).bytes(128 * np.dtype(dtype).itemsize), dtype).reshape(2, 64)
    g = global_scale_for(finite_amax(x))
    assert_follows_the_recipe(x, g)
    assert np.isfinite(dequantize_values(*quantize_values(x, g), g)).all()


@seeded
@given(seeds)
def test_values_next_to_a_tie_follow_the_recipe(seed):
    rng = np.random.default_rng(seed)
    g = np.float32(rng.uniform(0.1, 3))
    block = np.float32([6, *np.resize((MAGNITUDES[1:] + MAGNITUDES[:-1]) / 2, 15)])
    steps = np.concatenate([rng.choice(SCALES[1:], 4), rng.choice((SCALES[1:] + SCALES[:-1]) / 2, 4)])
    x = np.outer(steps * g, block)
    nudged = (x.view(np.int32) + rng.integers(-1, 2, x.shape, np.int32)).view(np.float32)
    assert_follows_the_recipe(nudged, g)


TIES = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]


@pytest.mark.parametrize(
    ("block", "data", "scale"),
    [
        pytest.param(TIES + [-tie for tie in TIES], "20426476a8caecfe", 0x38, id="ties"),
        pytest.param([6000] * 16, "77" * 8, 0x7E, id="too large"),
        pytest.param([0, -0.0] * 8, "00" * 8, 0x00, id="zeros"),
        pytest.param([2**-9, -(2**-20)] * 8, "82" * 8, 0x01, id="tiny"),
        pytest.param([np.nan] * 16, "00" * 8, 0x00, id="all NaN"),
        pytest.param([-np.nan, 6] * 8, "70" * 8, 0x38, id="some NaN"),
        pytest.param([np.inf, -np.inf, 448, 1] * 4, "f702" * 4, 0x7E, id="infinity"),
    ],
)
def test_known_blocks(block, data, scale):
    packed, scales = quantize_values(np.float32([block]), 1)
    assert (packed.tobytes().hex(), scales.item()) == (data, scale)


def test_the_largest_value_gets_the_largest_code_and_scale():
    x = np.ones((1, 128), np.float32)
    g = global_scale_for(finite_amax(x))
    data, scales = quantize_values(x, g)
    assert g == np.float32(1) / np.float32(2688)
    assert (data == 0x77).all()
    assert (scales == 0x7E).all()
    np.testing.assert_allclose(dequantize_values(data, scales, g), x, rtol=2**-23)


@pytest.mark.parametrize("value", [0, 2.0**-135, 1e-36, np.finfo(np.float32).max])
def test_extreme_tensors_come_back(value):
    x = np.full((4, 64), value, np.float32)
    g = global_scale_for(finite_amax(x))
    np.testing.assert_allclose(dequantize_values(*quantize_values(x, g), g), x, rtol=1 / 16)


def test_a_computed_global_scale_ignores_nan_and_infinity():
    x = np.full((3, 2, 16), np.nan)
    x[0, 0, :4] = np.inf, -5376, 1e300, 7
    x[1] = 0
    np.testing.assert_array_equal(global_scale_for(finite_amax(x)), np.float32([2, 1, 1]), strict=True)


@pytest.mark.parametrize("shape", [(3, 300, 512), (700, 3, 128), (2, 2, 2, 140_000)])
def test_large_strided_stacks_equal_their_rows_taken_alone(shape):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape[::-1], np.float32).T
    g = rng.uniform(1e-3, 1e-2, (*shape[:-1], 1)).astype(np.float32)
    data, scales = quantize_values(x, g)
    for row in np.ndindex(shape[:-1]):
        row_data, row_scales = quantize_values(x[row][None], g[row])
        assert (data[row].tobytes(), scales[row].tobytes()) == (row_data.tobytes(), row_scales.tobytes())
    expected = np.float32(reference.decode(data, scales) * g)
    np.testing.assert_array_equal(dequantize_values(data, scales, g), expected, strict=True)
    np.testing.assert_array_equal(finite_amax(x), np.abs(x).max(axis=(-2, -1)))


@pytest.mark.parametrize("shape", [(0, 128), (5, 0), (0, 4, 16), (2, 0, 16)])
def test_empty_arrays(shape):
    x = np.zeros(shape, np.float16)
    assert finite_amax(x).shape == shape[:-2]
    assert dequantize_values(*quantize_values(x, 1), 1).shape == shape


def test_temporaries_stay_small():
    x = np.broadcast_to(np.float16(1), (2, 1024, 8192))
    tracemalloc.start()
    try:
        data, scales = quantize_values(x, global_scale_for(finite_amax(x))[:, None, None])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < data.nbytes + scales.nbytes + 8 * 2**20


X = np.ones((2, 32), np.float32)
DATA = np.zeros((2, 16), np.uint8)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (quantize_values, (np.ones((2, 232)), 1), ValueError, "x has K=232; K must be a multiple of 16"),
        (quantize_values, (X[0], 1), ValueError, r"x has shape \(32,\)"),
        (quantize_values, (DATA, 1), TypeError, "x has dtype uint8"),
        (quantize_values, (X, None), TypeError, "global_scale has dtype object"),
        (quantize_values, (X, [1, 2]), ValueError, r"global_scale has shape \(2,\).*\(2, 1\)"),
        *[
            (quantize_values, (X, g), ValueError, "global_scale holds")
            for g in (0, -1, np.nan, np.inf, 1e-40)
        ],
        *[(global_scale_for, (amax,), ValueError, "amax holds") for amax in (-1, np.nan, np.inf)],
        (dequantize_values, (DATA, DATA, 1), ValueError, r"scales has shape \(2, 16\).*\(2, 2\)"),
        (dequantize_values, (DATA[:, :4], DATA, 1), ValueError, "data has K=8"),
    ],
)
def test_bad_input(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
