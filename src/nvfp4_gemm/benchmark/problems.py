"""The benchmark's problems: their shapes, their data, and the check that keeps a wrong result untimed.

A matrix of any size goes round a pattern of random NVFP4 blocks, so it costs one small draw. Its decoded
values, which are exact in both 16-bit types, go round the decoded pattern, so every contender multiplies
the same numbers. The check is a quick one: `nvfp4-gemm check` is the strict test.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm import reference
from nvfp4_gemm.formats import BLOCK_VALUES
from nvfp4_gemm.leaderboard import BENCHMARK_SHAPES
from nvfp4_gemm.runtime.arrays import numpy_dtype

# NVFP4 has four bits for each value and one byte for 16 of them.
VALUE_BYTES = {"nvfp4": 9 / 16, "float16": 2.0, "bfloat16": 2.0}
_OUTPUT_BYTES = 2

# A prime, so that equal rows are this many rows apart whatever K is.
_BLOCKS = 262139
# 0.25 to 1.875, with every mantissa. Sums then stay far inside float16's range.
_SCALE_BYTES = (0x28, 0x40)

SAMPLED_TOKENS = 32
SAMPLED_ROWS = 64
_TOKENS_OF_SOME_GROUPS = 6
# Wide enough for bfloat16 results and for peers that join partial sums in float16. At the largest K,
# one lost block of 16 products typically moves a sum by ten times as much, or in FP8, whose sums are short,
# by about as much.
_RELATIVE_TOLERANCE = 2.0**-7
_SHARES_OF_TYPICAL_SUM = {"exact": 2.0**-8, "fp8": 2.0**-5}
_SHARE_WITH_BFLOAT16_SUMS = 2.0**-6  # only for a peer that adds up its splits of K in so few bits
_POISON = 0xFFFF

# Decodes some rows of a group's matrix.
RowReader = Callable[[int, NDArray[np.intp]], NDArray[np.float64]]
# Some tokens of a group, some weight rows, and their products.
_Grid = tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float64]]


class Shape(NamedTuple):
    """Groups that share N (`rows`) and K, each with its own M (`tokens`)."""

    name: str
    tokens: tuple[int, ...]
    rows: int
    k: int
    dead_rows: int = 0  # in the buffers, after the last group
    capacity: int = 0  # if not 0, the form is masked: each group has this many rows of the buffers

    @property
    def groups(self) -> int:
        return len(self.tokens)

    @property
    def offsets(self) -> tuple[int, ...]:
        return (0, *itertools.accumulate(self.capacity or size for size in self.tokens))

    @property
    def buffer_rows(self) -> int:
        return self.offsets[-1] + self.dead_rows

    @property
    def layout(self) -> tuple[int, ...]:
        """What tells a stacked GEMM where its groups are."""
        return self.tokens if self.capacity else self.offsets

    @property
    def hit(self) -> "Shape":
        """Only the groups that have tokens."""
        return Shape(self.name, tuple(size for size in self.tokens if size), self.rows, self.k)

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


def repeated(pattern: cupy.ndarray, shape: tuple[int, ...]) -> cupy.ndarray:
    """Return a new array whose elements, in memory order, go round and round the pattern's."""
    array = cupy.empty(shape, pattern.dtype)
    filled = min(pattern.nbytes, array.nbytes)
    array.data.copy_from_device_async(pattern.data, filled)
    while filled < array.nbytes:
        step = min(filled, array.nbytes - filled)
        (array.data + filled).copy_from_device_async(array.data, step)
        filled += step
    return array


def cloned(source: cupy.ndarray) -> cupy.ndarray:
    """Copy an array that has no gaps, and keep its strides."""
    copy = cupy.ndarray(source.shape, source.dtype, cupy.cuda.alloc(source.nbytes), source.strides)
    copy.data.copy_from_device_async(source.data, source.nbytes)
    return copy


