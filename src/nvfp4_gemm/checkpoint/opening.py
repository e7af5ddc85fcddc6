"""A checkpoint that is opened once, to load a whole model from."""

import os
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.checkpoint.naming import Exporter
from nvfp4_gemm.checkpoint.other_formats import MXFP4, UNQUANTIZED, OtherFormat
from nvfp4_gemm.checkpoint.reading import mode_for, read_layer, read_matrix
from nvfp4_gemm.checkpoint.stored_layer import StoredLayer, only_prefix
from nvfp4_gemm.checkpoint.stored_linear import INPUT_SCALE_REMEDY, StoredLinear
from nvfp4_gemm.checkpoint.stored_model import StoredModel
from nvfp4_gemm.execution.operands import DeviceLike
from nvfp4_gemm.moe import Activation, MoE
from nvfp4_gemm.tensor import NVFP4Tensor


def open_checkpoint(path: str | os.PathLike[str]) -> "Checkpoint":
    """Open an NVFP4 or MXFP4 checkpoint, with or without experts. Its names and configs are parsed once.

    Parameters
    ----------
    path
        A folder with config.json and safetensors files. A shard is needed only once it is read from.

    Returns
    -------
    Checkpoint
        Use it in a `with` statement, or close it. What was read from it outlives it.

    Raises
    ------
    CheckpointError
        If the folder is no checkpoint, or its quantization has a method or a setting that is not known.
    """
    return Checkpoint(path)


class Checkpoint:
    """What `open_checkpoint` returns. A module is named as its tensors are, without their ending."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        model = StoredModel(path)
        model.quantization.check()
        self._stored: StoredModel | None = model
        self._formats: dict[str, str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the names and headers, which take tens of MB for a large model."""
        self._stored = self._formats = None

    @property
    def expert_layers(self) -> Mapping[int, str]:
        """The layers that have routed experts, in order, each with the module that holds them."""
        model = self._model()
        return {layer: only_prefix(model, layer)[0] for layer in model.layers}

    @property
    def formats(self) -> Mapping[str, str]:
        """The format of every quantized module: "NVFP4", "MXFP4", or the name of one that cannot be read.

        A layer's routed experts are one module. This reads the header of every shard.
        """
        model = self._model()
        if self._formats is None:
            self._formats = {module: name for module, name in _formats(model) if name}
        return MappingProxyType(self._formats)

    def moe(
        self,
        layer: int,
        *,
        quantize_activations: bool | Literal["computed"] | None = None,
        activation: Activation | str | None = None,
        experts: range | None = None,
        tensor_parallel: tuple[int, int] | None = None,
        kernel: str | None = None,
        device: DeviceLike = None,
        stream: Any = None,
        precision: str = "exact",
    ) -> MoE:
        """Load the routed experts of one layer. The arguments are those of `load_moe`."""
        arguments = self.moe_arguments(
            layer,
            quantize_activations=mode_for(quantize_activations, precision),
            activation=activation,
            experts=experts,
            tensor_parallel=tensor_parallel,
        )
        return MoE(**arguments, kernel=kernel, device=device, stream=stream, precision=precision)

    def moe_arguments(
        self,
        layer: int,
        *,
        quantize_activations: bool | Literal["computed"] | None = None,
        activation: Activation | str | None = None,
        experts: range | None = None,
        tensor_parallel: tuple[int, int] | None = None,
    ) -> dict[str, Any]:
        """Read what `moe` gives to `MoE`, by the names of its arguments, into host memory. It needs no GPU.

        "gate", "up" and "down" are stacks of `NVFP4Tensor`, and what the layer lacks is None.
        """
        found = read_layer(
            self._model(),
            layer,
            quantize_activations=quantize_activations,
            activation=activation,
            experts=experts,
            tensor_parallel=tensor_parallel,
        )
        return dict(vars(found))

    def weights(self, module: str) -> NVFP4Tensor:
        """Read the `[N, K]` weights of a dense FP4 module into host memory."""
        return read_matrix(self._linear(module).matrix())

    def bias(self, module: str) -> NDArray[np.float32] | None:
        """Read the `[N]` bias of a dense FP4 module, if it has one."""
        linear = self._linear(module)
        return linear.matrix().bias() if linear.has_bias else None

    def input_scale(self, module: str) -> float | None:
        """Read the multiplying global scale of a dense FP4 module's input, or None if it is weight-only."""
        linear = self._linear(module)
        return float(linear.matrix().input_scale(INPUT_SCALE_REMEDY)) if linear.is_w4a4 else None

    def _linear(self, module: str) -> StoredLinear:
        linear = StoredLinear(self._model(), module)
        if other := linear.other_format():
            raise other.error()
        return linear

    def _model(self) -> StoredModel:
        if self._stored is None:
            raise ValueError("The checkpoint is closed. Read from it inside its `with`, or open it again.")
        self._stored.folder.retry_files()
        return self._stored


def _formats(model: StoredModel) -> Iterator[tuple[str, str | None]]:
    for number in model.layers:
        layer = StoredLayer(model, number)
        yield layer.prefix, _format(layer.other_format(range(layer.total_experts)), layer.exporter)
    for module in model.dense_modules:
        linear = StoredLinear(model, module)
        yield module, _format(linear.other_format(), linear.exporter)


def _format(other: OtherFormat | None, exporter: Exporter) -> str | None:
    if other is None:
        return MXFP4 if exporter.is_mxfp4 else "NVFP4"
    if other.name.startswith(UNQUANTIZED):
        # Only NVFP4 has global scales, so beside one, some of the module was quantized.
        return None if exporter.is_mxfp4 else f"partly {other.name}"
    return other.name
