"""A layer's weights as a state dict: ModelOpt's names, with any experts stacked along the first axis."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from nvfp4_gemm import NVFP4Tensor

_MATRICES = ("gate", "up", "down")
_MATRIX_SUFFIXES = ("weight", "weight_scale", "weight_scale_2")
_SCALES_OF_X = ("gate_proj.input_scale", "up_proj.input_scale")


def keys_of(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the keys that hold each of these arguments of a functional layer's `pack`."""
    names = list(names)
    if "w" in names:
        return {name: list(_MATRIX_SUFFIXES) if name == "w" else [name] for name in names}
    keys = {
        # ModelOpt stores the scale of x with each of the matrices that multiply it.
        "input_scale": [f"{matrix}_proj.input_scale" for matrix in ("gate", "up") if matrix in names],
        "hidden_scale": ["down_proj.input_scale"],
    }
    for matrix in _MATRICES:
        keys[matrix] = [f"{matrix}_proj.{suffix}" for suffix in _MATRIX_SUFFIXES]
        keys[f"{matrix}_bias"] = [f"{matrix}_proj.bias"]
    return {name: keys[name] for name in names}


def to_state(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Turn what `unpack` returns into tensors on the CPU."""
    state: dict[str, torch.Tensor] = {}
    for name, keys in keys_of(name for name, value in arguments.items() if value is not None).items():
        value = arguments[name]
        if isinstance(value, NVFP4Tensor):
            data, scales, global_scale = map(torch.from_numpy, (value.data, value.scales, value.global_scale))
            state.update(zip(keys, (data, scales.view(torch.float8_e4m3fn), global_scale), strict=True))
        else:
            state.update((key, torch.tensor(value)) for key in keys)
    return state


def merged(current: Mapping[str, torch.Tensor], given: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Update a state with a part of another. A new scale of x replaces both copies of the old one."""
    state = dict(current)
    for key in _SCALES_OF_X:
        if key in given:
            state |= dict.fromkeys(state.keys() & _SCALES_OF_X, given[key])
    return {**state, **given}


def from_state(state: Mapping[str, torch.Tensor], names: Sequence[str]) -> dict[str, Any]:
    """Return the arguments of `pack`."""
    arguments: dict[str, Any] = {} if "w" in names else {"gate": None}
    for name, keys in keys_of(names).items():
        first, *others = (state[key].detach() for key in keys)
        if name == "w" or name in _MATRICES:
            try:
                arguments[name] = NVFP4Tensor(first, *others, scale_layout="rows")
            except (TypeError, ValueError) as error:
                raise ValueError(f"{', '.join(keys)} are not one NVFP4 tensor: {error}") from None
        else:
            # x is quantized once, so where gate's and up's scales differ it takes the one that clips less.
            arguments[name] = torch.maximum(first, *others) if others else first
    return arguments
