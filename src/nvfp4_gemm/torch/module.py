"""What our modules share: one buffer of packed weights, and standard tensors in the state dict."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch

from nvfp4_gemm import FunctionalLinear, FunctionalMoE
from nvfp4_gemm.torch import ops
from nvfp4_gemm.torch.state import from_state, keys_of, merged, to_state


class PackedModule(torch.nn.Module):
    """A subclass fills `packed`, and runs the layer on it."""

    # Tracers need it as an attribute. An eager call takes it from `_buffers`, which saves a microsecond.
    packed: torch.Tensor
    _buffers: dict[str, Any]

    def __init__(self, functional: FunctionalLinear | FunctionalMoE, description: str) -> None:
        super().__init__()
        device = "cpu" if functional.gpu is None else f"cuda:{functional.gpu}"
        packed = torch.empty(functional.weight_bytes, dtype=torch.uint8, device=device)
        # The layout is private, so `state_dict` gives standard tensors in its place.
        self.register_buffer("packed", packed, persistent=False)
        self._layer = ops.register(functional)
        self._description = description

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compile, load and check every kernel that a call on `x` of this dtype could need."""
        ops.LAYERS[self._layer].warm_up(dtype)

    def extra_repr(self) -> str:
        """Describe the layer when a model is printed."""
        return self._description

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        packed = self.packed
        super()._apply(fn, recurse)
        if self.packed.dtype != packed.dtype:  # unlike `to`, `type` also casts integers
            self.packed = packed.to(self.packed.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update((prefix + key, tensor) for key, tensor in self._state().items())

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        functional = ops.LAYERS[self._layer]
        own_keys = [key for keys in keys_of(functional.weight_names).values() for key in keys]
        # The base class runs the user's hooks, and finds every key unexpected.
        others: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, others, error_msgs
        )
        unexpected_keys += [key for key in others if key.removeprefix(prefix) not in own_keys]
        given = {key: state_dict[prefix + key] for key in own_keys if prefix + key in state_dict}
        missing_keys += [prefix + key for key in own_keys if key not in given]
        if not given:
            return
        if len(given) < len(own_keys):  # as when a checkpoint is loaded one shard at a time
            given = merged(self._state(), given)
        try:
            for key, each in given.items():
                if not isinstance(each, torch.Tensor):
                    raise TypeError(f"{key} is a {type(each).__name__}; it must be a tensor.")
            # Tensors of other devices come through the host, a few experts at a time.
            state = {
                key: each if each.device == self.packed.device else each.cpu() for key, each in given.items()
            }
            functional.pack(**from_state(state, functional.weight_names), out=self.packed)
        except (TypeError, ValueError) as error:
            error_msgs.append(
                f"{prefix.removesuffix('.') or type(self).__name__} was left as it was: {error}"
            )

    def _state(self) -> dict[str, torch.Tensor]:
        return to_state(ops.LAYERS[self._layer].unpack(self.packed))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} has a private layout, so it cannot be pickled. "
            "Store its state_dict() instead."
        )