def release_memory() -> None:
    """Blocks of one shape's sizes are of little use to the next, and of none to a peer's allocator."""
    cupy.get_default_memory_pool().free_all_blocks()


def poisoned(shape: tuple[int, ...], dtype: str) -> cupy.ndarray:
    """Return an array of NaN."""
    array = cupy.empty(shape, numpy_dtype(dtype))
    array.data.memset_async(0xFF, array.nbytes)
    return array


class ValuePattern:
    def __init__(self, values: NDArray[np.float64]) -> None:
        self._values = values
        self._on_gpu = functools.cache(lambda dtype: cupy.asarray(values.astype(numpy_dtype(dtype))))

    def rows(self, indices: NDArray[np.intp], k: int) -> NDArray[np.float64]:
        """Return the values of some rows of a matrix, or of a stack whose rows are counted through."""
        return self._values.take(_blocks_of(indices, k), axis=0).reshape(len(indices), k)

    def mapped(self, function: Callable[[NDArray[np.float64]], NDArray[np.float64]]) -> "ValuePattern":
        return ValuePattern(function(self._values))

    def decoded(self, dtype: str, *shape: int) -> cupy.ndarray:
        """Return a new float16 or bfloat16 array on the GPU."""
        return repeated(self._on_gpu(dtype), shape)


