"""One way to compute one shape, ready to be checked and timed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
from numpy.typing import NDArray

from nvfp4_gemm.benchmark.operands import ValuePattern
from nvfp4_gemm.benchmark.shapes import Shape
from nvfp4_gemm.benchmark.timing import Capture, Work, capture_with_cupy


class Contender(NamedTuple):
    calls: Sequence[Work]  # one for each set of arrays
    read_result: Callable[[], NDArray[Any]]  # the last call's, with all groups in one [T, N]
    moved_bytes: int
    capture: Capture = capture_with_cupy
    kernel: str | None = None
    staged: tuple[str, ...] = ()


class Entry(NamedTuple):
    """A contender that has yet to be set up, which may fail."""

    name: str
    is_ours: bool
    set_up: Callable[[], Contender]


class StackedGemm(NamedTuple):
    """A library's GEMM over a stack of experts, whose weights can serve many problems."""

    name: str
    is_ours: bool
    new_weights: Callable[[Shape], Any]
    new_call: Callable[[Shape, Any], tuple[Work, cupy.ndarray]]  # on new activations; its poisoned output
    capture: Capture = capture_with_cupy
    values: ValuePattern | None = None  # of 16-bit activations, if not the usual ones
