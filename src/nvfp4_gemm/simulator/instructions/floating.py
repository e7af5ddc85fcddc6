"""Floating-point arithmetic. The approximate forms are computed more exactly than a GPU does."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from nvfp4_gemm.simulator.errors import unsupported
from nvfp4_gemm.simulator.instructions.operands import compute, width
from nvfp4_gemm.simulator.machine.floats import (
    FORMATS,
    Format,
    flush_subnormals,
    round_to,
    sum_for_rounding,
    to_bits,
)
from nvfp4_gemm.simulator.machine.lanes import UNSIGNED, Array
from nvfp4_gemm.simulator.ptx.emitter import Emitter
from nvfp4_gemm.simulator.ptx.registry import FLOAT_TYPES, Trait, instruction

Operation = Callable[..., Array]

ROUNDINGS = ("rn", "rz", "rm", "rp")
# Each has its operand count and a function that rounds to nearest in the operands' own type.
_EXACT: dict[str, tuple[int, Operation]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "mul": (2, np.multiply),
    "div": (2, np.divide),
    "sqrt": (1, np.sqrt),
    "rcp": (1, np.reciprocal),
}
_APPROXIMATE: dict[str, Operation] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}


def _float_type(e: Emitter) -> tuple[Format, int]:
    name = e.need(*FLOAT_TYPES)
    return FORMATS[name.removesuffix("x2")], width(name)


def saturate(values: Array) -> Array:
    """Clamp to [0, 1], with NaN going to 0."""
    return np.where(values > 0, np.minimum(values, np.ones_like(values)), np.zeros_like(values))


def rectify(values: Array) -> Array:
    return np.where(values <= 0, np.zeros_like(values), values)


def _translate(e: Emitter, form: Format, bits: int, arity: int, operation: Operation) -> None:
    """Wrap an operation on floats in the modifiers that all of them share, and in the registers' bits."""
    flushes = e.take("ftz")
    clamp = {"sat": saturate, "relu": rectify, None: None}[e.take("sat", "relu")]
    dtype, register = form.dtype, UNSIGNED[bits]

    def plain_binary(a: Array, b: Array) -> Array:
        return to_bits(operation(a.view(dtype), b.view(dtype)), form).view(register)

    def general(*operands: Array) -> Array:
        values = [operand.view(dtype) for operand in operands]
        if flushes:
            result = flush_subnormals(operation(*[flush_subnormals(value, form) for value in values]), form)
        else:
            result = operation(*values)
        return to_bits(clamp(result) if clamp else result, form).view(register)

    compute(e, (bits,) * arity, bits, vector=general if flushes or clamp or arity != 2 else plain_binary)


def _in_float64(operation: Operation, form: Format, rounding: str) -> Operation:
    if form is FORMATS["f64"]:
        raise unsupported("float64 arithmetic that is fused, approximate or not rounded to nearest")
    return lambda *values: round_to(
        operation(*[value.astype(np.float64) for value in values]), form, rounding
    )


def _sum(rounding: str) -> Operation:
    # Rounding down is the one mode in which an exact zero sum is negative.
    return (lambda a, b: -sum_for_rounding(-a, -b)) if rounding == "rm" else sum_for_rounding


@instruction(*_EXACT, traits=Trait.FLOAT_FORM)
def _arithmetic(e: Emitter) -> None:
    (arity, operation), (form, bits) = _EXACT[e.name], _float_type(e)
    rounding = e.take(*ROUNDINGS) or "rn"
    if e.name in ("div", "sqrt", "rcp"):
        e.take("approx", "full")
    if rounding != "rn":
        add = _sum(rounding)
        sums: dict[str, Operation] = {"add": add, "sub": lambda a, b: add(a, -b)}
        operation = _in_float64(sums.get(e.name, operation), form, rounding)
    _translate(e, form, bits, arity, operation)


@instruction("fma", "mad", traits=Trait.FLOAT_FORM)
def _fused_multiply_add(e: Emitter) -> None:
    rounding, (form, bits) = e.need(*ROUNDINGS), _float_type(e)
    add = _sum(rounding)
    _translate(e, form, bits, 3, _in_float64(lambda a, b, c: add(a * b, c), form, rounding))


@instruction(*_APPROXIMATE, traits=Trait.FLOAT_FORM)
def _approximation(e: Emitter) -> None:
    e.need("approx")
    form, bits = _float_type(e)
    _translate(e, form, bits, 1, _in_float64(_APPROXIMATE[e.name], form, "rn"))


@instruction("neg", "abs", traits=Trait.FLOAT_FORM)
def _sign(e: Emitter) -> None:
    _translate(e, *_float_type(e), 1, np.negative if e.name == "neg" else np.abs)


@instruction("copysign", traits=Trait.FLOAT_FORM)
def _copy_sign(e: Emitter) -> None:
    bits = width(e.need("f32", "f64"))
    destination, a, b = e.arguments(3)
    sign = 1 << bits - 1
    e.assign(destination, f"{e.value(a, bits)} & {sign} | {e.value(b, bits)} & {sign - 1}")


@instruction("min", "max", traits=Trait.FLOAT_FORM)
def _extreme(e: Emitter) -> None:
    is_min, spreads_nan = e.name == "min", e.take("NaN")
    xors_signs, ignores_signs = e.take("xorsign"), e.take("abs")
    form, bits = _float_type(e)

    def pick(a: Array, b: Array) -> Array:
        a_wins = (a < b if is_min else a > b) | ((a == b) & (np.signbit(a) == is_min))  # -0 is below +0
        return np.where(a_wins | np.isnan(a if spreads_nan else b), a, b)

    def extreme(*values: Array) -> Array:
        result = reduce(pick, map(np.abs, values) if ignores_signs else values)
        return (
            np.where(np.signbit(values[0]) ^ np.signbit(values[1]), -result, result) if xors_signs else result
        )

    _translate(e, form, bits, len(e.arguments(3, 4)) - 1, extreme)
