"""Loaded layers on the simulator."""

import functools

import numpy as np
import pytest
from checkpoint.running import check_sum_of_shares
from checkpoint.writing import LLAMA, PREFIX, compressed_tensors, modelopt, random_layer, save, stacked
from operands import ONES, SCALE_ONE

import nvfp4_gemm as nv
from nvfp4_gemm.checking import small_simulator


@pytest.fixture
def device():
    return small_simulator("sm_80")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shares", "is_w4a4"),
    [
        ("qwen", "widths", True),
        ("qwen", "experts", False),
        ("gpt-oss", "widths", False),
        ("gpt-oss", "experts", True),
        ("llama", "whole", False),
        ("nemotron", "whole", True),
    ],
)
def test_the_shares_sum_to_the_layer(name, shares, is_w4a4, device, tmp_path):
    check_sum_of_shares(tmp_path, name, shares, is_w4a4, device=device)


def ones(width=16, **global_scales):
    """One expert with a hidden size of 128. Down gives the mean of h."""
    layer = random_layer(1, 128, width, gated="gate" in global_scales)
    for part, stack in layer.items():
        stack.data[:], stack.scales[:] = ONES, SCALE_ONE
        stack.global_scale[:] = global_scales.get(part, 1 / width)
    return layer


def result(folder, device, weight=1.0):
    moe = nv.load_moe(folder, 0, device=device)
    y = moe(np.ones((1, 128), np.float16), np.int32([[0]]), np.float32([[weight]]))
    assert (y == y[0, 0]).all()
    return float(y[0, 0])


def test_gate_and_up_keep_their_own_global_scales(device, tmp_path):
    save(tmp_path, modelopt(ones(32, gate=2**-7, up=2**-5), w4a4=False))
    assert result(tmp_path, device) == np.float16(2.92423)


@pytest.mark.parametrize("export", [modelopt, compressed_tensors])
def test_the_activation_scale_reaches_the_kernel_in_both_conventions(export, device, tmp_path):
    layer = ones(gate=1, up=2**-7)  # h is 128, which these scales hold exactly, as they do x
    layer["gate"].input_scale[:] = layer["up"].input_scale[:] = 1 / 2688
    layer["down"].input_scale[:] = 128 / 2688
    assert result(save(tmp_path, export(layer)), device) == 128


def test_llama_with_one_scalar_for_the_stack_and_the_weight_on_the_input(device, tmp_path):
    tensors = stacked(ones(gate=1, up=1)) | {f"{PREFIX}.gate_up_proj_weight_scale_2": np.float32(2**-5)}
    save(tmp_path, tensors, LLAMA, quantization={"quant_algo": "W4A16_NVFP4"})
    assert result(tmp_path, device, weight=0.5) == np.float16(3.52319)


def test_fp8_takes_16_bit_activations_from_a_w4a4_checkpoint(tmp_path):
    save(tmp_path, modelopt(random_layer(1, 128, 16)))
    device = small_simulator("sm_90a")
    with nv.open_checkpoint(tmp_path) as checkpoint:
        assert checkpoint.moe(0, device=device).quantize_activations
        for load in functools.partial(nv.load_moe, tmp_path), checkpoint.moe:
            moe = load(0, device=device, precision="fp8")
            assert (moe.precision, moe.quantize_activations) == ("fp8", False)
            with pytest.raises(ValueError, match="quantize_activations asks for NVFP4"):
                load(0, device=device, precision="fp8", quantize_activations="computed")
