"""Decides which of vLLM's layers run on our kernels."""

import functools
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe import RoutedExperts, routed_experts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization import resolve_quant_method
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsLinearMethod,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4 import (  # noqa: E501
    CompressedTensorsW4A4Nvfp4MoEMethod,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import CompressedTensorsW4A4Fp4
from vllm.model_executor.layers.quantization.modelopt import ModelOptLinearMethod, ModelOptNvFp4FusedMoE
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static
from vllm.platforms import current_platform

from nvfp4_gemm.vllm.methods import (
    COMPRESSED_TENSORS,
    MODELOPT,
    ExpertsMethod,
    LinearMethod,
    ModelOptExpertsMethod,
    activation_of,
)

_CONFIGS = ("modelopt_fp4", "modelopt_mixed", "compressed-tensors")
_DTYPES = (torch.float16, torch.bfloat16)
_UNQUANTIZED = (type(None), linear.UnquantizedLinearMethod, UnquantizedFusedMoEMethod)

_logger = init_logger("vllm.nvfp4_gemm")


def install(precision: str) -> None:
    """vLLM has no registry for NVFP4 backends, so we replace the function that gives a layer its method."""
    for module in (linear, routed_experts, vocab_parallel_embedding):
        module.resolve_quant_method = functools.partial(choose_method, precision=precision)


def choose_method(quant_config: Any, layer: torch.nn.Module, prefix: str, precision: str) -> Any:
    reason = _model_refusal(quant_config)
    if reason is None:
        # vLLM reads the checkpoint's config for us. Its own backends need not exist, or fit the layer.
        with skip_checkpoint_backend_selection():
            stock = quant_config.get_quant_method(layer, prefix)
        if isinstance(stock, _UNQUANTIZED):
            return resolve_quant_method(quant_config, layer, prefix)
        is_moe = isinstance(layer, RoutedExperts)
        method = _our_method(stock, layer, precision)
        if method is None:
            reason = "some layers are not plain NVFP4 experts or linears"
        else:
            reason = _experts_refusal(layer) if is_moe else _linear_refusal(layer)
        if reason is None:
            _logger.info_once("nvfp4-gemm runs NVFP4 %s.", "experts" if is_moe else "linears")
            return method
    _logger.warning_once("nvfp4-gemm steps aside where %s.", reason)
    return resolve_quant_method(quant_config, layer, prefix)


def _our_method(stock: Any, layer: torch.nn.Module, precision: str) -> ExpertsMethod | LinearMethod | None:
    """The types must be exact, since a subclass computes something else."""
    kind = type(stock)
    if kind is ModelOptNvFp4FusedMoE and stock.quant_config.group_size == 16:
        # We have no scale for each token, and 16-bit activations are at least as accurate.
        is_w4a4 = not (stock.use_a16 or stock.per_token_activation)
        return ModelOptExpertsMethod(stock, MODELOPT, is_w4a4, _device(), precision)
    if kind is CompressedTensorsW4A4Nvfp4MoEMethod:
        return ExpertsMethod(stock, COMPRESSED_TENSORS, not stock.use_a16, _device(), precision)
    if kind is ModelOptLinearMethod and stock.spec.weight == kNvfp4Static and stock.ctx.group_size == 16:
        return LinearMethod(stock, MODELOPT, stock.spec.activation is not None, _device(), precision)
    if kind is CompressedTensorsLinearMethod and type(layer.scheme) is CompressedTensorsW4A4Fp4:
        return LinearMethod(stock, COMPRESSED_TENSORS, not layer.scheme.use_a16, _device(), precision)
    return None


def _device() -> Any:
    """Return the number of this worker's GPU, or None if it has none that runs our kernels."""
    is_usable = current_platform.is_cuda() and current_platform.has_device_capability(80)
    return torch.cuda.current_device() if is_usable else None


def _model_refusal(quant_config: Any) -> str | None:
    name, offload = quant_config.get_name(), get_current_vllm_config().offload_config
    return _first(
        (name not in _CONFIGS, f"the quantization is {name}"),
        (quant_config.online_quantization_config is not None, "vLLM quantizes as it loads"),
        (_device() is None, "there is no NVIDIA GPU of compute capability 8.0 or later"),
        (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size, "weights are offloaded"),
    )


def _experts_refusal(layer: RoutedExperts) -> str | None:
    moe, placement = layer.moe_config, layer.expert_map_manager
    ranks, width = moe.moe_parallel_config, moe.intermediate_size_per_partition
    # For a method like ours vLLM moves the tokens itself, but only with its default backend.
    is_dispatched = ranks.use_ag_rs_all2all_kernels and ranks.pcp_size == 1
    is_range = placement.placement_strategy == "linear" and not placement.num_fused_shared_experts
    return _first(
        (type(layer) is not RoutedExperts, f"experts are a {type(layer).__name__}"),
        (moe.moe_backend != "auto", f"the MoE backend is {moe.moe_backend}"),
        (activation_of(moe) is None, f"the experts' activation is {moe.activation.value}"),
        (moe.in_dtype not in _DTYPES, f"activations are {moe.in_dtype}"),
        (moe.has_bias, "experts have biases"),
        (moe.is_lora_enabled, "experts have LoRA adapters"),
        (width % 16, f"a rank's expert width is {width}, which is no multiple of 16"),
        (ranks.enable_eplb, "experts are load-balanced"),
        (ranks.use_ep and not is_range, "a rank's experts are not one range"),
        (
            ranks.use_passthrough_all2all or (ranks.use_all2all_kernels and not is_dispatched),
            f"experts must exchange tokens themselves, through {ranks.all2all_backend}",
        ),
    )


def _linear_refusal(layer: torch.nn.Module) -> str | None:
    dtype = getattr(layer, "params_dtype", torch.get_default_dtype())  # an output head has none yet
    backend = get_current_vllm_config().kernel_config.linear_backend
    return _first(
        (backend != "auto", f"the linear backend is {backend}"),
        (dtype not in _DTYPES, f"activations are {dtype}"),
    )


def _first(*reasons: tuple[object, str]) -> str | None:
    return next((reason for applies, reason in reasons if applies), None)
