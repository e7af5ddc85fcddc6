"""Integer arithmetic."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nvfp4_gemm.simulator.errors import unsupported
from nvfp4_gemm.simulator.instructions.operands import compute, expression, integer_type
from nvfp4_gemm.simulator.machine.lanes import SIGNED, UNSIGNED, Array, signed
from nvfp4_gemm.simulator.ptx.emitter import Emitter
from nvfp4_gemm.simulator.ptx.registry import instruction


@instruction("add", "sub")
def _add_or_subtract(e: Emitter) -> None:
    bits, _ = integer_type(e)
    mask = 2**bits - 1
    if e.name == "add":
        compute(e, (bits, bits), bits, lambda a, b: a + b & mask, operator.add)
    else:
        compute(e, (bits, bits), bits, lambda a, b: a - b & mask, operator.sub)


def _product(part: str, bits: int, is_signed: bool) -> tuple[Callable[..., int], Callable[..., Array] | None]:
    if part == "lo":
        low_mask = 2**bits - 1
        return lambda a, b: a * b & low_mask, operator.mul
    shift, result_bits = (bits, bits) if part == "hi" else (0, 2 * bits)
    mask = 2**result_bits - 1

    def scalar(a: int, b: int) -> int:
        return (signed(a, bits) * signed(b, bits) if is_signed else a * b) >> shift & mask

    def vector(a: Array, b: Array) -> Array:
        types = SIGNED if is_signed else UNSIGNED
        product = a.view(types[bits]).astype(types[2 * bits]) * b.view(types[bits])
        return (product >> shift).astype(UNSIGNED[bits]) if shift else product.view(UNSIGNED[2 * bits])

    return scalar, vector if bits < 64 else None


@instruction("mul", "mad")
def _multiply(e: Emitter) -> None:
    part, (bits, is_signed) = e.need("lo", "hi", "wide"), integer_type(e)
    if part == "wide" and bits == 64:
        raise unsupported("a 128-bit product")
    result_bits = 2 * bits if part == "wide" else bits
    destination, a, b, *addend = e.arguments(4 if e.name == "mad" else 3)
    result = expression(e, (a, b), (bits, bits), result_bits, *_product(part, bits, is_signed))
    if addend:
        mask = 2**result_bits - 1

        def add(x: Array, y: Array) -> Array:
            total = x + y
            return total & mask if type(total) is int else total

        result = e.apply(add, result, e.value(addend[0], result_bits))
    e.assign(destination, result)


@instruction("div", "rem")
def _divide(e: Emitter) -> None:
    bits, is_signed = integer_type(e)
    mask, wants_quotient = 2**bits - 1, e.name == "div"

    def scalar(a: int, b: int) -> int:
        if b == 0:
            return mask  # PTX leaves it unspecified
        if is_signed:
            a, b = signed(a, bits), signed(b, bits)
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        return (quotient if wants_quotient else a - quotient * b) & mask

    def vector(a: Array, b: Array) -> Array:
        if is_signed:
            a, b = a.view(SIGNED[bits]), b.view(SIGNED[bits])
        remainder = np.fmod(a, b)
        result = ((a - remainder) // b if wants_quotient else remainder).view(UNSIGNED[bits])
        return np.where(b == 0, UNSIGNED[bits].type(mask), result)

    compute(e, (bits, bits), bits, scalar, vector)


@instruction("min", "max")
def _extreme(e: Emitter) -> None:
    pick, pick_each = (min, np.minimum) if e.name == "min" else (max, np.maximum)
    if e.take("u16x2"):

        def by_halves(choose: Callable[..., Any]) -> Callable[..., Any]:
            return lambda a, b: choose(a & 0xFFFF, b & 0xFFFF) | choose(a >> 16, b >> 16) << 16

        compute(e, (32, 32), 32, by_halves(pick), by_halves(pick_each))
        return
    bits, is_signed = integer_type(e)
    if not is_signed:
        compute(e, (bits, bits), bits, pick, pick_each)
        return
    sign, view = 1 << bits - 1, SIGNED[bits]
    compute(
        e,
        (bits, bits),
        bits,
        lambda a, b: pick(a ^ sign, b ^ sign) ^ sign,
        lambda a, b: pick_each(a.view(view), b.view(view)).view(UNSIGNED[bits]),
    )


@instruction("neg", "abs")
def _sign(e: Emitter) -> None:
    bits, _ = integer_type(e, "s16", "s32", "s64")
    change, mask = operator.neg if e.name == "neg" else abs, 2**bits - 1
    compute(
        e,
        (bits,),
        bits,
        lambda a: change(signed(a, bits)) & mask,
        lambda a: change(a.view(SIGNED[bits])).view(UNSIGNED[bits]),
    )
