"""NVFP4_GEMM_VLLM=fp8."""

import pytest
import torch
from moe.layers import assert_right
from vllm import envs
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm_plugin.layers import as_rank, finish, load_linear, simulated_only, to_numpy, to_torch
from vllm_plugin.test_experts import INPUTS, WEIGHTS, result_of
from vllm_plugin.test_linears import W, X, new

import nvfp4_gemm.vllm
from nvfp4_gemm import reference

FP8 = {"precision": "fp8"}


@pytest.fixture(autouse=True)
def in_fp8():
    with as_rank():  # vLLM registers its plugins once, and that must not come later
        pass
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVFP4_GEMM_VLLM", "fp8")
        nvfp4_gemm.vllm.register()
        yield
    nvfp4_gemm.vllm.register()


def test_experts_and_linears_of_a_w4a4_checkpoint():
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("this GPU has no FP8 kernel")
    with as_rank(kernel="hopper") as config:
        y = result_of(config, "modelopt", is_w4a4=True)
        dense = finish(load_linear(new(ReplicatedLinear, "modelopt", 32), "modelopt", {None: W}))
        found = to_numpy(dense(to_torch(X)))
    assert_right(y, INPUTS, WEIGHTS, **FP8)
    with pytest.raises(AssertionError):
        assert_right(y, INPUTS, WEIGHTS)
    product = X, reference.decode(W.data, W.scales), W.global_scale
    bound = reference.error_bound(*product, dtype=X.dtype, **FP8)
    assert reference.within_bound(found, reference.gemm(*product, **FP8), bound).all()
    assert not reference.within_bound(found, reference.gemm(*product), bound).all()


def test_compiled_models_are_cached_apart():
    assert envs.compile_factors()["NVFP4_GEMM_VLLM"] == "fp8"


@simulated_only
def test_another_gpu_refuses():
    with (
        as_rank(kernel="blackwell_1cta") as config,
        pytest.raises(ValueError, match="needs the hopper kernel"),
    ):
        result_of(config, "modelopt", is_w4a4=True)
