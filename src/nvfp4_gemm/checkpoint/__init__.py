"""Loads the experts and dense weights of FP4 checkpoints. reading.py does so with no device."""

import os
from typing import Any, Literal

from nvfp4_gemm.checkpoint.errors import CheckpointError
from nvfp4_gemm.checkpoint.opening import Checkpoint, open_checkpoint
from nvfp4_gemm.checkpoint.reading import mode_for, read_layer
from nvfp4_gemm.execution.operands import DeviceLike
from nvfp4_gemm.moe import Activation, MoE

__all__ = ["Checkpoint", "CheckpointError", "load_moe", "open_checkpoint"]


def load_moe(
    path: str | os.PathLike[str],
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
    """Load the routed experts of one layer of an NVFP4 or MXFP4 checkpoint.

    The router, shared experts and `routed_scaling_factor` are left to the caller. For several layers,
    `open_checkpoint` is quicker.

    Parameters
    ----------
    path
        A folder with config.json and safetensors files. Only the shards that hold what is loaded are needed.
    layer
        The N of the tensors' `layers.N`.
    quantize_activations
        None follows the checkpoint. False is W4A16. True is W4A4 with the checkpoint's activation scales, or
        with computed ones if it is weight-only. "computed" is W4A4 with computed scales in any case.
    activation
        What the experts compute, as for `MoE`. The default is what config.json says.
    experts
        The experts to hold. The layer takes the whole model's ids, and other experts add nothing.
    tensor_parallel
        `(rank, ranks)`: hold this rank's part of each expert's width, in whole blocks of 16.
        With this or `experts`, the ranks' outputs sum to the whole layer's.
    kernel, device, stream, precision
        As for `MoE`. "fp8" takes 16-bit activations, so by default it ignores a checkpoint's W4A4.

    Returns
    -------
    MoE
        It takes float16 or bfloat16 `[T, H]`, with the whole model's expert ids.

    Raises
    ------
    CheckpointError
        If what is asked for is missing, damaged or in another format.
    """
    arguments = read_layer(
        path,
        layer,
        quantize_activations=mode_for(quantize_activations, precision),
        activation=activation,
        experts=experts,
        tensor_parallel=tensor_parallel,
    )
    return MoE(**vars(arguments), kernel=kernel, device=device, stream=stream, precision=precision)
