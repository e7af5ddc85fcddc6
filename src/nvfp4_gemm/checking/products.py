"""The numbers of a case, on the host, and what the reference makes of them."""

import functools
import itertools
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from nvfp4_gemm import formats, reference
from nvfp4_gemm.checking.case import Case
from nvfp4_gemm.planning.problem import SCALE_K
from nvfp4_gemm.runtime.arrays import numpy_dtype

_CODES = 16
CODE_OF_ONE = 0x2
_SMALL_CODES = 0xBB  # a mask that leaves 0, 0.5, 1 and 1.5 and their negatives
SCALE_OF_ONE = 0x38
_SCALE_OF_TWO = 0x40
_NAN_SCALE = 0x7F
# Far outside float16's range, yet every product and sum stays within float32's.
_BFLOAT16_EXPONENTS = (-63, 64)
# Up to this K, small activations times any codes stay well within the 14 bits of FP8's sums.
_FP8_K_OF_ALL_CODES = 2048
_FP8_EXPONENTS = 20  # from a row's largest value to those that round to zero


class Matrix(NamedTuple):
    """Packed codes with their scales in the row layout, or 16-bit values with none."""

    data: NDArray[Any]
    scales: NDArray[np.uint8] | None = None

    def decoded(self) -> NDArray[np.float64]:
        return (
            self.data.astype(np.float64) if self.scales is None else reference.decode(self.data, self.scales)
        )


class Factors(NamedTuple):
    alpha: float
    activation_global: float
    weight_global: float


@dataclass(frozen=True)
class Product:
    """One group of a case."""

    a: Matrix
    b: Matrix
    factors: Factors
    bias: NDArray[Any] | None
    out_type: str
    precision: str

    @functools.cached_property
    def exact_result(self) -> NDArray[Any]:
        """The one right result, for values whose sums need no rounding."""
        return reference.round_to(self.truth() + 0.0, self.out_type)  # adding zero turns -0 into 0

    def truth(self) -> NDArray[np.float64]:
        return reference.gemm(*self._arguments(), precision=self.precision)

    def error_bound(self, **machine: int) -> NDArray[np.float64]:
        return reference.error_bound(*self._arguments(), self.out_type, precision=self.precision, **machine)

    def _arguments(self) -> tuple[NDArray[np.float64], NDArray[np.float64], float, NDArray[Any] | None]:
        return self.a.decoded(), self.b.decoded(), float(np.prod(self.factors)), self.bias


@functools.lru_cache(maxsize=2)  # a case is run in several ways, and a large one's reference takes seconds
def products_of(case: Case) -> tuple[Product, ...]:
    random = np.random.default_rng(zlib.crc32(case.name.encode()))
    products: list[Product] = []
    for m, n, k in case.shapes:
        a, b = _activations(case, random, m, k), _weights(case, random, n, k)
        if case.has_special_rows:
            write_special_rows(a.data)
        factors, bias = _factors(case, random), _bias(case, random, n)
        if products and case.shares_factors:
            factors, bias = products[0].factors, products[0].bias
        if products and case.experts_collide:
            b = products[0].b
        if case.has_nan_scales:
            for matrix in (a, b):
                if matrix.scales is not None:
                    matrix.scales.flat[random.integers(matrix.scales.size, size=2)] = _NAN_SCALE
        products.append(Product(a, b, factors, bias, case.out_type, case.precision))
    return tuple(products)


