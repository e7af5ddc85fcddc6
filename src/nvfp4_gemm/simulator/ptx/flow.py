"""Basic blocks, numbered so that running the lowest first brings divergent lanes back together."""

from dataclasses import dataclass, field
from itertools import pairwise

from nvfp4_gemm.simulator.errors import SimulationError, unsupported
from nvfp4_gemm.simulator.machine.lanes import ALL_LANES
from nvfp4_gemm.simulator.ptx.parser import NAME, Entry, Instruction, parse_number, split_operands
from nvfp4_gemm.simulator.ptx.registry import Trait, definition

_COLLECTIVE = Trait.WHOLE_WARP | Trait.MEMBER_MASK


@dataclass
class Block:
    start: int
    instructions: list[Instruction]
    # The lanes that must be together on entry: a mask, or the register that holds one.
    members: int | str = 0
    # The registers that the block leaves for others. Known once it is translated.
    results: set[str] = field(default_factory=set)


class FlowGraph:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._traits: dict[str, Trait] = {}
        for instruction in entry.instructions:
            if instruction.opcode not in self._traits:
                try:
                    self._traits[instruction.opcode] = definition(instruction.opcode).traits
                except SimulationError as error:
                    raise instruction.blame(error) from None
        self.blocks = self._reverse_postorder(self._cut())
        self.number_at = {block.start: number for number, block in enumerate(self.blocks)}

        self.thread_index_registers = {
            split_operands(i.operands)[0] for i in entry.instructions if i.operands.endswith("%tid.x")
        }
        seen: set[str] = set()
        self.names_crossing_blocks: set[str] = set()
        for block in self.blocks:
            names = set(NAME.findall(" ".join(f"{i.guard or ''} {i.operands}" for i in block.instructions)))
            self.names_crossing_blocks |= names & seen
            seen |= names

    def number(self, label: str) -> int:
        return self.number_at[self.entry.labels[label]]

    def _cut(self) -> dict[int, Block]:
        instructions = self.entry.instructions
        starts = {0, len(instructions), *self.entry.labels.values()}
        needs: dict[int, int | str] = {}
        for index, instruction in enumerate(instructions):
            traits = self._traits[instruction.opcode]
            if not traits:
                continue
            if traits & (Trait.JUMPS | Trait.BLOCKS):
                starts.add(index + 1)
            if traits & _COLLECTIVE:
                needs[index] = _members(instruction, traits)
                # A need for the whole warp moves to the top of its block, which keeps blocks long.
                if needs[index] != ALL_LANES:
                    starts.update((index, index + 1))
        blocks = {}
        for start, stop in pairwise(sorted(starts)):
            members = next((needs[index] for index in range(start, stop) if index in needs), 0)
            blocks[start] = Block(start, instructions[start:stop], members)
        return blocks

    def _successors(self, block: Block) -> list[int]:
        last = block.instructions[-1]
        jumps = Trait.JUMPS in self._traits[last.opcode]
        successors = [block.start + len(block.instructions)] if last.guard or not jumps else []
        if jumps and last.operands:
            target = split_operands(last.operands)[-1]
            for label in self.entry.branch_tables.get(target, [target]):
                if label not in self.entry.labels:
                    raise last.blame(unsupported(f"a jump to `{label}`, which is not a label"))
                successors.append(self.entry.labels[label])
        return sorted(successors)

    def _reverse_postorder(self, blocks: dict[int, Block]) -> list[Block]:
        """Later text is visited first, so that a loop's body comes before the code that follows the loop."""
        finished, seen = [], {0}
        stack = [(blocks[0], self._successors(blocks[0]))]
        while stack:
            block, successors = stack[-1]
            if not successors:
                finished.append(block)
                stack.pop()
            elif (start := successors.pop()) not in seen:
                seen.add(start)
                stack.append((blocks[start], self._successors(blocks[start])))
        return finished[::-1]


def _members(instruction: Instruction, traits: Trait) -> int | str:
    if Trait.WHOLE_WARP in traits:
        return ALL_LANES
    operand = split_operands(instruction.operands)[-1]
    mask = parse_number(operand)
    return operand if mask is None else mask & ALL_LANES