class Pattern(ValuePattern):
    def __init__(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        self.data = random.integers(0, 256, (_BLOCKS, BLOCK_VALUES // 2), np.uint8)
        self.scales = random.integers(*_SCALE_BYTES, (_BLOCKS, 1), np.uint8)
        super().__init__(reference.decode(self.data, self.scales))

    def packed_rows(self, indices: NDArray[np.intp], k: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Return the data and the row-layout scales of some rows."""
        blocks = _blocks_of(indices, k)
        return self.data.take(blocks, axis=0).reshape(*indices.shape, k // 2), self.scales.take(blocks)

    def packed(self, *shape: int) -> tuple[cupy.ndarray, cupy.ndarray]:
        """Return new data and row-layout scales on the GPU, for a shape in values."""
        *leading, k = shape
        data, scales = self._packed_on_gpu
        return repeated(data, (*leading, k // 2)), repeated(scales, (*leading, k // BLOCK_VALUES))

    @functools.cached_property
    def _packed_on_gpu(self) -> tuple[cupy.ndarray, cupy.ndarray]:
        return cupy.asarray(self.data), cupy.asarray(self.scales)


def _blocks_of(rows: NDArray[np.intp], k: int) -> NDArray[np.intp]:
    row_blocks = k // BLOCK_VALUES
    return (rows[..., None] * row_blocks + np.arange(row_blocks)) % _BLOCKS


@functools.cache
def activation_pattern() -> Pattern:
    return Pattern(seed=1)


@functools.cache
def weight_pattern() -> Pattern:
    return Pattern(seed=2)


@functools.cache
def hidden_pattern(dtype: str) -> ValuePattern:
    """Values like those between a layer's GEMMs. Using every bit, they draw more power and so take longer."""
    gate, up = np.random.default_rng(6).standard_normal((2, _BLOCKS, BLOCK_VALUES))
    return ValuePattern((gate / (1 + np.exp(-gate)) * up).astype(numpy_dtype(dtype)).astype(np.float64))


class WrongResultError(RuntimeError):
    """An output differs from the reference."""


class Expected:
    """The float64 product on a grid of elements in every group, corners included."""

    def __init__(
        self, shape: Shape, activations: RowReader, weights: RowReader, precision: str = "exact"
    ) -> None:
        self._shape, self._share = shape, _SHARES_OF_TYPICAL_SUM[precision]
        self._grids = []
        for group, count in enumerate(shape.tokens):
            tokens, rows = spread(count, SAMPLED_TOKENS), spread(shape.rows, SAMPLED_ROWS)
            truth = reference.gemm(activations(group, tokens), weights(group, rows), precision=precision)
            self._grids.append((tokens, rows, truth))

    @classmethod
    def from_patterns(cls, shape: Shape, precision: str = "exact") -> "Expected":
        offsets = shape.offsets
        return cls(
            shape,
            lambda group, tokens: activation_pattern().rows(offsets[group] + tokens, shape.k),
            lambda group, rows: weight_pattern().rows(group * shape.rows + rows, shape.k),
            precision,
        )

    def check_stacked(self, result: NDArray[Any], sums_in_bfloat16: bool = False) -> None:
        share = _SHARE_WITH_BFLOAT16_SUMS if sums_in_bfloat16 else None
        self.check(np.split(result, self._shape.offsets[1:-1]), share)

    def check(self, results: Sequence[NDArray[Any]], share: float | None = None) -> None:
        """Raise unless each group's 16-bit result was written everywhere and is right on the grid."""
        for group, (result, grid) in enumerate(zip(results, self._grids, strict=True)):
            _check_group(group, result, result[np.ix_(*grid[:2])], grid, share or self._share)


def check_some_groups(shape: Shape, out: Any, activations: ValuePattern, precision: str = "exact") -> None:
    """Check a few rows of the first, last, largest and smallest group of a `[T, N]`."""
    for group, (first, grid) in _grids_of_some_groups(shape, activations, precision).items():
        result = np.stack([cupy.asnumpy(out[first + token]) for token in grid[0].tolist()])
        _check_group(group, result, result[:, grid[1]], grid, _SHARES_OF_TYPICAL_SUM[precision])


@functools.lru_cache(maxsize=1)  # contenders come one after another with the same shape
def _grids_of_some_groups(
    shape: Shape, activations: ValuePattern, precision: str
) -> dict[int, tuple[int, _Grid]]:
    hit = [group for group, size in enumerate(shape.tokens) if size]
    offsets, size_of, rows = shape.offsets, shape.tokens.__getitem__, spread(shape.rows, SAMPLED_ROWS)
    grids = {}
    for group in sorted({hit[0], hit[-1], max(hit, key=size_of), min(hit, key=size_of)}) if hit else ():
        tokens = spread(size_of(group), _TOKENS_OF_SOME_GROUPS)
        truth = reference.gemm(
            activations.rows(offsets[group] + tokens, shape.k),
            weight_pattern().rows(group * shape.rows + rows, shape.k),
            precision=precision,
        )
        grids[group] = offsets[group], (tokens, rows, truth)
    return grids


def check_dead_rows(shape: Shape, out: Any) -> None:
    """Check that the first and the last row after the last group of a `[T, N]` are still poisoned."""
    dead = range(shape.offsets[-2] + shape.tokens[-1], shape.buffer_rows)
    for row in {*dead[:1], *dead[-1:]}:
        if (cupy.asnumpy(out[row]).view(np.uint16) != _POISON).any():
            raise WrongResultError(f"Row {row} belongs to no group, but was written.")


def _check_group(group: int, result: NDArray[Any], sample: NDArray[Any], grid: _Grid, share: float) -> None:
    tokens, rows, truth = grid
    if unwritten := np.count_nonzero(result.view(np.uint16) == _POISON):
        raise WrongResultError(f"{unwritten} elements of group {group} were not written.")
    found = sample.astype(np.float64)
    allowed = _RELATIVE_TOLERANCE * np.abs(truth) + share * np.sqrt(np.mean(truth**2))
    if len(wrong := np.argwhere(~(np.abs(found - truth) <= allowed))):
        i, j = wrong[0]
        raise WrongResultError(
            f"{len(wrong)} of {truth.size} sampled elements of group {group} are wrong: "
            f"[{tokens[i]}, {rows[j]}] is {found[i, j]:g}, and should be {truth[i, j]:g}."
        )


def spread(size: int, most: int) -> NDArray[np.intp]:
    return np.linspace(0, size - 1, min(size, most)).round().astype(np.intp)
