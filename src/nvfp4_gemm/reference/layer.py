"""A Mixture-of-Experts layer, with the error of each step carried through the next."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nvfp4_gemm.reference import fp8
from nvfp4_gemm.reference.activation import activate
from nvfp4_gemm.reference.interval import Interval
from nvfp4_gemm.reference.numbers import FLOAT32_ROUNDING, decode, round_to, spacing
from nvfp4_gemm.reference.product import error_bound, fp8_product, gemm
from nvfp4_gemm.reference.quantizer import quantize

_BAND_ROWS = 128  # of weights, decoded at a time so that they stay in the CPU's cache

# From decoded weights, a factor and a bias to the truth and its bound.
_Multiply = Callable[[NDArray[np.float64], float, Any], tuple[NDArray[np.float64], NDArray[np.float64]]]


@np.errstate(all="ignore")
def moe(
    x: ArrayLike,
    expert_ids: ArrayLike,
    expert_weights: ArrayLike,
    gate: Any,
    up: Any,
    down: Any,
    *,
    activation: Any = "silu",
    quantize_activations: bool = False,
    input_scale: ArrayLike | None = None,
    hidden_scale: ArrayLike | None = None,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    weight_on_input: bool = False,
    first_expert: int = 0,
    step: int = 16,
    kept_bits: int = 25,
    precision: str = "exact",
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the layer's float64 `[T, H]` result, and how far each element of a right one may be from it.

    The arguments are those of `MoE` and of its call, on the host, with scales in the row layout. `step` and
    `kept_bits` are those of `error_bound`. Only the experts that are chosen are decoded, one at a time.

    The truth has exact sums and an exact activation. It keeps the roundings that define the layer: a weighted
    input, h and each expert's result go to x's dtype, and W4A4 or FP8 rounds the input and h again.

    The bound follows an interval through every step. Where it holds a tie of a rounding, a code or a block
    scale, both outcomes are right. All of these are then taken to err the same way, so the bound widens with
    H and I: narrow layers show small faults best.
    """
    tokens, ids, weights = _checked_call(x, expert_ids, expert_weights)
    _check_weights({"up": up, "down": down} | ({} if gate is None else {"gate": gate}), tokens.shape[1])

    is_fp8 = fp8.is_fp8(precision)
    if is_fp8 and quantize_activations:
        raise ValueError('precision="fp8" takes 16-bit activations. Omit it, or quantize_activations.')
    multiplier = _fp8_multiplier if is_fp8 else functools.partial(_multiplier, step=step, kept_bits=kept_bits)

    def operand(rows: Interval, given_scale: ArrayLike | None, expert: int) -> tuple[Interval, float]:
        if not quantize_activations:
            return rows, 1.0
        return quantize(rows, None if given_scale is None else _scale_of(given_scale, expert))

    total, spread, magnitude = np.zeros((3, *tokens.shape))
    local_ids = ids.astype(np.int64) - first_expert
    for expert in np.unique(local_ids[(local_ids >= 0) & (local_ids < len(up.data))]):
        chosen, slots = np.nonzero(local_ids == expert)
        rows, weight = tokens[chosen], weights[chosen, slots, None]
        if weight_on_input:
            rows, weight = round_to(weight * rows.astype(np.float32), tokens.dtype), np.ones_like(weight)
        project = functools.partial(_project, expert=expert, multiplier=multiplier)
        inputs = operand(Interval.around(rows.astype(np.float64)), input_scale, expert)
        gates = None if gate is None else project(*inputs, gate, gate_bias)
        hidden = activate(activation, gates, project(*inputs, up, up_bias)).rounded(tokens.dtype)
        results = project(*operand(hidden, hidden_scale, expert), down, down_bias).rounded(tokens.dtype)
        np.add.at(total, chosen, weight * results.truth)
        np.add.at(spread, chosen, np.abs(weight) * results.radius)
        np.add.at(magnitude, chosen, np.abs(weight * results.truth))
    bound = spread + (ids.shape[1] + 1) * FLOAT32_ROUNDING * (magnitude + spread)
    return total, bound + spacing(np.abs(total) + bound, tokens.dtype) / 2


