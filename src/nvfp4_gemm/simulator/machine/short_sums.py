"""How Hopper's tensor cores add FP8 products.

This is the model on which MMA-Sim and Khattak and Mikaitis' tensor core models agree. The 32 products and
the accumulator are aligned to the largest of their exponents and cut to 13 bits after the point. Their exact
sum is normalized, and cut to 13 bits again. Both cuts are toward zero.
"""

import numpy as np

from nvfp4_gemm.simulator.machine.floats import FORMATS
from nvfp4_gemm.simulator.machine.lanes import Array

_FRACTION_BITS = 13
_KEPT_BITS_OF_FLOAT32 = np.uint32(2**32 - 2 ** (23 - _FRACTION_BITS))
_LOWEST_PRODUCT_EXPONENT = -12
# Fewer than 2^6 powers of 2^6 cannot add up to the next one, so a matrix product can find the largest.
_SPREAD = 6


def _exponents(values: Array) -> Array:
    return np.frexp(values)[1] - 1


def _spread_powers(values: Array) -> Array:
    """Return 2^(6 e) for each E4M3 value's exponent field e, and 0 for a zero, which takes no part."""
    exponents = _exponents(np.maximum(np.abs(values), FORMATS["e4m3"].smallest_normal))
    return np.ldexp((values != 0).astype(np.float64), _SPREAD * exponents)


def short_sums(a: Array, b: Array, c: Array) -> Array:
    """Return `a @ b.T + c` in float32, for E4M3 values `a` [M, 32] and `b` [N, 32]."""
    # A product is not normalized: its exponent is the sum of its factors'.
    powers = _spread_powers(a).dot(_spread_powers(b).T)
    of_products = np.where(powers > 0, _exponents(powers) // _SPREAD, _LOWEST_PRODUCT_EXPONENT)
    largest = np.where(c == 0, of_products, np.maximum(of_products, _exponents(c)))
    to_units = np.ldexp(np.float32(1), _FRACTION_BITS - largest)
    # Float32 is exact here: a product has 8 bits, and a sum is below 2^21 units.
    terms = a.T.astype(np.float32, order="C")[:, :, None] * b.T.astype(np.float32, order="C")[:, None, :]
    terms *= to_units
    sums = (np.trunc(terms, out=terms).sum(axis=0) + np.trunc(c * to_units)) / to_units
    return (sums.view(np.uint32) & _KEPT_BITS_OF_FLOAT32).view(np.float32)
