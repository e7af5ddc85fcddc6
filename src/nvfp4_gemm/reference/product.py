"""One matrix product, and how far a right kernel may be from it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from nvfp4_gemm.reference import fp8
from nvfp4_gemm.reference.interval import Interval
from nvfp4_gemm.reference.numbers import FLOAT32_ROUNDING, FLOAT32_TRUNCATION, output_type, spacing


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    factor: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    *,
    precision: str = "exact",
) -> NDArray[np.float64]:
    """Return `factor * (a @ b.T) + bias` as float64 `[M, N]`, for decoded `[M, K]` and `[N, K]`.

    `factor` is alpha times both global scales. It and `bias` broadcast against `[M, N]`.

    With `precision="fp8"` the operands are first rounded, to nearest with ties to even. A weight becomes
    8 E4M3(b / 8). An activation becomes s E4M3(a / s), where s is the smallest power of two, from 2^-126 on,
    for which its row is within 448 s. A row with a NaN or an infinity becomes all NaN.
    """
    left, right = _matrices(a, b)
    if fp8.is_fp8(precision):
        left, right = fp8.round_rows(Interval.around(left))[0].truth, fp8.round_weights(right)
    return _scaled(left @ right.T, factor, bias)


def error_bound(
    a: ArrayLike,
    b: ArrayLike,
    factor: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    dtype: DTypeLike = "float32",
    *,
    window: int = 256,
    step: int = 16,
    kept_bits: int = 25,
    precision: str = "exact",
) -> NDArray[np.float64]:
    """Return, as float64 `[M, N]`, how far a right `dtype` result may be from `gemm(a, b, factor, bias)`.

    The machine. A step adds `step` exact products to a float32 accumulator. It aligns all addends to the
    largest exponent, keeps `kept_bits` bits below that, adds them exactly and truncates to float32. The
    defaults are Hopper's; Ampere has `step=8, kept_bits=24`. K is cut into windows of `window` values.
    An accumulator finishes one window before it starts another, and nothing else is assumed about order:
    products within a window, the windows themselves and a split of windows over accumulators are all free.
    With `window=K` every order is covered, at the price of a wider bound.

    The sum. Let w be a window's sum, S its sum of magnitudes and c the whole sum. Finished windows add up
    to at most (sum |w| + |c|) / 2, and the one in progress overshoots by at most (S - |w|) / 2, so no
    product or partial sum exceeds

        L = (sum |w| + |c| + max (S - |w|)) / 2.

    A step loses under 2^-kept_bits L on each of its `step + 1` addends and under 2^-23 L in its result.
    Joining accumulators loses at most 2^-23 L for each window. With r the total of these factors, the sum
    is within r L / (1 - r) of c; the divisor allows for errors that enlarge later partial sums.

    The epilogue. The factor carries up to three float32 roundings, the fused multiply-add makes one, and
    a 16-bit output adds half a unit in its last place. Sums and factors must lie in float32's normal range.
    The bound is finite where the output overflows: `within_bound` knows when infinity is right.

    With `precision="fp8"` the truth is `gemm`'s with that keyword, and the machine is Hopper's for FP8,
    whatever `window`, `step` and `kept_bits` are. `fp8.sum_error` has its derivation.
    """
    output = output_type(dtype)
    for name, value in (("window", window), ("step", step), ("kept_bits", kept_bits)):
        if not isinstance(value, int | np.integer) or value < 1:
            raise ValueError(f"{name}={value!r} must be a positive integer. Omit it for Hopper's value.")
    left, right = _matrices(a, b)
    if fp8.is_fp8(precision):
        return fp8_product(*fp8.round_rows(Interval.around(left)), right, factor, bias, output)[1]
    total, largest = _sum_and_largest_partial_sum(left, right, window)
    largest = np.maximum(largest, _largest_subnormal_product(left, right))

    k = left.shape[1]
    windows = -(-k // window)
    steps = windows * -(-window // step)  # a permuted last window may need all of its steps
    rate = steps * ((step + 1) * 2.0**-kept_bits + FLOAT32_TRUNCATION) + windows * FLOAT32_TRUNCATION
    rate += k * windows * 2.0**-52  # the float64 truth's own rounding
    if rate >= 1:
        raise ValueError(f"a has K={k}; a float32 sum that long has no bound. Compare shorter pieces.")
    return _after_epilogue(total, largest * (rate / (1 - rate)), factor, bias, output)


def fp8_product(
    a: Interval,
    row_scales: NDArray[np.float64],
    b: NDArray[np.float64],
    factor: ArrayLike,
    bias: ArrayLike | None,
    output: np.dtype[Any],
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the truth and the bound, for what `fp8.round_rows` gave and for weights as they were decoded."""
    b = fp8.round_weights(b)
    total, sum_error = a.truth @ b.T, fp8.sum_error(a, row_scales, b)
    # The epilogue's multiplier has the operands' scales in it, so for a tiny row it is a subnormal float32.
    underflow = (np.abs(total) + sum_error) / (fp8.WEIGHT_SCALE * row_scales) * 2.0**-149
    return _scaled(total, factor, bias), _after_epilogue(total, sum_error, factor, bias, output, underflow)


