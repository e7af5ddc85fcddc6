"""Keeps a wrong result from being timed. `nvfp4-gemm check` is the strict test; this one is quick."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm import reference
from nvfp4_gemm.benchmark.operands import ValuePattern, activation_pattern, weight_pattern
from nvfp4_gemm.benchmark.shapes import Shape

SAMPLED_TOKENS = 32
SAMPLED_ROWS = 64
_TOKENS_OF_SOME_GROUPS = 6

# Wide enough for bfloat16 results and for peers that join partial sums in 16 bits. At the largest K,
# one lost block of 16 products typically moves a sum by ten times as much.
_RELATIVE_TOLERANCE = 2.0**-7
_SHARE_OF_TYPICAL_SUM = 2.0**-8
_POISON = 0xFFFF

# Decodes some rows of a group's matrix.
RowReader = Callable[[int, NDArray[np.intp]], NDArray[np.float64]]
# Some tokens of a group, some weight rows, and their products.
_Grid = tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float64]]


class WrongResultError(RuntimeError):
    """An output differs from the reference."""


class Expected:
    """The float64 product on a grid of elements in every group, corners included."""

    def __init__(self, shape: Shape, activations: RowReader, weights: RowReader) -> None:
        self._shape = shape
        self._grids = []
        for group, count in enumerate(shape.tokens):
            tokens, rows = spread(count, SAMPLED_TOKENS), spread(shape.rows, SAMPLED_ROWS)
            self._grids.append(
                (tokens, rows, reference.gemm(activations(group, tokens), weights(group, rows)))
            )

    @classmethod
    def from_patterns(cls, shape: Shape) -> "Expected":
        offsets = shape.offsets
        return cls(
            shape,
            lambda group, tokens: activation_pattern().rows(offsets[group] + tokens, shape.k),
            lambda group, rows: weight_pattern().rows(group * shape.rows + rows, shape.k),
        )

    def check_stacked(self, result: NDArray[Any]) -> None:
        self.check(np.split(result, self._shape.offsets[1:-1]))

    def check(self, results: Sequence[NDArray[Any]]) -> None:
        """Raise unless each group's 16-bit result was written everywhere and is right on the grid."""
        for group, (result, grid) in enumerate(zip(results, self._grids, strict=True)):
            _check_group(group, result, result[np.ix_(*grid[:2])], grid)


def check_some_groups(shape: Shape, out: Any, activations: ValuePattern) -> None:
    """Check a few rows of the first, last, largest and smallest group of a CuPy `[T, N]`."""
    hit = [group for group, size in enumerate(shape.tokens) if size]
    offsets, size_of = shape.offsets, shape.tokens.__getitem__
    for group in sorted({hit[0], hit[-1], max(hit, key=size_of), min(hit, key=size_of)}):
        tokens = offsets[group] + spread(size_of(group), _TOKENS_OF_SOME_GROUPS)
        rows = spread(shape.rows, SAMPLED_ROWS)
        truth = reference.gemm(
            activations.rows(tokens, shape.k),
            weight_pattern().rows(group * shape.rows + rows, shape.k),
        )
        result = np.stack([out[token].get() for token in tokens.tolist()])
        _check_group(group, result, result[:, rows], (tokens - offsets[group], rows, truth))


def _check_group(group: int, result: NDArray[Any], sample: NDArray[Any], grid: _Grid) -> None:
    tokens, rows, truth = grid
    if unwritten := np.count_nonzero(result.view(np.uint16) == _POISON):
        raise WrongResultError(f"{unwritten} elements of group {group} were not written.")
    found = sample.astype(np.float64)
    allowed = _RELATIVE_TOLERANCE * np.abs(truth) + _SHARE_OF_TYPICAL_SUM * np.sqrt(np.mean(truth**2))
    if len(wrong := np.argwhere(~(np.abs(found - truth) <= allowed))):
        i, j = wrong[0]
        raise WrongResultError(
            f"{len(wrong)} of {truth.size} sampled elements of group {group} are wrong: "
            f"[{tokens[i]}, {rows[j]}] is {found[i, j]:g}, and should be {truth[i, j]:g}."
        )


def spread(size: int, most: int) -> NDArray[np.intp]:
    return np.linspace(0, size - 1, min(size, most)).round().astype(np.intp)
