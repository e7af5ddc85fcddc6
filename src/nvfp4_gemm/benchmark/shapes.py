"""The benchmark's problems, and the work that each one is."""

import itertools
from typing import NamedTuple

from nvfp4_gemm.leaderboard import BENCHMARK_SHAPES

# NVFP4 has four bits for each value and one byte for 16 of them.
VALUE_BYTES = {"nvfp4": 9 / 16, "float16": 2.0, "bfloat16": 2.0}
_OUTPUT_BYTES = 2


class Shape(NamedTuple):
    """Groups that share N (`rows`) and K, each with its own M (`tokens`)."""

    name: str
    tokens: tuple[int, ...]
    rows: int
    k: int

    @property
    def groups(self) -> int:
        return len(self.tokens)

    @property
    def offsets(self) -> tuple[int, ...]:
        return (0, *itertools.accumulate(self.tokens))

    @property
    def flops(self) -> int:
        return 2 * sum(self.tokens) * self.rows * self.k

    def input_bytes(self, activations: str = "nvfp4", weights: str = "nvfp4") -> int:
        column = sum(self.tokens) * VALUE_BYTES[activations] + self.groups * self.rows * VALUE_BYTES[weights]
        return int(column * self.k)

    def moved_bytes(self, activations: str = "nvfp4", weights: str = "nvfp4") -> int:
        """Every input read once, and the output written once."""
        return self.input_bytes(activations, weights) + sum(self.tokens) * self.rows * _OUTPUT_BYTES

    def describe(self) -> str:
        fewest, most = min(self.tokens), max(self.tokens)
        tokens = f"{most}" if fewest == most else f"{fewest} to {most}"
        return f"{self.groups} groups, M {tokens}, N {self.rows}, K {self.k}"


# The leaderboard's four, over which the headline ratio is taken.
HEADLINE = tuple(BENCHMARK_SHAPES)

SHAPES = {
    shape.name: shape
    for shape in (
        *(Shape(name, m, n[0], k[0]) for name, (m, n, k) in BENCHMARK_SHAPES.items()),
        Shape("decode", (4,) * 32, 4096, 7168),
        Shape("small", (8,) * 128, 1536, 2048),
        Shape("prefill", (1024,) * 8, 4096, 7168),
    )
}
