"""`cvt`, between every pair of integer and floating-point types."""

from collections.abc import Callable
from functools import cache

import numpy as np

from nvfp4_gemm.simulator.errors import unsupported
from nvfp4_gemm.simulator.instructions.floating import ROUNDINGS, rectify, saturate
from nvfp4_gemm.simulator.instructions.operands import INTEGER_TYPES, compute, width
from nvfp4_gemm.simulator.machine.floats import (
    FORMATS,
    flush_subnormals,
    round_to,
    round_to_integer,
    sum_for_rounding,
    to_bits,
)
from nvfp4_gemm.simulator.machine.lanes import SIGNED, UNSIGNED, Array, signed
from nvfp4_gemm.simulator.ptx.emitter import Emitter
from nvfp4_gemm.simulator.ptx.registry import instruction

_INTEGERS = (*INTEGER_TYPES, "u8", "s8")
_PAIR_BITS = {"f16x2": 32, "bf16x2": 32, "e4m3x2": 16, "e5m2x2": 16, "e2m1x2": 8}
_TYPES = (*_INTEGERS, "f16", "bf16", "f32", "f64", *_PAIR_BITS)
_INTEGER_ROUNDINGS = tuple(f"{rounding}i" for rounding in ROUNDINGS)

Converter = Callable[..., Array]


def integer_converter(source: str, result: str, register_bits: int) -> tuple[Callable[[int], int], Converter]:
    """Read as `source`, chop to `result`, and extend that to the width of the register."""
    steps = [(width(name), name[0] == "s") for name in (source, result)]
    first, second = [(SIGNED if is_signed else UNSIGNED)[bits] for bits, is_signed in steps]
    register, mask = UNSIGNED[register_bits], 2**register_bits - 1

    def scalar(value: int) -> int:
        for bits, is_signed in steps:
            value &= (1 << bits) - 1
            value = signed(value, bits) if is_signed else value
        return value & mask

    def vector(a: Array) -> Array:
        return a.astype(first, copy=False).astype(second, copy=False).astype(register, copy=False)

    return scalar, vector


def _limits(name: str) -> tuple[int, int]:
    bits = width(name)
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if name[0] == "s" else (0, 2**bits - 1)


def _from_integer(e: Emitter, result: str, source: str, source_bits: int, result_bits: int) -> None:
    is_signed = source[0] == "s"
    to_int, to_array = integer_converter(source, source, 64)

    def as_number(value: int) -> int:
        return signed(to_int(value), 64) if is_signed else to_int(value)

    if result not in _INTEGERS:
        form, rounding = FORMATS[result], e.need(*ROUNDINGS)

        def to_float(a: Array) -> Array:
            wide = to_array(a).view(np.int64 if is_signed else np.uint64)
            high, low = (wide >> 32).astype(np.float64) * 2**32, (wide & 0xFFFFFFFF).astype(np.float64)
            exact = high + low if result == "f64" else sum_for_rounding(high, low)
            return to_bits(round_to(exact, form, rounding), form)

        if result == "f64" and rounding != "rn":
            raise unsupported("directed rounding of an integer to float64")
        compute(e, (source_bits,), result_bits, vector=to_float)
    elif e.take("sat"):
        lowest, highest = _limits(result)
        compute(
            e, (source_bits,), result_bits, lambda a: min(max(as_number(a), lowest), highest) % 2**result_bits
        )
    else:
        compute(e, (source_bits,), result_bits, *integer_converter(source, result, result_bits))


def _float_reader(name: str, flushes: bool) -> Converter:
    form = FORMATS[name]

    def read(a: Array) -> Array:
        values = a.astype(form.storage, copy=False).view(form.dtype)
        values = values if name == "f64" else values.astype(np.float32, copy=False)
        return flush_subnormals(values, form) if flushes and name == "f32" else values

    return read


def _to_integer(e: Emitter, result: str, source: str, source_bits: int, result_bits: int) -> None:
    rounding, read = e.need(*_INTEGER_ROUNDINGS)[:2], _float_reader(source, bool(e.take("ftz")))
    e.take("sat")  # these conversions always saturate
    lowest, highest = _limits(result)
    nan = 1 << width(result) - 1 if source == "f64" or width(result) == 64 else 0

    def convert(a: Array) -> Array:
        values = round_to_integer(read(a), rounding).tolist()
        integers = [nan if value != value else int(min(max(value, lowest), highest)) for value in values]
        return np.array([integer % 2**result_bits for integer in integers], UNSIGNED[result_bits])

    compute(e, (source_bits,), result_bits, vector=convert)


@cache
def _float_converter(result: str, source: str, rounding: str, options: frozenset[str]) -> Converter:
    form, read = FORMATS[result], _float_reader(source, "ftz" in options)

    def convert(a: Array) -> Array:
        values = read(a)
        nans = np.isnan(values)
        if rounding in _INTEGER_ROUNDINGS:
            values = round_to_integer(values, rounding[:2])
        if "satfinite" in options:
            values = np.minimum(np.maximum(values, -form.largest), form.largest)
        if "relu" in options:
            values = rectify(values)
        if "sat" in options:
            values, nans = saturate(values), np.zeros_like(nans)
        values = round_to(values, form, rounding[:2])
        return to_bits(
            flush_subnormals(values, form) if "ftz" in options and result == "f32" else values, form, nans
        )

    return convert


def _packer(convert: Converter, pair_bits: int) -> Converter:
    register, shift = UNSIGNED[pair_bits], pair_bits // 2
    return lambda high, low: convert(high).astype(register) << shift | convert(low)


@cache
def _pair_converter(convert: Converter, source_bits: int, result_bits: int) -> Converter:
    pack, shift = _packer(convert, result_bits), source_bits // 2

    def convert_pair(a: Array) -> Array:
        return pack(a >> shift, a & 2**shift - 1)

    if source_bits > 16:
        return convert_pair
    with np.errstate(all="ignore"):
        return convert_pair(np.arange(2**source_bits, dtype=UNSIGNED[source_bits])).take


def _between_floats(e: Emitter, result: str, source: str, source_bits: int, result_bits: int) -> None:
    rounding = e.take(*ROUNDINGS, *_INTEGER_ROUNDINGS) or "rn"
    options = frozenset(option for option in ("ftz", "sat", "relu", "satfinite") if e.take(option))
    convert = _float_converter(result.removesuffix("x2"), source.removesuffix("x2"), rounding, options)
    if result_bits != (_PAIR_BITS.get(result) or width(result)):
        raise unsupported("a floating-point conversion into a wider register")
    if source in _PAIR_BITS:
        compute(
            e,
            (_PAIR_BITS[source],),
            result_bits,
            vector=_pair_converter(convert, _PAIR_BITS[source], result_bits),
        )
    elif result in _PAIR_BITS:
        compute(e, (32, 32), result_bits, vector=_packer(convert, result_bits))
    else:
        compute(e, (source_bits,), result_bits, vector=convert)


@instruction("cvt")
def _convert(e: Emitter) -> None:
    result, source = e.need(*_TYPES), e.need(*_TYPES)
    destination, first, *_ = e.arguments(2, 3)
    # Registers may be wider than the types.
    source_bits = e.entry.bits(first) or _PAIR_BITS.get(source) or width(source)
    translate = (
        _from_integer if source in _INTEGERS else _to_integer if result in _INTEGERS else _between_floats
    )
    translate(e, result, source, source_bits, e.bits(destination))
