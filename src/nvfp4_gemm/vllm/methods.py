"""Quantization methods that let vLLM's own create and load a layer's weights, and then take those over."""

import itertools
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from nvfp4_gemm import Activation, MoE, NVFP4Tensor
from nvfp4_gemm.torch import Experts, Linear
from nvfp4_gemm.torch.hardware import multiplies_fp4

_E4M3_NAN = 0x7F


class Format(NamedTuple):
    """vLLM's names for the parameters of a checkpoint's format."""

    values: str
    weight_scale: str
    input_scale: str
    divides: bool

    def factors(self, layer: torch.nn.Module, name: str) -> torch.Tensor:
        """Return global scales that multiply, on the host."""
        scales = getattr(layer, name).data.cpu()
        return 1 / scales if self.divides else scales


MODELOPT = Format("weight", "weight_scale_2", "input_scale", divides=False)
COMPRESSED_TENSORS = Format("weight_packed", "weight_global_scale", "input_global_scale", divides=True)


def activation_of(moe: Any) -> Activation | None:
    """Return what vLLM's `apply_moe_activation` computes for a `FusedMoEConfig`, or None if we cannot."""
    limit = moe.swiglu_limit or None
    match moe.activation:
        case MoEActivation.SILU | MoEActivation.SWIGLUOAI_UNINTERLEAVE:
            alpha, offset = moe.swiglu_alpha or 1.0, moe.swiglu_beta or 0.0
            return Activation("silu", limit=limit, alpha=alpha, up_offset=offset)
        case MoEActivation.SWIGLUSTEP:
            return Activation("silu", limit=limit or 7.0, limit_after=True)
        case MoEActivation.SITU:
            up_softcap = max(moe.activation_situ_linear_beta or 0, 0) or None
            return Activation("silu", gate_softcap=moe.activation_situ_beta, up_softcap=up_softcap)
        case MoEActivation.SWIGLUOAI:  # gate's and up's rows alternate, so each has half of both scales
            return None
    return None if limit else Activation(moe.activation.value.removesuffix("_no_mul"))


