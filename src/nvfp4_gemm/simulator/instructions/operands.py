"""Type names, and the translation of an instruction that only computes."""

from collections.abc import Callable, Sequence

from nvfp4_gemm.simulator.machine.lanes import Value, lanewise
from nvfp4_gemm.simulator.ptx.emitter import Emitter

BIT_TYPES = ("b16", "b32", "b64")
INTEGER_TYPES = ("u16", "u32", "u64", "s16", "s32", "s64")
BYTE_TYPES = ("b8", "u8", "s8")
REGISTER_TYPES = (*BIT_TYPES, *INTEGER_TYPES, "f32", "f64")


def width(type_name: str) -> int:
    if type_name == "pred":
        return 1
    bits, _, count = type_name.lstrip("bfsu").partition("x")
    return int(bits) * int(count or 1)


def integer_type(e: Emitter, *options: str) -> tuple[int, bool]:
    """Consume an integer type, and return its width and whether it is signed."""
    name = e.need(*(options or INTEGER_TYPES))
    return width(name), name[0] == "s"


def expression(
    e: Emitter,
    sources: Sequence[str],
    widths: Sequence[int],
    result_bits: int,
    scalar: Callable[..., int] | None = None,
    vector: Callable[..., Value] | None = None,
) -> str:
    return e.apply(lanewise(widths, result_bits, scalar, vector), *map(e.value, sources, widths))


def compute(
    e: Emitter,
    widths: Sequence[int],
    result_bits: int,
    scalar: Callable[..., int] | None = None,
    vector: Callable[..., Value] | None = None,
) -> None:
    """Translate `op d, a, ...`, given its form for ints, for arrays, or both."""
    destination, *sources = e.arguments(len(widths) + 1)
    e.assign(destination, settled(e, expression(e, sources, widths, result_bits, scalar, vector)))


def settled(e: Emitter, result: str) -> str:
    """A warp's number is computed from the thread index, and much else from that, so look for it."""
    return e.settled(result) if e.graph.thread_index_registers.intersection(e.operands[1:]) else result