def _after_epilogue(
    total: NDArray[np.float64],
    sum_error: NDArray[np.float64],
    factor: ArrayLike,
    bias: ArrayLike | None,
    output: np.dtype[Any],
    underflow: NDArray[np.float64] | float = 0.0,
) -> NDArray[np.float64]:
    truth = np.abs(_scaled(total, factor, bias))
    factor_error = (1 + FLOAT32_ROUNDING) ** 3 - 1
    bound = np.abs(np.asarray(factor, np.float64)) * (sum_error + factor_error * (np.abs(total) + sum_error))
    bound += underflow
    bound += spacing(truth + bound, np.dtype(np.float32)) / 2
    if output != np.float32:
        bound += spacing(truth + bound, output) / 2
    return bound


def _sum_and_largest_partial_sum(
    a: NDArray[np.float64], b: NDArray[np.float64], window: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return c and L of `error_bound`."""
    total, magnitudes, overshoot = np.zeros((3, len(a), len(b)))
    for start in range(0, a.shape[1], window):
        a_part, b_part = a[:, start : start + window], b[:, start : start + window]
        part = a_part @ b_part.T
        total += part
        magnitudes += np.abs(part, out=part)
        np.maximum(overshoot, np.abs(a_part) @ np.abs(b_part).T - part, out=overshoot)
    return total, (magnitudes + np.abs(total) + overshoot) / 2


def _largest_subnormal_product(a: NDArray[np.float64], b: NDArray[np.float64]) -> NDArray[np.float64]:
    """Bound the size that alignment sees in a product with a float16 subnormal in it.

    Alignment goes by exponent fields, so a subnormal counts as the smallest normal number. That is 2^-14
    for an activation, and 2^-7 for a weight, which a kernel may hold divided by 2^7.
    """
    with np.errstate(over="ignore", under="ignore"):
        fits_float16 = (a.astype(np.float16) == a).all(axis=1)
    a_floor = np.where(fits_float16 & _has_values_below(a, 2.0**-14), 2.0**-14, 0.0)
    b_floor = np.where(_has_values_below(b, 2.0**-7), 2.0**-7, 0.0)
    a_largest = np.maximum(np.maximum(a.max(axis=1, initial=0), -a.min(axis=1, initial=0)), a_floor)
    b_largest = np.maximum(b.max(axis=1, initial=0), -b.min(axis=1, initial=0))
    return np.maximum(np.outer(a_floor, b_largest), np.outer(a_largest, b_floor))


def _has_values_below(matrix: NDArray[np.float64], limit: float) -> NDArray[np.bool_]:
    return np.asarray(((matrix < limit) & (matrix > -limit) & (matrix != 0)).any(axis=1))


def _scaled(sums: NDArray[np.float64], factor: ArrayLike, bias: ArrayLike | None) -> NDArray[np.float64]:
    scaled = sums * _broadcast("factor", factor, sums.shape)
    return scaled if bias is None else scaled + _broadcast("bias", bias, sums.shape)


def _broadcast(name: str, value: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float64]:
    array = np.asarray(value, np.float64)
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {array.shape}; it must broadcast to the result's {shape}. Give [] or [N]."
        ) from None


def _matrices(a: ArrayLike, b: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    left, right = np.asarray(a), np.asarray(b)
    for name, array in (("a", left), ("b", right)):
        if array.dtype == np.uint8:
            raise TypeError(
                f"{name} has dtype uint8; it must hold values, not bytes. Pass it through decode."
            )
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[1]:
        raise ValueError(
            f"a has shape {left.shape} and b has {right.shape}; they must be [M, K] and [N, K]. "
            "Give one group at a time, with b not transposed."
        )
    return left.astype(np.float64, copy=False), right.astype(np.float64, copy=False)
