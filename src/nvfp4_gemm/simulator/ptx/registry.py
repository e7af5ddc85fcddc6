"""Which function translates each opcode, and how that opcode bears on control flow."""

from collections.abc import Callable
from enum import Flag, auto
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from nvfp4_gemm.simulator.errors import unsupported

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.ptx.emitter import Emitter

Translator = Callable[["Emitter"], None]
FLOAT_TYPES = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f32x2", "f64")


class Trait(Flag):
    NONE = 0
    JUMPS = auto()  # chooses the next block itself
    BLOCKS = auto()  # may put its lanes to sleep, so it ends a block
    WHOLE_WARP = auto()  # needs every live lane
    MEMBER_MASK = auto()  # needs the lanes named by its last operand
    FLOAT_FORM = auto()  # takes over from the integer form when the opcode ends in a floating-point type


class Definition(NamedTuple):
    name: str
    translate: Translator
    traits: Trait


_DEFINITIONS: dict[tuple[str, bool], Definition] = {}


def instruction(*names: str, traits: Trait = Trait.NONE) -> Callable[[Translator], Translator]:
    """Register a translator for the opcodes that start with any of `names`."""

    def register(translate: Translator) -> Translator:
        for name in names:
            _DEFINITIONS[name, Trait.FLOAT_FORM in traits] = Definition(name, translate, traits)
        return translate

    return register


@cache
def definition(opcode: str) -> Definition:
    parts = opcode.split(".")
    for length in range(len(parts), 0, -1):
        name = ".".join(parts[:length])
        found = _DEFINITIONS.get((name, parts[-1] in FLOAT_TYPES)) or _DEFINITIONS.get((name, False))
        if found:
            return found
    raise unsupported(f"the instruction `{opcode}`")
