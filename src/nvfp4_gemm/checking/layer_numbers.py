"""The numbers of a layer case, on the host."""

import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from nvfp4_gemm import formats
from nvfp4_gemm.checking.layer_case import Known, LayerCase, LayerWay
from nvfp4_gemm.checking.products import CODE_OF_ONE, SCALE_OF_ONE, write_special_rows
from nvfp4_gemm.planning.problem import SCALE_K
from nvfp4_gemm.runtime.arrays import numpy_dtype
from nvfp4_gemm.tensor import NVFP4Tensor

_SCALE_BYTES = (0x30, 0x40)  # 0.5 to 1.875
_WEIGHT_RMS = 3.4  # of random codes under those
_SCALE_EXPONENT = 0xF8


class LayerNumbers(NamedTuple):
    layer: dict[str, Any]  # the arguments that `MoE` and `reference.moe` share
    x: NDArray[Any]
    expert_ids: NDArray[Any]
    expert_weights: NDArray[Any]
    router_logits: NDArray[np.float32]


def numbers_of(case: LayerCase, way: LayerWay) -> LayerNumbers:
    random = np.random.default_rng(zlib.crc32(case.name.encode()))
    rows, choices = (case.tokens, case.hidden_size), (case.tokens, case.top_k)
    if case.known is None:
        # Tokens differ in size, so that no two experts compute the same global scale.
        x = random.standard_normal(rows) * random.uniform(0.5, 1.5, (case.tokens, 1))
        layer = _random_layer(case, random)
        if way.precision == "fp8":
            x = _with_exact_fp8_sums(layer, rows, random)
    else:
        x, layer = np.ones(rows), _layer_of_ones(case, case.known)
    if way.scales != "given":
        del layer["input_scale"], layer["hidden_scale"]
    layer |= {
        "activation": case.activation,
        "quantize_activations": way.scales is not None,
        "precision": way.precision,
        "weight_on_input": case.weight_on_input,
        "first_expert": case.first_expert,
    }
    ids = random.integers(0, case.experts + 2 * case.first_expert, choices)
    ids[random.random(choices) < 0.1] = -1
    weights = random.uniform(0.25, 1, choices) if case.weight is None else np.full(choices, case.weight)
    x = x.astype(numpy_dtype(way.dtype))
    if case.has_special_rows:
        write_special_rows(x, headroom=64)  # gate and up must stay within float32
    return LayerNumbers(
        layer,
        x,
        np.array(case.ids or ids, case.id_type),
        weights.astype(numpy_dtype(case.weight_type)),
        random.standard_normal((case.tokens, case.experts), np.float32).round(1),  # with ties
    )


def _random_layer(case: LayerCase, random: Generator) -> dict[str, Any]:
    def for_each_expert(size: float) -> NDArray[np.float32]:
        return (size * random.uniform(0.7, 1.4, case.experts)).astype(np.float32)

    hidden, width = case.hidden_size, case.expert_width
    # The given scales are small enough that a few values saturate.
    layer: dict[str, Any] = {"gate": None, "input_scale": for_each_expert(4 / 2688)}
    layer["hidden_scale"] = for_each_expert(20 / 2688)
    for name, rows, k, size in (
        ("gate", width, hidden, 1.5),
        ("up", width, hidden, 2),
        ("down", hidden, width, 1),
    ):
        if name != "gate" or case.has_gate:
            data = random.integers(256, size=(case.experts, rows, k // 2), dtype=np.uint8)
            scales = random.integers(*_SCALE_BYTES, (case.experts, rows, k // SCALE_K), np.uint8)
            global_scales = for_each_expert(size / _WEIGHT_RMS / k**0.5)
            layer[name] = NVFP4Tensor(data, scales, global_scales, scale_layout="rows")
            if case.has_biases:
                layer[f"{name}_bias"] = random.standard_normal((case.experts, rows), np.float32)
    return layer


def _with_exact_fp8_sums(layer: dict[str, Any], shape: tuple[int, int], random: Generator) -> NDArray[Any]:
    """Change gate and up, and return x, so that the first GEMM's rounded operands have few bits.

    Its sums then lose nothing. Otherwise most of h could round either way, and the bound would hide faults.
    """
    for name in ("gate", "up"):
        if layer[name] is not None:
            layer[name].scales[...] &= _SCALE_EXPONENT
    values = random.choice((-1.5, -1, -0.5, 0.5, 1, 1.5), shape) * random.choice((0.5, 1, 2), (shape[0], 1))
    return values * random.uniform(0.98, 1.02, shape)


def _layer_of_ones(case: LayerCase, known: Known) -> dict[str, Any]:
    def tensor(is_one: NDArray[np.bool_], global_scale: float) -> NVFP4Tensor:
        data = np.stack([formats.pack_nibbles(is_one * np.uint8(CODE_OF_ONE))] * case.experts)
        scales = np.full((*data.shape[:2], is_one.shape[1] // SCALE_K), SCALE_OF_ONE, np.uint8)
        return NVFP4Tensor(data, scales, global_scale, scale_layout="rows")

    hidden, width = case.hidden_size, case.expert_width
    ones = np.ones((width, hidden), bool)
    return {
        "gate": None if known.gate is None else tensor(ones, known.gate / hidden),
        "up": tensor(ones, known.up / hidden),
        "down": tensor((np.arange(hidden)[:, None] % width == np.arange(width)) | known.sums_channels, 1.0),
        "input_scale": 1 / 2688,
        # A block scale of 1, which leaves room for an h that is too large to show.
        "hidden_scale": known.hidden / 6,
    }