def write_special_rows(rows: NDArray[Any], headroom: float = 1) -> None:
    """Change every other row of 16-bit values, so that each has ordinary neighbours."""
    limits, changed = ml_dtypes.finfo(rows.dtype), rows[1::2]
    largest = float(limits.max) / headroom
    # None clears the row. A number is its largest magnitude: the last two lie on either side of a scale.
    peaks = None, np.nan, np.inf, -np.inf, largest, 3 * limits.smallest_subnormal, limits.tiny, 448, -450
    for row, peak in zip(changed if rows.size else (), itertools.cycle(peaks)):
        if peak is None:
            row[:] = 0
        elif np.isfinite(peak):
            values = row.astype(np.float64)
            row[:] = values / (np.abs(values).max() or 1) * float(peak)
        else:
            row[-1 if peak > 0 else len(row) // 3] = peak


def _weights(case: Case, random: Generator, rows: int, k: int) -> Matrix:
    if case.values == "every activation":
        return _identity(rows, k)
    if case.values == "every weight":
        return _every_value(rows, k)
    return _random_codes(case, random, rows, k, is_small=case.precision == "fp8" and k > _FP8_K_OF_ALL_CODES)


def _activations(case: Case, random: Generator, rows: int, k: int) -> Matrix:
    is_quantized = case.activation_type == "nvfp4"
    if case.values == "every activation":
        return _every_value(rows, k) if is_quantized else _every_exponent(case, random, rows, k)
    if case.values == "full range" and not is_quantized:
        values = random.standard_normal((rows, k)) * 2.0 ** random.integers(-8, 9, (rows, k))
        return Matrix(values.astype(numpy_dtype(case.activation_type)))
    if case.values == "every weight":
        matrix = _identity(rows, k)
    else:
        matrix = _random_codes(case, random, rows, k, is_small=case.precision == "fp8")
    return matrix if is_quantized else Matrix(matrix.decoded().astype(numpy_dtype(case.activation_type)))


def _random_codes(case: Case, random: Generator, rows: int, k: int, is_small: bool) -> Matrix:
    data = random.integers(256, size=(rows, k // 2), dtype=np.uint8)
    if case.values == "task" or (is_small and case.values == "codes"):
        data &= _SMALL_CODES
    choices = np.arange(_NAN_SCALE) if case.values == "full range" else (SCALE_OF_ONE, _SCALE_OF_TWO)
    return Matrix(data, random.choice(np.array(choices, np.uint8), (rows, k // SCALE_K)))


def _identity(rows: int, k: int) -> Matrix:
    codes = np.eye(rows, k, dtype=np.uint8) * np.uint8(CODE_OF_ONE)
    return Matrix(formats.pack_nibbles(codes), np.full((rows, k // SCALE_K), SCALE_OF_ONE, np.uint8))


def _every_value(rows: int, k: int) -> Matrix:
    """Each block holds all the codes, and each column of 127 blocks all the finite scales."""
    codes = np.add.outer(np.arange(rows), np.arange(k)) % _CODES
    scales = np.add.outer(np.arange(rows), 37 * np.arange(k // SCALE_K)) % _NAN_SCALE
    return Matrix(formats.pack_nibbles(codes.astype(np.uint8)), scales.astype(np.uint8))


def _every_exponent(case: Case, random: Generator, rows: int, k: int) -> Matrix:
    """Each row has one exponent, with random signs and fractions. float16's subnormals are among them.

    In FP8 that exponent is only the row's largest, and bfloat16 has all of its own.
    """
    dtype = numpy_dtype(case.activation_type)
    limits = ml_dtypes.finfo(dtype)
    offset = limits.maxexp - 1
    is_limited = case.activation_type == "bfloat16" and case.precision == "exact"
    low, high = _BFLOAT16_EXPONENTS if is_limited else (-offset, limits.maxexp)
    fields = np.resize(np.arange(low, high) + offset, (rows, 1))
    if case.precision == "fp8":
        fields = np.maximum(fields - random.integers(_FP8_EXPONENTS, size=(rows, k)), 0)
    signs, fractions = random.integers(2, size=(rows, k)), random.integers(2**limits.nmant, size=(rows, k))
    return Matrix((signs << 15 | fields << limits.nmant | fractions).astype(np.uint16).view(dtype))


def _factors(case: Case, random: Generator) -> Factors:
    if case.factors is None:
        return Factors(1.0, 1.0, 1.0)
    if case.values == "full range":
        # Small enough to bring sums of millions back within float16.
        drawn = Factors(*(random.uniform(0.5, 2, 3) * (-1, 2**-6, 2**-7)).astype(np.float32).tolist())
    else:
        # Few bits, so that scaling an exact sum is exact too.
        choices = (-3, -1.5, -0.5, 0.75, 2, 3), (0.125, 0.25, 0.5, 2), (0.0625, 0.25, 0.625, 1.25)
        drawn = Factors(*(float(random.choice(values)) for values in choices))
    return drawn if case.activation_type == "nvfp4" else drawn._replace(activation_global=1.0)


def _bias(case: Case, random: Generator, rows: int) -> NDArray[Any] | None:
    if case.bias_type is None:
        return None
    is_exact = case.values != "full range"
    values = random.integers(-127, 128, rows) / 4 if is_exact else 100 * random.standard_normal(rows)
    return values.astype(numpy_dtype(case.bias_type))
