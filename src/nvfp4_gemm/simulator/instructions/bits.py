"""Logic, shifts, bit fields and byte permutations."""

import operator
from functools import cache, lru_cache
from itertools import permutations, product

import numpy as np

from nvfp4_gemm.simulator.instructions.operands import (
    BIT_TYPES,
    INTEGER_TYPES,
    compute,
    integer_type,
    settled,
    width,
)
from nvfp4_gemm.simulator.machine.lanes import (
    ALL_LANES,
    LANE_IDS,
    SIGNED,
    UNSIGNED,
    Array,
    Value,
    broadcast,
    signed,
    spread,
)
from nvfp4_gemm.simulator.ptx.emitter import Emitter
from nvfp4_gemm.simulator.ptx.parser import parse_number
from nvfp4_gemm.simulator.ptx.registry import instruction

_SYMBOLS = {"and": "&", "or": "|", "xor": "^"}
_WORD = 0xFFFFFFFF
_WORD_TYPES = ("u32", "u64", "s32", "s64")
_BYTE = UNSIGNED[8]
_NIBBLE_SHIFTS = np.arange(0, 16, 4)
_FIRST_BYTES = LANE_IDS.repeat(4).astype(np.intp) * 4
_BYTE_PLACES = np.array([0, 1, 2, 3, 128, 129, 130, 131])


def _with_literal(e: Emitter, source: str, symbol: str, literal: int, bits: int) -> str:
    """NumPy is twice as fast with an array for an operand as with an int, so a literal has both forms."""
    a, truncation = e.value(source, bits), f" & {2**bits - 1}" if symbol == "<<" else ""
    as_array = e.constant(broadcast(literal, bits))
    return settled(
        e, f"({a} {symbol} {literal}{truncation} if type({a}) is int else {a} {symbol} {as_array})"
    )


@instruction("and", "or", "xor")
def _logic(e: Emitter) -> None:
    bits = width(e.need(*BIT_TYPES, "pred"))
    destination, a, b = e.arguments(3)
    literal = parse_number(b)
    if literal is None or bits == 1:
        e.assign(destination, f"{e.value(a, bits)} {_SYMBOLS[e.name]} {e.value(b, bits)}")
    else:
        e.assign(destination, _with_literal(e, a, _SYMBOLS[e.name], literal % 2**bits, bits))


@instruction("not")
def _not(e: Emitter) -> None:
    bits = width(e.need(*BIT_TYPES, "pred"))
    destination, a = e.arguments(2)
    e.assign(destination, f"{e.value(a, bits)} ^ {ALL_LANES if bits == 1 else 2**bits - 1}")


@cache
def _truth_table_formula(table: int) -> str:
    """Return a Python expression in a, b and c for one of lop3's tables, and a short one if it can."""
    inputs = {"a": 0xF0, "b": 0xCC, "c": 0xAA}
    operations = {"&": operator.and_, "|": operator.or_, "^": operator.xor}
    for (x, y, z), inner, outer in product(permutations(inputs), operations, operations):
        if operations[outer](operations[inner](inputs[x], inputs[y]), inputs[z]) == table:
            return f"({x} {inner} {y}) {outer} {z}"
    # Every table is an exclusive or of products of the inputs.
    terms = []
    for row in range(8):
        if sum(table >> subset & 1 for subset in range(8) if subset & row == subset) % 2:
            factors = [name for name, bit in zip("abc", (4, 2, 1), strict=True) if row & bit]
            terms.append(" & ".join(factors) or str(_WORD))
    return " ^ ".join(terms) or "0"


@instruction("lop3")
def _lop3(e: Emitter) -> None:
    e.need("b32")
    destination, *sources, table = e.arguments(5)
    formula = _truth_table_formula(e.literal(table))
    values = dict(zip("abc", [e.value(source, 32) for source in sources], strict=True))
    e.assign(destination, "".join(values.get(character, character) for character in formula))


@instruction("shl", "shr")
def _shift(e: Emitter) -> None:
    is_left = e.name == "shl"
    bits, is_signed = integer_type(e, *BIT_TYPES, *(() if is_left else INTEGER_TYPES))
    destination, a, amount = e.arguments(3)
    literal, mask = parse_number(amount), 2**bits - 1
    if literal is not None and 0 <= literal < bits and not is_signed:
        e.assign(destination, _with_literal(e, a, "<<" if is_left else ">>", literal, bits))
        return
    shift = operator.lshift if is_left else operator.rshift
    view, limit = (SIGNED if is_signed else UNSIGNED)[bits], broadcast(bits, 32)
    compute(
        e,
        (bits, 32),
        bits,
        lambda a, n: shift(signed(a, bits) if is_signed else a, min(n, bits)) & mask,
        lambda a, n: shift(a.view(view), np.minimum(n, limit).astype(view)).view(UNSIGNED[bits]),
    )


