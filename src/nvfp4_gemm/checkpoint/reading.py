"""Reads a dense matrix, a layer's experts or a rank's share of them into host arrays. It needs no device."""

import inspect
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.checkpoint import mxfp4
from nvfp4_gemm.checkpoint.errors import printable, shortened
from nvfp4_gemm.checkpoint.matrix import BLOCK_BYTES, Matrix
from nvfp4_gemm.checkpoint.shards import held_blocks, held_experts
from nvfp4_gemm.checkpoint.stored_layer import DOWN, GATE, INPUT_SCALE_REMEDY, UP, StoredLayer
from nvfp4_gemm.checkpoint.stored_model import StoredModel
from nvfp4_gemm.execution.arguments import precision_name, whole_number
from nvfp4_gemm.formats import BLOCK_VALUES
from nvfp4_gemm.moe.activation import Activation, as_activation
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.tensor import NVFP4Tensor

Floats = NDArray[np.float32]
Conversions = list[tuple[str, mxfp4.Conversion]]

# One core cannot copy from the page cache at the memory's speed, nor keep a fast disk busy.
_MOST_THREADS = 8
_BYTES_FOR_A_THREAD = 12 << 20


@dataclass(frozen=True)
class HostLayer:
    """The arguments of `MoE` that a checkpoint decides, under their names there."""

    gate: NVFP4Tensor | None
    up: NVFP4Tensor
    down: NVFP4Tensor
    activation: Activation
    quantize_activations: bool
    input_scale: Floats | None
    hidden_scale: Floats | None
    gate_bias: Floats | None
    up_bias: Floats | None
    down_bias: Floats | None
    weight_on_input: bool
    first_expert: int
    total_experts: int


def read_layer(
    path: str | os.PathLike[str] | StoredModel,
    layer: int,
    *,
    quantize_activations: bool | Literal["computed"] | None = None,
    activation: Activation | str | None = None,
    experts: range | None = None,
    tensor_parallel: tuple[int, int] | None = None,
) -> HostLayer:
    """The arguments are those of `load_moe`, but `path` may be a checkpoint that is already open."""
    layer = whole_number(layer, "layer", 0, LARGEST_SIZE)
    _check_choice(quantize_activations)
    model = path if isinstance(path, StoredModel) else StoredModel(path, only_layer=layer)
    model.config.check_family()
    stored = StoredLayer(model, layer)
    held = held_experts(experts, stored.total_experts)
    if other := stored.other_format(held):
        raise other.error()
    model.quantization.check()
    stored.check_names()
    projections = stored.projections(activation is not None or model.config.may_lack_gate)
    if activation is None:
        activation = model.config.activation(layer)
    activation = as_activation(activation, is_gated=GATE in projections)

    first_up = stored.matrix(UP, held[0])
    matrices = {part: [stored.matrix(part, expert, first_up) for expert in held] for part in projections}
    blocks = held_blocks(tensor_parallel, matrices[DOWN][0].blocks)
    width = range(blocks.start * BLOCK_VALUES, blocks.stop * BLOCK_VALUES)

    is_w4a4 = stored.is_w4a4 if quantize_activations is None else bool(quantize_activations)
    input_scale = hidden_scale = None
    if is_w4a4 and stored.is_w4a4 and quantize_activations != "computed":
        scales = {
            part: np.array([matrix.input_scale(INPUT_SCALE_REMEDY) for matrix in stack])
            for part, stack in matrices.items()
        }
        # Gate and up multiply the same quantized rows. The larger scale clips neither's calibrated range.
        input_scale, hidden_scale = np.maximum(scales[UP], scales.get(GATE, 0)), scales[DOWN]

    weights, biases = {}, {}
    conversions: Conversions = []
    for part, stack in matrices.items():
        rows, columns = (range(stack[0].rows), blocks) if part == DOWN else (width, range(stack[0].blocks))
        weights[part] = read_stack(stack, rows, columns, conversions)
        # The ranks' outputs are summed, so only the first adds the down bias.
        if stored.has_biases and (part != DOWN or blocks.start == 0):
            biases[part] = np.stack([matrix.bias()[rows.start : rows.stop] for matrix in stack])
    _warn_of_rounding(conversions)
    return HostLayer(
        gate=weights.get(GATE),
        up=weights[UP],
        down=weights[DOWN],
        activation=activation,
        quantize_activations=is_w4a4,
        input_scale=input_scale,
        hidden_scale=hidden_scale,
        gate_bias=biases.get(GATE),
        up_bias=biases.get(UP),
        down_bias=biases.get(DOWN),
        weight_on_input=model.config.weight_on_input,
        first_expert=held.start,
        total_experts=stored.total_experts,
    )


def mode_for(quantize_activations: Any, precision: Any) -> Any:
    """Return the `quantize_activations` to read a layer with. Only an exact layer follows the checkpoint."""
    _check_choice(quantize_activations)
    return quantize_activations if precision_name(precision, bool(quantize_activations)) == "exact" else False


def read_matrix(matrix: Matrix) -> NVFP4Tensor:
    conversions: Conversions = []
    stack = read_stack([matrix], range(matrix.rows), range(matrix.blocks), conversions)
    _warn_of_rounding(conversions)
    return NVFP4Tensor(stack.data[0], stack.scales[0], stack.global_scale.reshape(()), scale_layout="rows")


def read_stack(stack: list[Matrix], rows: range, blocks: range, conversions: Conversions) -> NVFP4Tensor:
    """Those of the matrices that are MXFP4 are added to `conversions`."""
    scales = np.empty((len(stack), len(rows), len(blocks)), np.uint8)
    data = np.empty((len(stack), len(rows), len(blocks) * BLOCK_BYTES), np.uint8)
    global_scales = np.array(
        [0 if matrix.is_mxfp4 else matrix.global_scale() for matrix in stack], np.float32
    )

    def read(expert: int) -> mxfp4.Conversion | None:
        return stack[expert].read(data[expert], scales[expert], rows, blocks)

    threads = min(_MOST_THREADS, os.cpu_count() or 1, len(stack), data.nbytes // _BYTES_FOR_A_THREAD)
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        for expert, conversion in enumerate((pool.map if threads > 1 else map)(read, range(len(stack)))):
            if conversion:
                global_scales[expert] = conversion.global_scale
                conversions.append((shortened(stack[expert].values.name), conversion))
    return NVFP4Tensor(data, scales, global_scales, scale_layout="rows")


def _warn_of_rounding(conversions: Conversions) -> None:
    if message := mxfp4.describe_rounding(conversions):
        modules = (frame.frame.f_globals.get("__name__", "") for frame in inspect.stack(0))
        caller = next(depth for depth, name in enumerate(modules, 1) if not name.startswith(__package__))
        warnings.warn(printable(message), RuntimeWarning, stacklevel=caller)


def _check_choice(quantize_activations: Any) -> None:
    is_computed = isinstance(quantize_activations, str) and quantize_activations == "computed"
    if not is_computed and not isinstance(quantize_activations, bool | np.bool_ | None):
        raise ValueError(
            f'quantize_activations={quantize_activations!r} must be None, False, True or "computed". '
            "Omit it to follow the checkpoint."
        )
