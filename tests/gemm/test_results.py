"""What the three forms return for NumPy arrays, and the arithmetic that is promised."""

import ml_dtypes
import numpy as np
import pytest
from operands import assert_equal, decoded, filled, moved, nans, product, random_tensor, routed_product

import nvfp4_gemm as nv

A, B, STACK = random_tensor(5, 48), random_tensor(9, 48), random_tensor(3, 9, 48)


@pytest.mark.parametrize(
    "activation_type, out_dtype, expected",
    [
        (None, None, "float16"),
        ("float16", None, "float16"),
        ("bfloat16", None, "bfloat16"),
        (None, np.float32, "float32"),
        (None, ml_dtypes.bfloat16, "bfloat16"),
        ("bfloat16", "float16", "float16"),
    ],
)
def test_output_type(activation_type, out_dtype, expected, device):
    a = A if activation_type is None else decoded(A).astype(activation_type)
    (result,) = nv.grouped_gemm([a], [B], out_dtype=out_dtype, device=device)
    assert isinstance(result, np.ndarray)
    assert_equal(result, product(A, B, expected))


def test_out_is_filled_returned_and_decides_the_type(device):
    wide = nans(12, 11, dtype="float32")
    out = wide[10:1:-1, 1::2].T
    assert nv.grouped_gemm([A], [B], out=[out], device=device)[0] is out
    expected = nans(12, 11, dtype="float32")
    expected[10:1:-1, 1::2] = product(A, B, "float32").T
    assert_equal(wide, expected)


def test_host_operands_with_any_strides(device):
    a, b = moved(A, np.asfortranarray), moved(B, lambda array: array[::-1].copy()[::-1])
    assert_equal(nv.grouped_gemm([a], [b], device=device)[0], product(A, B))


def test_a_broadcast_operand(kernel, device, on_device):
    a = moved(filled(5, 48), on_device)
    a.data.strides = a.scales.strides = (0, 1)
    assert_equal(nv.grouped_gemm([a], [B], kernel=kernel, device=device)[0], product(filled(5, 48), B))


@pytest.mark.parametrize("offsets", [[1, 1, 3, 4], np.int64([0, 2, 2, 5]), np.uint8([0, 0, 0, 0])], ids=str)
def test_rows_of_no_expert_are_left_alone(offsets, device):
    out = nv.expert_gemm(A, STACK, offsets, out=nans(5, 9), device=device)
    assert_equal(out, routed_product(A, STACK, offsets))


def test_a_first_offset_above_zero(kernel, device):
    a, offsets = random_tensor(140, 48), [126, 127, 127, 135]
    out = nv.expert_gemm(
        a.with_scale_layout("blocked"), STACK, offsets, out=nans(140, 9), kernel=kernel, device=device
    )
    assert_equal(out, routed_product(a, STACK, offsets))


def test_masked_gemm_makes_its_output(device):
    a = moved(A, lambda array: np.stack([array] * 3))
    result = nv.masked_gemm(a, STACK, [5, 0, 2], device=device)
    assert result.shape == (3, 5, 9)
    assert_equal(result[0], routed_product(A, STACK, [0, 5]))
    assert_equal(result[2, :2], routed_product(A, STACK, [0, 0, 0, 2])[:2])


def test_alpha_and_bias_as_plain_lists(device):
    bias = list(range(9))
    first, second = nv.grouped_gemm([A, A], [B, B], alpha=[2, None], bias=[None, bias], device=device)
    assert_equal(first, 2 * product(A, B))
    assert_equal(second, (product(A, B, "float32") + bias).astype(np.float16))


def test_nothing_to_do_launches_nothing(device):
    assert nv.grouped_gemm([], [], device=device) == []
    assert nv.grouped_gemm([filled(0, 48)], [B], device=device)[0].shape == (0, 9)
    assert nv.expert_gemm(np.ones((0, 48), np.float16), STACK, [0] * 4, device=device).shape == (0, 9)
    assert nv.masked_gemm(filled(3, 0, 48), STACK, [0] * 3, device=device).shape == (3, 0, 9)
    assert device.launches == []


def test_sums_are_scaled_before_they_are_narrowed(kernel, device):
    largest = filled(1, 256, codes=0x77, scale=0x7E)
    assert nv.grouped_gemm([largest], [largest], alpha=2**-20, kernel=kernel, device=device)[0] == 1764


def test_weight_only_sums_are_scaled_before_they_are_narrowed(device):
    x, largest = np.ones((1, 256), np.float16), filled(1, 256, codes=0x77, scale=0x7E)
    assert nv.grouped_gemm([x], [largest], alpha=2**-10, device=device)[0] == 672


def test_a_result_is_rounded_once(kernel, device):
    """2049 + 0.5 rounds up to 2050 in float16. Rounding before the bias would give 2048."""
    ones = filled(1, 16)
    (result,) = nv.grouped_gemm([ones], [ones], alpha=2049 / 16, bias=[[0.5]], kernel=kernel, device=device)
    assert result == 2050


def test_a_result_too_large_for_float16_is_infinite(kernel, device):
    largest = filled(1, 16, codes=0x77, scale=0x7E)
    assert nv.grouped_gemm([largest], [largest], alpha=-1, kernel=kernel, device=device)[0] == -np.inf


def test_the_activations_global_scale_reaches_the_kernel(kernel, device):
    a = nv.quantize(np.ones((1, 128), np.float32))
    assert (a.data == 0x77).all() and (a.scales == 0x7E).all()
    assert nv.grouped_gemm([a], [filled(1, 128)], kernel=kernel, device=device)[0] == 128


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_one_global_scale_serves_every_expert(shape, device):
    b = filled(2, 8, 128, global_scale=np.full(shape, 0.5, np.float32))
    assert (nv.expert_gemm(filled(2, 128), b, [0, 1, 2], device=device) == 64).all()


def test_an_expert_with_no_rows_costs_no_weight_traffic(kernel, device, on_device):
    def bytes_fetched(experts):
        b = moved(filled(experts, 128, 256).with_scale_layout("blocked"), on_device)
        nv.expert_gemm(filled(1, 256), b, [0] + [1] * experts, kernel=kernel, device=device)
        return device.launches[-1].total("bytes_fetched")

    one_expert = 128 * 256 // 2
    assert bytes_fetched(2) >= one_expert
    assert bytes_fetched(6) - bytes_fetched(2) < one_expert


class OnlyDLPack:
    def __init__(self, array, device_type=1):
        self._array, self._device_type = array, device_type

    def __dlpack__(self, **keywords):
        return self._array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self._device_type, 0


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_arrays_that_have_only_dlpack(wrap, device):
    wide = nans(5, 20)
    a, offsets = np.asfortranarray(decoded(A), np.float16), np.int32([0, 2, 2, 5])
    nv.expert_gemm(wrap(a), moved(STACK, wrap), wrap(offsets), out=wrap(wide[:, 1:19:2]), device=device)
    expected = nans(5, 20)
    expected[:, 1:19:2] = routed_product(A, STACK, offsets)
    assert_equal(wide, expected)


def test_dlpack_arrays_that_cannot_be_used(device):
    frozen = nans(5, 9)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match=r"out\[0\] is read-only"):
        nv.grouped_gemm([A], [B], out=[OnlyDLPack(frozen)], device=device)
    with pytest.raises(ValueError, match="neither the CPU nor a CUDA GPU"):
        nv.grouped_gemm([A], [B], out=[OnlyDLPack(nans(5, 9), device_type=10)], device=device)
