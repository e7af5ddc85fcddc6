"""Comparison and selection."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nvfp4_gemm.simulator.instructions.operands import (
    BIT_TYPES,
    INTEGER_TYPES,
    REGISTER_TYPES,
    expression,
    integer_type,
    width,
)
from nvfp4_gemm.simulator.machine.floats import FORMATS, flush_subnormals
from nvfp4_gemm.simulator.machine.lanes import ALL_LANES, SIGNED, UNSIGNED, Array, Value, blend, mask_of
from nvfp4_gemm.simulator.ptx.emitter import Emitter
from nvfp4_gemm.simulator.ptx.registry import Trait, instruction

Relation = Callable[[Any, Any], Any]

_ORDERS: dict[str, Relation] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_UNSIGNED_ORDERS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_FLOAT_ORDERS: dict[str, Relation] = _ORDERS | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


def _set_predicates(
    e: Emitter, bits: int, scalar: Callable[..., int] | None, vector: Callable[..., int]
) -> None:
    combination = e.take("and", "or", "xor")
    destinations, a, b, *other = e.arguments(4 if combination else 3)
    result = expression(e, (a, b), (bits, bits), 1, scalar, vector)
    tail = (
        f" { {'and': '&', 'or': '|', 'xor': '^'}[combination] } {e.value(other[0], 1)}" if combination else ""
    )
    if "|" in destinations:
        e.emit(f"holds = {result}")
        e.assign(destinations.split("|"), f"holds{tail}, (holds ^ {ALL_LANES}){tail}")
    else:
        e.assign(destinations, result + tail)


@instruction("setp")
def _compare_integers(e: Emitter) -> None:
    name = e.need(*_ORDERS, *_UNSIGNED_ORDERS)
    bits, is_signed = integer_type(e, *INTEGER_TYPES, *BIT_TYPES)
    holds = _ORDERS[_UNSIGNED_ORDERS.get(name, name)]
    # Flipping the sign bit makes unsigned order agree with signed order.
    sign, view = (1 << bits - 1, SIGNED[bits]) if is_signed else (0, UNSIGNED[bits])
    _set_predicates(
        e,
        bits,
        lambda a, b: ALL_LANES if holds(a ^ sign, b ^ sign) else 0,
        lambda a, b: mask_of(holds(a.view(view), b.view(view))),
    )


@instruction("setp", traits=Trait.FLOAT_FORM)
def _compare_floats(e: Emitter) -> None:
    holds, flushes = _FLOAT_ORDERS[e.need(*_FLOAT_ORDERS)], e.take("ftz")
    name = e.need("f16", "bf16", "f32", "f64")
    form = FORMATS[name]

    def compare(*operands: Array) -> int:
        values = [operand.view(form.dtype) for operand in operands]
        return mask_of(holds(*([flush_subnormals(value, form) for value in values] if flushes else values)))

    _set_predicates(e, width(name), None, compare)


@instruction("testp")
def _classify(e: Emitter) -> None:
    tests: dict[str, Callable[[Array], Array]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
    }
    test, name = tests[e.need(*tests)], e.need("f32", "f64")
    destination, a = e.arguments(2)
    dtype = FORMATS[name].dtype
    e.assign(destination, expression(e, [a], [width(name)], 1, None, lambda a: mask_of(test(a.view(dtype)))))


def _select(a: Value, b: Value, predicate: int, lanes: int, bits: int) -> Value:
    chosen = predicate & lanes
    return a if chosen == lanes else blend(chosen, a, b, bits) if chosen else b


@instruction("selp")
def _select_by_predicate(e: Emitter) -> None:
    bits = width(e.need(*REGISTER_TYPES))
    destination, a, b, predicate = e.arguments(4)
    e.assign(
        destination,
        e.apply(_select, e.value(a, bits), e.value(b, bits), e.value(predicate, 1), e.lanes, bits),
    )
