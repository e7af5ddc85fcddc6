"""A loaded kernel, whose blocks are translated when they first run."""

from functools import lru_cache

from nvfp4_gemm.simulator.ptx.emitter import BlockFunction, Emitter
from nvfp4_gemm.simulator.ptx.flow import FlowGraph
from nvfp4_gemm.simulator.ptx.parser import parse


class Program:
    def __init__(self, text: str, entry: str) -> None:
        self.entry = parse(text, entry)
        self._graph = FlowGraph(self.entry)
        self.blocks = self._graph.blocks
        self.functions: list[BlockFunction | None] = [None] * len(self.blocks)
        samples = {
            instruction.opcode: (block, instruction)
            for block in self.blocks
            for instruction in block.instructions
        }
        self.uses_wgmma = any(opcode.startswith("wgmma") for opcode in samples)
        # Each opcode is translated once now, so that an unknown modifier cannot hide in a cold path.
        for block, instruction in samples.values():
            Emitter(self._graph, block, tracks_wgmma=False).translate(instruction)

    def translate(self, number: int) -> BlockFunction:
        function = self.functions[number] = Emitter(self._graph, self.blocks[number], self.uses_wgmma).build()
        return function

    def translate_all(self) -> None:
        """Raise if any reachable instruction, with its operands, is not supported."""
        for number, function in enumerate(self.functions):
            if function is None:
                self.translate(number)


@lru_cache(maxsize=128)  # room for every build on a few architectures
def load_program(text: str, entry: str) -> Program:
    return Program(text, entry)
