"""Puts our modules in the place of a model's quantized ones."""

from typing import Any

import numpy as np
import torch
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

import nvfp4_gemm as nv
from nvfp4_gemm.torch import Experts, Linear
from nvfp4_gemm.torch.hardware import multiplies_fp4
from nvfp4_gemm.transformers.placement import Place, is_llama4, layout_of, read_experts, read_linear

# Values of gate and up, from where the functions differ most to beyond any family's limits.
_PROBES = np.array([-50, -12, -6, -3, -2, -1, -0.5, -0.1, 0.2, 0.7, 1.5, 3, 6, 9, 15, 50], np.float32)


class Replacer:
    """`reading` has keywords of `moe_arguments`, and `options` those of both `MoE` and `Linear`."""

    def __init__(
        self,
        device: Any,
        dtype: torch.dtype,
        quantize_activations: Any,
        reading: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        self._dtype, self._reading, self._options = dtype, reading, {**options, "device": device}
        is_exact = options["precision"] == "exact"
        if quantize_activations is None and not (is_exact and multiplies_fp4(device, options["kernel"])):
            quantize_activations = False
        self._mode = quantize_activations

    def fill_linear(self, model: Any, place: Place, checkpoint: nv.Checkpoint) -> None:
        scale = checkpoint.input_scale(place.stored_name) if self._mode in (None, True) else None
        quantizes = bool(self._mode) or scale is not None
        w, bias = read_linear(place, checkpoint)
        self._put(
            model, place, Linear(w, bias, quantize_activations=quantizes, input_scale=scale, **self._options)
        )

    def fill_experts(self, model: Any, place: Place, checkpoint: nv.Checkpoint) -> None:
        arguments = read_experts(place, checkpoint, quantize_activations=self._mode, **self._reading)
        _check_activation(place, arguments["activation"])
        if arguments["weight_on_input"] != is_llama4(place.module):
            raise place.error("it and config.json differ on whether the router's weight multiplies the input")
        self._put(model, place, Experts(nv.MoE(**arguments, **self._options)))
        if is_llama4(place.module):
            model.get_submodule(place.name.rpartition(".")[0]).__class__ = RoutingLlama4TextMoe

    def _put(self, model: Any, place: Place, module: Experts | Linear) -> None:
        if module.packed.is_cuda:
            module.warm_up(self._dtype)  # or some later prompt's length would wait for the compiler
        model.set_submodule(place.name, module)


class RoutingLlama4TextMoe(Llama4TextMoe):
    """The original gives every token to every expert, with zeros for those that were not chosen."""

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def _check_activation(place: Place, activation: nv.Activation) -> None:
    """Compare what we read from the config with the model's own code, on a grid of gates and ups."""
    module, layout, count = place.module, layout_of(place.module), len(_PROBES)
    gate, up = np.meshgrid(_PROBES, _PROBES)
    # Their code may split its input by the experts' width.
    width = module.down_proj.shape[1 if layout.is_transposed else 2]
    wide_gate, wide_up = (torch.from_numpy(np.tile(each, width // count)) for each in (gate, up))
    if not layout.has_gate:
        theirs = module.act_fn(wide_up)
    elif is_llama4(module):
        theirs = module.act_fn(wide_gate) * wide_up
    else:
        theirs = module._apply_gate(
            torch.stack([wide_gate, wide_up], 1 if layout.is_concatenated else 2).flatten(1)
        )

    # The biases are gate and up, and down is the identity, so this layer returns its activation.
    zeros = nv.quantize(np.zeros((count, count, count), np.float32))
    identity = nv.quantize(np.stack([np.eye(count, dtype=np.float32)] * count))
    inputs = np.zeros((count, count), np.float16), np.arange(count)[:, None], np.ones((count, 1), np.float32)
    first, gate_bias = (zeros, gate) if layout.has_gate else (None, None)
    ours, _ = nv.reference.moe(
        *inputs, first, zeros, identity, activation=activation, gate_bias=gate_bias, up_bias=up
    )
    if not np.allclose(ours, theirs[:, :count].numpy(), rtol=2e-3, atol=1e-4):
        raise place.error(
            f"its code does not compute {activation}. If another Activation describes it, pass that as "
            "activation=. Otherwise use dequantize=True"
        )
