"""The switch, and the layers that the plugin leaves to vLLM."""

import logging
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from vllm import envs, logger
from vllm.config import KernelConfig, OffloadConfig, UVAOffloadConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptMixedPrecisionConfig
from vllm.plugins import load_general_plugins
from vllm_plugin.layers import PLACE, PREFIX, as_rank, each_format, new_experts, quant_config

import nvfp4_gemm.vllm
from nvfp4_gemm.vllm import methods, selection


@pytest.fixture
def warnings():
    """The plugin's warnings, as if nothing had been logged before."""
    load_general_plugins()
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logger._print_warning_once.cache_clear()
    with mock.patch.object(logging.getLogger("vllm.nvfp4_gemm"), "handlers", [handler]):
        yield lines


def new_linear(config, name="proj"):
    with PLACE:
        return ReplicatedLinear(64, 32, quant_config=config, prefix=f"{PREFIX}.{name}")


@pytest.mark.parametrize("setting", [None, "0"])
def test_it_imports_nothing_while_it_is_off(setting):
    program = (
        "import importlib.metadata, sys\n"
        "importlib.metadata.entry_points(group='vllm.general_plugins')['nvfp4_gemm'].load()()\n"
        "assert not {'torch', 'vllm'} & set(sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "NVFP4_GEMM_VLLM"}
    environment |= {"NVFP4_GEMM_VLLM": setting} if setting else {}
    finished = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert (finished.returncode, finished.stdout + finished.stderr) == (0, "")


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("NVFP4_GEMM_VLLM", "off")
    with pytest.raises(ValueError, match="NVFP4_GEMM_VLLM is 'off'"):
        nvfp4_gemm.vllm.register()


@pytest.mark.parametrize(
    "release, is_known", [("0.36.2+cu130", True), ("0.35.9", False), ("0.37.0", False), ("0.360", False)]
)
def test_only_a_known_vllm_is_touched(release, is_known, warnings):
    with mock.patch("nvfp4_gemm.vllm.version", return_value=release), mock.patch.object(selection, "install"):
        nvfp4_gemm.vllm.register()
        assert selection.install.called == is_known
    (line,) = warnings
    assert (
        "is switched on" if is_known else f"steps aside: it knows vLLM 0.36, and this is {release}"
    ) in line


def test_compiled_models_are_cached_apart_from_those_without_the_plugin():
    nvfp4_gemm.vllm.register()
    assert envs.compile_factors()["NVFP4_GEMM_VLLM"] == "1"


@each_format
def test_unquantized_layers_stay_so_in_silence(format, warnings):
    with as_rank():
        layer = new_linear(quant_config(format, ignore=[f"{PREFIX}.proj"]))
    assert type(layer.quant_method) is UnquantizedLinearMethod and not warnings


class OwnRoutedExperts(RoutedExperts):
    pass


class LeftToVllm(Exception):
    """vLLM's own NVFP4 backends need its compiled kernels, so the tests stop where it would choose one."""


def assert_steps_aside(make_layer, reason, warnings):
    with mock.patch.object(selection, "resolve_quant_method", side_effect=LeftToVllm):
        for _ in range(2):
            with pytest.raises(LeftToVllm):
                make_layer()
    assert len(warnings) == 1 and warnings[0].startswith("nvfp4-gemm steps aside where")
    assert reason in warnings[0]


@each_format
@pytest.mark.parametrize(
    "reason, settings, options",
    [
        ("activation is swigluoai", {}, {"activation": "swigluoai"}),
        ("activation is gelu", {}, {"activation": "gelu", "swiglu_limit": 7}),
        ("biases", {}, {"has_bias": True}),
        ("OwnRoutedExperts", {}, {"routed_experts_cls": OwnRoutedExperts}),
        ("width is 24", {"ranks": 2}, {"width": 48}),
        ("torch.float32", {"dtype": torch.float32}, {}),
        ("backend is marlin", {"kernel_config": KernelConfig(moe_backend="marlin")}, {}),
        ("offloaded", {"offload_config": OffloadConfig(uva=UVAOffloadConfig(cpu_offload_gb=1))}, {}),
    ],
)
def test_experts_that_we_cannot_run(format, reason, settings, options, warnings):
    with as_rank(**settings):
        assert_steps_aside(lambda: new_experts(quant_config(format), **options), reason, warnings)


@pytest.mark.parametrize(
    "reason, parallel, options",
    [
        ("load-balanced", {"enable_eplb": True}, {}),
        ("not one range", {"expert_placement_strategy": "round_robin"}, {"num_expert_group": 5}),
        (
            "through deepep_low_latency",
            {"all2all_backend": "deepep_low_latency"},
            {"is_sequence_parallel": True},
        ),
    ],
)
def test_expert_parallelism_that_we_cannot_run(reason, parallel, options, warnings):
    with as_rank(0, 2, expert_parallel=True) as config:
        vars(config.parallel_config).update(parallel)
        assert_steps_aside(lambda: new_experts(quant_config("modelopt"), **options), reason, warnings)


def test_another_quantization(warnings):
    with as_rank():
        assert_steps_aside(lambda: new_linear(Fp8Config(True)), "the quantization is fp8", warnings)


def test_float32_linears(warnings):
    with as_rank(dtype=torch.float32):
        assert_steps_aside(lambda: new_linear(quant_config("modelopt")), "torch.float32", warnings)


def test_no_gpu(warnings):
    with as_rank(), mock.patch.object(selection, "_device", return_value=None):
        assert_steps_aside(lambda: new_linear(quant_config("modelopt")), "no NVIDIA GPU", warnings)


def test_a_chosen_linear_backend_leaves_us_the_experts(warnings):
    with as_rank(kernel_config=KernelConfig(linear_backend="marlin")):
        config = quant_config("modelopt")
        assert_steps_aside(lambda: new_linear(config), "linear backend is marlin", warnings)
        assert isinstance(new_experts(config).routed_experts.quant_method, methods.ExpertsMethod)


def test_of_mixed_precisions_only_nvfp4_is_taken(warnings):
    algorithms = {"experts": "NVFP4", "fp4": "W4A16_NVFP4", "fp8": "FP8"}
    layers = {f"{PREFIX}.{name}": {"quant_algo": each, "group_size": 16} for name, each in algorithms.items()}
    config = ModelOptMixedPrecisionConfig.from_config(
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    )
    with as_rank():
        assert isinstance(new_experts(config).routed_experts.quant_method, methods.ExpertsMethod)
        assert isinstance(new_linear(config, "fp4").quant_method, methods.LinearMethod)
        assert_steps_aside(lambda: new_linear(config, "fp8"), "not plain NVFP4", warnings)