def _project(
    rows: Interval,
    scale: float,
    tensor: Any,
    bias: Any,
    *,
    expert: int,
    multiplier: Callable[[Interval], _Multiply],
) -> Interval:
    """Return the float32 `sum * factor + bias` of one expert."""
    data, scales = _bytes(tensor.data[expert]), _bytes(tensor.scales[expert])
    factor = scale * (1.0 if tensor.global_scale is None else _scale_of(tensor.global_scale, expert))
    multiply = multiplier(rows)
    truth, error = np.empty((2, len(rows.truth), len(data)))
    for start in range(0, len(data), _BAND_ROWS):
        band = slice(start, start + _BAND_ROWS)
        band_bias = None if bias is None else np.asarray(bias)[expert, band]
        truth[:, band], error[:, band] = multiply(decode(data[band], scales[band]), factor, band_bias)
    return Interval.around(truth, error)


def _multiplier(rows: Interval, step: int, kept_bits: int) -> _Multiply:
    # Other operands have other partial sums, and may be subnormal, which alignment takes for 2^-14.
    rate = (rows.truth.shape[1] + 256) * ((step + 1) * 2.0**-kept_bits + 2.0**-22) / step
    radius = rows.radius
    radius = radius * (1 + 16 * rate) + (radius > 0) * (rate * 2.0**-14)
    is_uncertain = radius.any()

    def multiply(matrix: NDArray[np.float64], factor: float, bias: Any) -> tuple[Any, Any]:
        error = error_bound(rows.truth, matrix, factor, bias, step=step, kept_bits=kept_bits)
        if is_uncertain:
            error += abs(factor) * (radius @ np.abs(matrix).T)
        return gemm(rows.truth, matrix, factor, bias), error

    return multiply


def _fp8_multiplier(rows: Interval) -> _Multiply:
    return functools.partial(fp8_product, *fp8.round_rows(rows), output=np.dtype(np.float32))


def _bytes(array: ArrayLike) -> NDArray[np.uint8]:
    return np.asarray(array).view(np.uint8)


def _scale_of(scales: ArrayLike, expert: int) -> float:
    values = np.asarray(scales, np.float32).reshape(-1)
    return float(values[expert if len(values) > 1 else 0])


def _check_weights(stacks: dict[str, Any], hidden_size: int) -> None:
    for name, tensor in stacks.items():
        if not hasattr(tensor, "scale_layout"):
            raise TypeError(
                f"{name} is a {type(tensor).__name__}; it must be an NVFP4Tensor of NumPy arrays. "
                "Quantize it, or call to_host() on prepared weights."
            )
        if tensor.scale_layout != "rows":
            raise ValueError(
                f"{name} has scale_layout={tensor.scale_layout!r}; the reference reads rows. "
                'Pass it through with_scale_layout("rows").'
            )
        shape = (*tensor.data.shape[:-1], 2 * tensor.data.shape[-1])
        if len(shape) != 3 or shape[1 if name == "down" else 2] != hidden_size:
            raise ValueError(
                f"{name} has shape {shape}, and x has H={hidden_size}. "
                "Pass gate and up as [E, I, H], and down as [E, H, I]."
            )


def _checked_call(
    x: ArrayLike, expert_ids: ArrayLike, expert_weights: ArrayLike
) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.float32]]:
    tokens, ids, weights = np.asarray(x), np.asarray(expert_ids), np.asarray(expert_weights, np.float32)
    if tokens.dtype.name not in ("float16", "bfloat16"):
        raise TypeError(
            f"x has dtype {tokens.dtype}; it must be float16 or bfloat16, which the layer rounds to. Cast it."
        )
    if tokens.ndim != 2 or ids.ndim != 2 or len(ids) != len(tokens) or ids.shape != weights.shape:
        raise ValueError(
            f"x, expert_ids and expert_weights have shapes {tokens.shape}, {ids.shape} and {weights.shape}; "
            "they must be [T, H], [T, k] and [T, k]. Give one row for each token."
        )
    return tokens, ids, weights
