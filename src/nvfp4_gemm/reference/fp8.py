"""The arithmetic of `precision="fp8"`: how its operands round, and what its short sums may lose.

Operands are kept in their own units here. A weight is 8 times its E4M3 value, and an activation is its row's
scale times its E4M3 value.
"""

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.reference.interval import Interval

Floats = NDArray[np.float64]

WEIGHT_SCALE = 8.0  # the largest code times the largest block scale, over this, is within E4M3

_LARGEST = 448.0
_SMALLEST_NORMAL = 2.0**-6
_SMALLEST_SUBNORMAL = 2.0**-9
_SIGNIFICANT_BITS = 4
_EXPONENT_FIELD = np.uint64(0x7FF << 52)  # of a float64
_SMALLEST_ROW_SCALE = 2.0**-126
_WINDOW = 128
_STEPS_PER_WINDOW = 4
_KEPT_BITS = 13


def is_fp8(precision: str) -> bool:
    if not isinstance(precision, str) or precision not in ("exact", "fp8"):
        raise ValueError(f'precision={precision!r} is unknown. Use "exact" or "fp8".')
    return precision == "fp8"


def round_weights(b: Floats) -> Floats:
    return _rounded(b, WEIGHT_SCALE)


@np.errstate(invalid="ignore")
def round_rows(rows: Interval) -> tuple[Interval, Floats]:
    """Return the rounded rows, and as `[M, 1]` the largest scale that each may have.

    Under one scale, rounding keeps order. A smaller scale only gives the subnormals more bits.
    """
    is_finite = np.isfinite(rows.truth).all(axis=1, keepdims=True)
    truth, low, high = (np.where(is_finite, values, np.nan) for values in rows)
    least, most = _row_scales(np.maximum(low, -high)), _row_scales(np.maximum(-low, high))
    low, high = _rounded(low, most), _rounded(high, most)
    low_slack, high_slack = (
        ((least != most) & (np.abs(end) <= _SMALLEST_NORMAL * most)) * (_SMALLEST_SUBNORMAL * most)
        for end in (low, high)
    )
    return Interval(_rounded(truth, _row_scales(np.abs(truth))), low - low_slack, high + high_slack), most


@np.errstate(invalid="ignore")
def sum_error(a: Interval, row_scales: Floats, b: Floats) -> Floats:
    """Return how far the tensor cores' sums of rounded operands may be from `a.truth @ b.T`.

    The machine. A step adds 32 exact products to the accumulator. It aligns all addends to the largest
    exponent, cuts each to 13 bits below that, and cuts their sum to 14 significant bits. One accumulator
    takes the windows of 128 values of K in order, in four steps each, and any order within a window.

    The sum. In a window whose sum is w and whose magnitudes add up to S, no product or partial sum exceeds

        L = |c| + e + (S + |w|) / 2,

    where c is the sum before the window and e the error so far. Alignment goes by exponent fields, so in S
    an operand counts as at least E4M3's smallest normal number. With u the power of two at or below 2^-13 L,
    each product loses less than u, and each step less than 2 u more. Nothing is lost if all the products
    are multiples of u.
    """
    radius = a.radius
    a_sizes = np.maximum(np.abs(a.truth), _SMALLEST_NORMAL * row_scales)
    b_sizes = np.maximum(np.abs(b), _SMALLEST_NORMAL * WEIGHT_SCALE)
    grain = np.outer(_grains(a.truth, row_scales)[:, 0] * ~radius.any(axis=1), _grains(b, WEIGHT_SCALE))
    total, error = np.zeros((2, len(a.truth), len(b)))
    for start in range(0, b.shape[1], _WINDOW):
        window = np.s_[:, start : start + _WINDOW]
        if radius[window].any():
            error += radius[window] @ b_sizes[window].T
        part = a.truth[window] @ b[window].T
        largest = np.abs(total) + error + (a_sizes[window] @ b_sizes[window].T + np.abs(part)) / 2
        unit = np.ldexp(0.5, np.frexp(largest)[1] - _KEPT_BITS)
        error += np.where(unit <= grain, 0, unit * (b[window].shape[1] + 2 * _STEPS_PER_WINDOW))
        total += part
    return error


def _row_scales(magnitudes: Floats) -> Floats:
    """Return the smallest power of two that brings each row within E4M3."""
    ratios = np.maximum(magnitudes.max(axis=1, keepdims=True, initial=0) / _LARGEST, _SMALLEST_ROW_SCALE)
    fractions, exponents = np.frexp(ratios)
    return np.ldexp(1.0, exponents - (fractions == 0.5))


@np.errstate(invalid="ignore")
def _rounded(values: Floats, scale: Floats | float) -> Floats:
    """Return `scale` times the nearest E4M3 to `values / scale`, which is within its range.

    Adding a number whose last place is E4M3's gap makes float64 do the rounding.
    """
    addends = (values.view(np.uint64) & _EXPONENT_FIELD).view(np.float64)
    np.maximum(addends, _SMALLEST_NORMAL * scale, out=addends)
    addends *= 1.5 * 2.0 ** (53 - _SIGNIFICANT_BITS)
    rounded = values + addends
    rounded -= addends
    return rounded


def _grains(rounded: Floats, scale: Floats | float) -> Floats:
    """Return, as `[M, 1]`, the largest power of two that divides all of a row. Zeros get a large one."""
    unit = _SMALLEST_SUBNORMAL * scale
    bits = np.bitwise_or.reduce((rounded / unit).astype(np.int32), axis=1, keepdims=True, initial=2**30)
    return np.asarray((bits & -bits) * unit)
