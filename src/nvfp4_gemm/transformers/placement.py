"""Finds the module of a transformers model that each quantized module of a checkpoint belongs in."""

import re
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from nvfp4_gemm import Checkpoint, CheckpointError, NVFP4Tensor

_FORMATS = ("NVFP4", "MXFP4")
_EXPERTS = re.compile(r"(?:^|\.)layers\.(\d+)\.(?:.*\.)?experts$")
_EXPERT_TENSORS = re.compile(r"(gate_up|up|down)_proj(_bias)?")


class Place(NamedTuple):
    stored_name: str  # in the checkpoint
    name: str  # in the model
    module: Any
    layer: int | None  # for routed experts

    def error(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self.stored_name} cannot be loaded into {type(self.module).__name__}: {reason}."
        )


class Layout(NamedTuple):
    """How a module keeps its experts, by the names of transformers' flags."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool


def is_llama4(module: Any) -> bool:
    """Its experts have none of the flags, and take no routing."""
    return type(module).__name__ == "Llama4TextExperts"


def layout_of(module: Any) -> Layout:
    if is_llama4(module):
        return Layout(has_gate=True, has_bias=False, is_transposed=True, is_concatenated=True)
    return Layout._make(getattr(module, name) for name in Layout._fields)


def find_places(
    model: Any, checkpoint: Checkpoint, key_mapping: dict[str, str] | None
) -> tuple[list[Place], list[str]]:
    """Also return the modules that the model lacks, as it does a draft model's. They may have any format."""
    transforms = get_model_conversion_mapping(model, key_mapping)
    renamings, converters = (
        [each for each in transforms if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    tensors = model.state_dict()
    layers = {name: layer for layer, name in checkpoint.expert_layers.items()}
    experts = [
        (name, module, int(found[1]))
        for name, module in model.named_modules()
        if (found := _EXPERTS.search(name))
    ]

    def dense_places(stored_name: str) -> list[Place]:
        stored_key = f"{stored_name}.weight"
        # transformers, too, keeps a name that is right without its renamings.
        for rules in ((renamings, converters), ([], [])):
            key, converter = rename_source_key(stored_key, *rules, model.base_model_prefix, tensors)
            if key in tensors:
                name = key.rpartition(".")[0]
                place = Place(stored_name, name, model.get_submodule(name), None)
                if converter is not None:
                    raise place.error(f"transformers rearranges it to make {key}. Leave it unquantized")
                return [place]
        return []

    places, unplaced = [], []
    for stored_name, stored_format in checkpoint.formats.items():
        if stored_name in layers:
            found_places = [Place(stored_name, *each) for each in experts if each[2] == layers[stored_name]]
        else:
            found_places = dense_places(stored_name)
        if not found_places:
            unplaced.append(stored_name)
            continue
        place, *others = found_places
        if stored_format not in _FORMATS:
            raise place.error(f"it is {stored_format}, and only {' and '.join(_FORMATS)} can be run")
        if others:
            raise place.error(f"it could be {place.name} or {others[0].name}")
        _check_class(place)
        places.append(place)
    return places, unplaced


def _check_class(place: Place) -> None:
    module = place.module
    if place.layer is None:
        if type(module).forward is not torch.nn.Linear.forward:
            raise place.error("that is not a plain linear layer. Leave it unquantized")
    elif not hasattr(module, "has_gate") and not is_llama4(module):
        raise place.error("that class does not have transformers' standard interface for experts")
    elif getattr(module, "has_post_expert_norm", False):
        raise place.error("each expert's result goes through a norm, which we do not compute")
    elif others := [key for key in module.state_dict() if not _EXPERT_TENSORS.fullmatch(key)]:
        raise place.error(f"its experts also use {others[0]}, which we do not compute")


def hide_from_loading(model: Any, places: list[Place]) -> None:
    """Make these modules' parameters plain attributes, which stay on the meta device.

    transformers then neither reads nor allocates them, but a model's code that initializes them still runs.
    """
    for _, name, module, _ in places:
        for key, parameter in list(module.named_parameters()):
            delattr(module, key)
            setattr(module, key, parameter.detach())
            model.all_tied_weights_keys.pop(f"{name}.{key}", None)  # a quantized head has its own weights
    names = {name for place in places for name in (place.stored_name, place.name)}
    ours = rf"(?:^|\.)(?:{'|'.join(map(re.escape, names))})\."
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), ours}


def read_linear(place: Place, checkpoint: Checkpoint) -> tuple[NVFP4Tensor, Any]:
    """Return the weights and the bias, which must be those that the model expects."""
    w, bias = checkpoint.weights(place.stored_name), checkpoint.bias(place.stored_name)
    expected = tuple(place.module.weight.shape), place.module.bias is not None
    _check_same(place, "[N, K] and bias", (w.shape, bias is not None), expected)
    return w, bias


def read_experts(place: Place, checkpoint: Checkpoint, **options: Any) -> dict[str, Any]:
    """Return the arguments of `MoE`, which must be those that the model expects."""
    assert place.layer is not None
    arguments, layout = checkpoint.moe_arguments(place.layer, **options), layout_of(place.module)
    down = place.module.down_proj.mT if layout.is_transposed else place.module.down_proj
    _, hidden_size, width = arguments["down"].shape
    is_shared_out = options.get("tensor_parallel") is not None
    found = (
        (arguments["total_experts"], hidden_size, down.shape[2] if is_shared_out else width),
        arguments["gate"] is not None,
        arguments["up_bias"] is not None,
    )
    _check_same(place, "[E, H, I], gate and bias", found, (tuple(down.shape), *layout[:2]))
    return arguments


def _check_same(place: Place, what: str, found: object, expected: object) -> None:
    if found != expected:
        raise place.error(
            f"its {what} are {found}, but config.json makes them {expected}. Correct the config"
        )
