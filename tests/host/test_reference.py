import ml_dtypes
import numpy as np
import pytest

from nvfp4_gemm import formats, reference

pytestmark = pytest.mark.filterwarnings("error")


def filled(rows, k, data=0x22, scale=0x38):
    return reference.decode(
        np.full((rows, k // 2), data, np.uint8), np.full((rows, k // 16), scale, np.uint8)
    )


def test_two_independent_decoders_agree_on_every_byte_under_every_scale():
    every_byte = np.arange(256, dtype=np.uint8)
    data, scales = np.tile(every_byte, (256, 1)), np.repeat(every_byte[:, None], 32, axis=1)
    decoded = reference.decode(data, scales)
    np.testing.assert_array_equal(
        decoded, np.float64(formats.dequantize_values(data, scales, 1)), strict=True
    )
    for dtype in ("float16", "bfloat16"):
        np.testing.assert_array_equal(np.float64(reference.round_to(decoded[:0x7F], dtype)), decoded[:0x7F])


@pytest.mark.parametrize("k", [0, 128, 464, 928, 2688])
def test_ones_give_k_times_the_factor_plus_the_bias(k):
    result = reference.gemm(filled(2, k), filled(3, k), 0.5, [0, 1, 2])
    assert result.tolist() == [[k / 2, k / 2 + 1, k / 2 + 2]] * 2


def test_the_sum_is_scaled_before_it_is_narrowed():
    largest = filled(1, 256, 0x77, 0x7E)
    assert reference.round_to(reference.gemm(largest, largest, 2**-20), "float16") == 1764
    assert reference.gemm(np.ones((1, 256), ml_dtypes.bfloat16), largest, 2**-10) == 672


def test_no_rows():
    assert reference.gemm(filled(0, 128), filled(3, 128)).shape == (0, 3)
    assert reference.error_bound(filled(0, 128), filled(3, 128)).shape == (0, 3)


@pytest.mark.parametrize(("dtype", "infinity_bits"), [(np.float16, 0x7C00), (ml_dtypes.bfloat16, 0x7F80)])
def test_every_16_bit_boundary_rounds_once(dtype, infinity_bits):
    lower = np.arange(infinity_bits, dtype=np.uint16)
    values = lower.view(dtype).astype(np.float64)
    ties = (values + np.append(values[1:], 2 * values[-1] - values[-2])) / 2
    for inputs, expected in [
        (values, lower),
        (np.nextafter(ties, 0), lower),
        (ties, lower + lower % 2),
        (np.nextafter(ties, np.inf), lower + 1),
    ]:
        np.testing.assert_array_equal(reference.round_to(inputs, dtype).view(np.uint16), expected)
        np.testing.assert_array_equal(reference.round_to(-inputs, dtype).view(np.uint16), expected | 0x8000)


def test_rounding_to_float32_is_the_processors():
    rng = np.random.default_rng(0)
    values = np.append(rng.standard_normal(10_000) * 2 ** rng.uniform(-160, 135, 10_000), [np.inf, np.nan])
    with np.errstate(over="ignore"):
        expected = values.astype(np.float32)
    np.testing.assert_array_equal(reference.round_to(values, "float32"), expected, strict=True)


@pytest.mark.parametrize(
    ("result", "truth", "right"),
    [
        (3, 2, True),
        (3.5, 2, False),
        (np.nan, 2, False),
        (2, np.nan, False),
        (np.nan, np.nan, True),
        (np.inf, 65519, True),
        (np.inf, 65518, False),
        (-np.inf, -1e6, True),
        (-np.inf, 1e6, False),
        (65504, 1e6, False),
    ],
)
def test_within_a_bound_of_one(result, truth, right):
    assert reference.within_bound(np.float16(result), truth, 1) == right


ONES = np.ones((2, 16))
DATA = np.zeros((2, 8), np.uint8)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (reference.decode, (ONES, DATA), TypeError, "data has dtype float64"),
        (reference.decode, (DATA, DATA), ValueError, r"scales has shape \(2, 8\)"),
        (reference.gemm, (DATA, DATA), TypeError, "a has dtype uint8"),
        (reference.gemm, (ONES, ONES.T), ValueError, r"b has \(16, 2\)"),
        (reference.gemm, (ONES, ONES, 1, [1, 2, 3]), ValueError, r"bias has shape \(3,\)"),
        (reference.round_to, (ONES, "int8"), TypeError, "dtype='int8'"),
        (reference.round_to, (ONES, "fp16"), TypeError, "dtype='fp16'"),
        (reference.within_bound, (np.float16([1]), ONES, 1), ValueError, r"result has shape \(1,\)"),
    ],
)
def test_bad_input(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