@instruction("shf")
def _funnel_shift(e: Emitter) -> None:
    is_left, clamps = e.need("l", "r") == "l", e.need("clamp", "wrap") == "clamp"
    e.need("b32")

    def funnel(low: Value, high: Value, amount: Value) -> Value:
        if clamps:
            amount = min(amount, 32) if type(amount) is int else np.minimum(amount, 32)
        else:
            amount = amount & 31
        if is_left:
            return (high << amount | low >> 32 - amount) & _WORD
        return (high << 32 - amount | low >> amount) & _WORD

    destination, *sources = e.arguments(4)
    e.assign(destination, e.apply(funnel, *[e.value(source, 32) for source in sources]))


@instruction("bfe")
def _extract_field(e: Emitter) -> None:
    bits, is_signed = integer_type(e, *_WORD_TYPES)
    destination, a, position, length = e.arguments(4)
    start, count = parse_number(position), parse_number(length)
    if not is_signed and start is not None and count is not None and 0 <= start <= start + count <= bits:
        e.assign(destination, settled(e, f"{e.value(a, bits)} >> {start} & {2**count - 1}"))
        return

    def extract(a: int, start: int, count: int) -> int:
        start, count = start & 255, count & 255
        field = (signed(a, bits) if is_signed else a) >> start & 2**count - 1
        return (signed(field, count) if is_signed and count else field) % 2**bits

    compute(e, (bits, 32, 32), bits, extract)


@instruction("bfi")
def _insert_field(e: Emitter) -> None:
    bits = width(e.need("b32", "b64"))

    def insert(field: int, base: int, start: int, count: int) -> int:
        mask = (2 ** (count & 255) - 1 << (start & 255)) % 2**bits
        return base & ~mask | field << (start & 255) & mask

    compute(e, (bits, bits, 32, 32), bits, insert)


@instruction("bmsk")
def _bit_mask(e: Emitter) -> None:
    limit = (lambda n: min(n, 32)) if e.need("clamp", "wrap") == "clamp" else (lambda n: n & 31)
    e.need("b32")
    compute(e, (32, 32), 32, lambda start, count: 2 ** limit(count) - 1 << limit(start) & _WORD)


@instruction("popc", "clz", "brev")
def _count_or_reverse(e: Emitter) -> None:
    bits = width(e.need("b32", "b64"))
    if e.name == "popc":
        compute(e, (bits,), 32, int.bit_count, lambda a: np.bitwise_count(a).astype(np.uint32))
    elif e.name == "clz":
        compute(e, (bits,), 32, lambda a: bits - a.bit_length())
    else:
        compute(e, (bits,), bits, lambda a: int(f"{a:0{bits}b}"[::-1], 2))


@instruction("bfind")
def _find_top_bit(e: Emitter) -> None:
    wants_shift, (bits, is_signed) = e.take("shiftamt"), integer_type(e, *_WORD_TYPES)

    def find(a: int) -> int:
        length = (~signed(a, bits) if is_signed and a >> bits - 1 else a).bit_length()
        return _WORD if length == 0 else bits - length if wants_shift else length - 1

    compute(e, (bits,), 32, find)


@lru_cache(maxsize=4096)
def _byte_choices(selectors: int | bytes) -> tuple[Array, bool, Array | None]:
    """Return where each result byte is in the bytes of a and b, if any is in b, and which become signs."""
    words = broadcast(selectors, 32) if isinstance(selectors, int) else np.frombuffer(selectors, np.uint32)
    nibbles = (words[:, None] >> _NIBBLE_SHIFTS).ravel()
    signs = nibbles & 8 != 0
    places = _FIRST_BYTES + _BYTE_PLACES.take(nibbles & 7)
    return places, 4 in (nibbles & 4).tolist(), signs if np.count_nonzero(signs) else None


def _permute(a: Value, b: Value, selectors: Value) -> Value:
    places, needs_b, signs = _byte_choices(selectors if type(selectors) is int else selectors.tobytes())
    if needs_b:
        chosen = np.frombuffer(spread(a, 32).tobytes() + spread(b, 32).tobytes(), _BYTE).take(places)
    else:
        chosen = spread(a, 32).view(_BYTE).take(places)
    if signs is not None:
        chosen = np.where(signs, (chosen.view(np.int8) >> 7).view(np.uint8), chosen)
    words = chosen.view(UNSIGNED[32])
    return words.item(0) if type(a) is type(b) is type(selectors) is int else words


@instruction("prmt")
def _permute_bytes(e: Emitter) -> None:
    e.need("b32")
    destination, *sources = e.arguments(4)
    e.assign(destination, e.apply(_permute, *[e.value(source, 32) for source in sources]))