class ExpertsMethod(FusedMoEMethodBase):
    """Runs a rank's routed experts. Routing, shared experts and communication stay vLLM's."""

    def __init__(self, stock: Any, stored_as: Format, is_w4a4: bool, device: Any, precision: str) -> None:
        super().__init__(stock.moe)
        self._stock, self._format, self._device = stock, stored_as, device
        self._precision = precision
        self._quantizes = is_w4a4 and precision == "exact" and multiplies_fp4(device)

    def create_weights(self, layer: torch.nn.Module, *arguments: Any, **keywords: Any) -> None:
        self._stock.create_weights(layer, *arguments, **keywords)

    def get_fused_moe_quant_config(self, layer: torch.nn.Module) -> None:
        return None

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        _refuse_reloading(layer)
        moe = self._moe(layer)
        _release(layer, ("w13_", "w2_"), self._format)
        layer.nvfp4_gemm = Experts(moe)
        layer.nvfp4_gemm.warm_up(self.moe.in_dtype)

    def apply(
        self,
        layer: torch.nn.Module,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        return layer.nvfp4_gemm(x, topk_ids, topk_weights)

    def _moe(self, layer: torch.nn.Module) -> MoE:
        names = self._format

        def matrices(prefix: str, count: int) -> list[NVFP4Tensor]:
            values = getattr(layer, prefix + names.values).data.chunk(count, dim=1)
            scales = getattr(layer, prefix + "weight_scale").data.chunk(count, dim=1)
            factors = names.factors(layer, prefix + names.weight_scale).view(-1, count).T.contiguous()
            return [
                NVFP4Tensor(*parts, scale_layout="rows")
                for parts in zip(values, scales, factors, strict=True)
            ]

        *gate, up = matrices("w13_", 2 if self.moe.is_act_and_mul else 1)
        (down,) = matrices("w2_", 1)
        activation = activation_of(self.moe)
        assert activation is not None
        input_scale = hidden_scale = None
        if self._quantizes:
            # Gate and up multiply the same quantized rows, and the larger scale clips neither's range.
            input_scale = names.factors(layer, "w13_" + names.input_scale).amax(dim=1)
            hidden_scale = names.factors(layer, "w2_" + names.input_scale)
        return MoE(
            gate[0] if gate else None,
            up,
            down,
            activation=activation,
            quantize_activations=self._quantizes,
            input_scale=input_scale,
            hidden_scale=hidden_scale,
            weight_on_input=layer.apply_router_weight_on_input,
            first_expert=0 if layer.expert_map is None else layer.expert_map.tolist().index(0),
            total_experts=max(layer.global_num_experts, layer.local_num_experts),
            device=self._device,
            precision=self._precision,
        )


class ModelOptExpertsMethod(ExpertsMethod):
    """vLLM's weight loader knows the format by the word ModelOpt in this name."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return True


@register_weight_loader_v2_supported_method
class LinearMethod(LinearMethodBase):
    """Runs a rank's share of a dense layer."""

    def __init__(self, stock: Any, stored_as: Format, is_w4a4: bool, device: Any, precision: str) -> None:
        self._stock, self._format, self._device = stock, stored_as, device
        self._precision = precision
        self._quantizes = is_w4a4 and precision == "exact" and multiplies_fp4(device)

    def create_weights(self, layer: torch.nn.Module, *arguments: Any, **keywords: Any) -> None:
        with skip_checkpoint_backend_selection():
            self._stock.create_weights(layer, *arguments, **keywords)
        layer.weight_scale.data.view(torch.uint8).fill_(_E4M3_NAN)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        _refuse_reloading(layer)
        if (layer.weight_scale.data.view(torch.uint8) == _E4M3_NAN).any():
            raise ValueError(
                f"{layer.prefix} has block scales that are NaN or were never loaded. "
                "If the checkpoint does not quantize it, add it to the config's list of ignored modules."
            )
        layer.nvfp4_gemm = self._linears(layer)
        _release(layer, ("",), self._format)
        for linear in layer.nvfp4_gemm:
            linear.warm_up(layer.params_dtype)

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        results = [linear(x) for linear in layer.nvfp4_gemm]
        y = results[0] if len(results) == 1 else torch.cat(results, dim=-1)
        return y if bias is None else y + bias

    def _linears(self, layer: torch.nn.Module) -> torch.nn.ModuleList:
        """vLLM joins matrices such as q, k and v. They stay joined only where their global scales agree."""
        names = self._format
        values, scales = getattr(layer, names.values).data, layer.weight_scale.data
        factors = names.factors(layer, names.weight_scale).tolist()
        input_scales = (
            names.factors(layer, names.input_scale).tolist() if self._quantizes else [None] * len(factors)
        )
        parts = [part for part in zip(layer.logical_widths, factors, input_scales, strict=True) if part[0]]
        linears, start = torch.nn.ModuleList(), 0
        for (factor, input_scale), joined in itertools.groupby(parts, key=lambda part: part[1:]):
            stop = start + sum(part[0] for part in joined)
            linear = Linear(
                NVFP4Tensor(values[start:stop], scales[start:stop], factor, scale_layout="rows"),
                quantize_activations=self._quantizes,
                input_scale=input_scale,
                batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
                device=self._device,
                precision=self._precision,
            )
            linears.append(linear)
            start = stop
        return linears


def _refuse_reloading(layer: torch.nn.Module) -> None:
    if hasattr(layer, "nvfp4_gemm"):
        raise RuntimeError("nvfp4-gemm cannot reload weights. Start vLLM again, or unset NVFP4_GEMM_VLLM.")


def _release(layer: torch.nn.Module, prefixes: tuple[str, ...], names: Format) -> None:
    """Free vLLM's copy. Its parameters stay, with no elements, as it reads their types and devices."""
    for prefix in prefixes:
        values, scales = getattr(layer, prefix + names.values), getattr(layer, prefix + "weight_scale")
        values.data, scales.data = values.data.new_empty(0), scales.data.new_empty(0)
        setattr(layer, prefix + "weight", values)  # after loading, vLLM has this name for every format
    # The next layer is packed in the driver's memory, which torch's cache would otherwise use up.
    torch.cuda.empty_cache()
