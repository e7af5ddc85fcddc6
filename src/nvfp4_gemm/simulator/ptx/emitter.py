"""Writes the Python function for one basic block. Each instruction's translator drives it.

The function is `block(warp, registers, lanes)` and returns the number of the next block. Registers
are local variables inside it, and only those that another block mentions are written back.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from nvfp4_gemm.simulator.errors import SimulationError, unsupported
from nvfp4_gemm.simulator.machine.lanes import ALL_LANES, blend, settle
from nvfp4_gemm.simulator.machine.special_registers import SPECIAL_REGISTERS
from nvfp4_gemm.simulator.machine.warpgroup import RegisterUse
from nvfp4_gemm.simulator.ptx.flow import Block, FlowGraph
from nvfp4_gemm.simulator.ptx.memoization import memoized
from nvfp4_gemm.simulator.ptx.parser import Instruction, parse_number, split_operands
from nvfp4_gemm.simulator.ptx.registry import Trait, definition

BlockFunction = Callable[[Any, dict[str, Any], int], int]


def elements(operand: str) -> list[str]:
    """Return the members of a vector operand, or a scalar operand alone."""
    return operand.strip("{}").split(",")


class Emitter:
    def __init__(self, graph: FlowGraph, block: Block, tracks_wgmma: bool) -> None:
        self.graph = graph
        self.entry = graph.entry
        self.block = block
        self.name = ""  # the registered start of the current opcode
        self.modifiers: list[str] = []
        self.operands: list[str] = []
        self.lanes = "lanes"  # an expression for the lanes that execute the current instruction
        self._instruction = block.instructions[0]
        self._tracks_wgmma = tracks_wgmma
        self._use: RegisterUse | None = None
        self._constants: dict[str, object] = {"blend": blend}
        self._variables: dict[str, str] = {}
        self._loaded: list[str] = []
        self._written: set[str] = set()
        self._lines: list[str] = []
        self._indent = ""
        self._next = ""

    def take(self, *options: str) -> str | None:
        """Consume the first modifier that is one of `options`. Any left at the end are an error."""
        for modifier in self.modifiers:
            if modifier in options:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *options: str) -> str:
        modifier = self.take(*options)
        if modifier is None:
            raise unsupported(f"`{self._instruction.opcode}`, which lacks one of .{', .'.join(options[:12])}")
        return modifier

    def need_all(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.need(modifier)

    def arguments(self, *counts: int) -> list[str]:
        """Return the operands, whose number must be one of `counts`."""
        if len(self.operands) not in counts:
            raise unsupported(f"`{self._instruction.opcode}` with {len(self.operands)} operands")
        return self.operands

    def constant(self, value: object) -> str:
        name = f"k{len(self._constants)}"
        self._constants[name] = value
        return name

    def bits(self, register: str) -> int:
        bits = self.entry.bits(register)
        if bits is None:
            raise unsupported(f"`{register}` where a register is expected")
        return bits

    def literal(self, operand: str) -> int:
        value = parse_number(operand)
        if value is None:
            raise unsupported(f"`{operand}` where a literal is expected")
        return value

    def value(self, operand: str, bits: int) -> str:
        """Return an expression for a source operand, as an unsigned number or a mask of lanes."""
        if operand.startswith("!"):
            return f"({self.value(operand[1:], 1)} ^ {ALL_LANES})"
        if (number := parse_number(operand)) is not None:
            return str(ALL_LANES * bool(number) if bits == 1 else number % 2**bits)
        if (width := self.entry.bits(operand)) is not None:
            if width != bits:
                raise unsupported(f"the {width}-bit register `{operand}` as a {bits}-bit operand")
            if self._use is not None:
                self._use.reads.setdefault(operand, self._instruction)
            return self._read(operand)
        if operand in SPECIAL_REGISTERS:
            return f"{self.constant(SPECIAL_REGISTERS[operand])}(warp)"
        name, _, displacement = operand.partition("+")
        variable = self.entry.variables.get(name)
        if variable is None:
            raise unsupported(f"the operand `{operand}`")
        base = {"shared": "warp.cta.shared.window", "param": "0", "local": "0"}
        start = base.get(variable.space, f"warp.launch.variables[{name!r}]")
        return f"({start} + {variable.offset + self.literal(displacement or '0')})"

    def values(self, operands: Sequence[str], bits: int) -> str:
        return f"({''.join(self.value(operand, bits) + ', ' for operand in operands)})"

    def address_parts(self, operand: str) -> tuple[str, int]:
        """Return the expression for the base of `[base+offset]`, and the offset."""
        match = re.fullmatch(r"\[([^+\-\]]+)\+?(-?\w+)?\]", operand)
        if match is None:
            raise unsupported(f"the address `{operand}`")
        return self.value(match[1], self.entry.bits(match[1]) or 64), self.literal(match[2] or "0")

    def address(self, operand: str, bits: int) -> str:
        base, offset = self.address_parts(operand)
        if offset == 0:
            return base
        return f"({base} {'+' if offset > 0 else '-'} {abs(offset)} & {2**bits - 1})"

    def apply(self, function: Callable[..., Any], *arguments: object) -> str:
        """Return an expression that calls a function of register values alone."""
        return f"{self.constant(function)}({', '.join(map(str, arguments))})"

    def settled(self, expression: str) -> str:
        """Return an expression that is an int whenever the executing lanes agree."""
        return self.apply(settle, expression, self.lanes)

    def call(self, function: Callable[..., Any], *arguments: object) -> str:
        """Return an expression for `function(warp, lanes, *arguments)`, which may have effects and faults."""
        self.emit(f"warp.instruction = {self.constant(self._instruction)}")
        return self.apply(function, "warp", self.lanes, *arguments)

    def perform(self, function: Callable[..., Any], *arguments: object) -> None:
        self.emit(self.call(function, *arguments))

    def emit(self, statement: str) -> None:
        self._lines.append(self._indent + statement)

    def assign(self, destination: str | Sequence[str], expression: str) -> None:
        """Store an expression in a register, or unpack it into several. `_` discards."""
        names = [destination] if isinstance(destination, str) else destination
        targets, merges = [], []
        for index, name in enumerate(names):
            if name == "_":
                targets.append("_")
                continue
            bits = self.bits(name)
            if self._instruction.guard:
                variable = self._read(name)
                targets.append(f"t{index}")
                merges.append(
                    f"{variable} = t{index} if guard == lanes else blend(guard, t{index}, {variable}, {bits})"
                )
            else:
                targets.append(self._variables.setdefault(name, f"r{len(self._variables)}"))
            self._written.add(name)
            if self._use is not None:
                self._use.writes.setdefault(name, self._instruction)
        self.emit(f"{', '.join(targets)}{'' if isinstance(destination, str) else ','} = {expression}")
        for merge in merges:
            self.emit(merge)

    def copy(self, destination: str, source: str, bits: int) -> None:
        """Assign for `mov`. ptxas removes the compiler's own copies around a wgmma, so they don't count."""
        use = self._use
        is_compilers = destination.startswith("%") and (source.startswith("%") or not self.entry.bits(source))
        if use is not None and is_compilers and source not in use.writes:
            use.copies.append((destination, source, self._instruction))
            self._use = None
        self.assign(destination, self.value(source, bits))
        self._use = use

    @property
    def is_guarded(self) -> bool:
        return self._instruction.guard is not None

    @property
    def following_block(self) -> int:
        return self.graph.number_at[self.block.start + len(self.block.instructions)]

    def jump(self, expression: str) -> None:
        """End the block. The expression is evaluated after the registers are written back."""
        self._next = f"({expression}) if guard else {self.following_block}" if self.is_guarded else expression

    def translate(self, instruction: Instruction) -> None:
        found = definition(instruction.opcode)
        self._instruction, self.name = instruction, found.name
        self.modifiers = instruction.opcode[len(found.name) :].split(".")[1:]
        self.operands = split_operands(instruction.operands)
        self._indent, self.lanes = "", "lanes"
        if found.name.startswith("wgmma"):
            self._use = None
        elif self._tracks_wgmma and self._use is None:
            self._use = RegisterUse()
            self.emit(f"if warp.wgmma: warp.wgmma.note(warp, {self.constant(self._use)})")
        try:
            if instruction.guard:
                self.emit(f"guard = {self.value(instruction.guard, 1)} & lanes")
                self.emit("if guard:")
                self._indent, self.lanes = "    ", "guard"
                self.emit("pass")
                if Trait.WHOLE_WARP in found.traits:
                    self.perform(_require_uniform_guard, "lanes")
            found.translate(self)
            if self.modifiers:
                raise unsupported(f"the modifier .{self.modifiers[0]} of `{instruction.opcode}`")
        except SimulationError as error:
            raise instruction.blame(error) from None

    def build(self) -> BlockFunction:
        for instruction in self.block.instructions:
            self.translate(instruction)
        loaded = set(self._loaded)
        crossing = self.graph.names_crossing_blocks
        self.block.results = {name for name in self._written if name in crossing or name in loaded}
        body = [
            *(f"{self._variables[name]} = registers[{name!r}]" for name in self._loaded),
            *self._lines,
            *(f"registers[{name!r}] = {self._variables[name]}" for name in self.block.results),
            f"return {self._next or self.following_block}",
        ]
        source = "\n    ".join(["def block(warp, registers, lanes):", *memoized(body, str(self.block.start))])
        namespace: dict[str, Any] = dict(self._constants)
        exec(compile(source, f"<PTX block at line {self.block.instructions[0].line}>", "exec"), namespace)
        return namespace["block"]

    def _read(self, register: str) -> str:
        if register not in self._variables:
            self._variables[register] = f"r{len(self._variables)}"
            self._loaded.append(register)
        return self._variables[register]


def _require_uniform_guard(warp: object, guard: int, lanes: int) -> None:
    if guard != lanes:
        raise SimulationError("divergence", f"the whole warp must execute this, but only lanes {guard:#x} do")
