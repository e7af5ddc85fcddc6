"""Refuses outputs that share bytes with an operand, another output, or themselves."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.planning.problem import Problem, Quantized
from nvfp4_gemm.planning.views import View

# NumPy's exact test is an integer program. Ordinary views need a handful of steps.
_MOST_WORK = 100_000


class Region(NamedTuple):
    slot: int
    low: int
    high: int
    is_output: bool
    name: str
    view: View


def regions_of(problem: Problem) -> tuple[Region, ...]:
    """List the memory that a call touches, if the caller supplied an output."""
    if all(group.out is None for group in problem.groups):
        return ()
    regions = []
    for name, view in _named_views(problem):
        if isinstance(view, View) and view.size:
            is_output = name.startswith("out")
            if is_output:
                refuse_self_overlap(name, view)
            regions.append(Region(view.slot, *view.byte_range, is_output, name, view))
    return tuple(regions)


def refuse_overlap(regions: Sequence[Region], bases: Sequence[int]) -> None:
    """`bases` holds the address of each slot."""
    if _only_output_is_apart(regions, bases):
        return
    spans = sorted([(bases[region[0]] + region[1], index) for index, region in enumerate(regions)])
    end_of_any = end_of_outputs = 0
    for position, (start, index) in enumerate(spans):
        slot, _, high, is_output, _, _ = regions[index]
        if start < (end_of_any if is_output else end_of_outputs):
            # Views may interleave, as the column halves of one matrix do, so look closer.
            for _, earlier in spans[:position]:
                _refuse_shared_bytes(regions[index], regions[earlier], bases)
        end = bases[slot] + high
        if end > end_of_any:
            end_of_any = end
        if is_output and end > end_of_outputs:
            end_of_outputs = end


def _only_output_is_apart(regions: Sequence[Region], bases: Sequence[int]) -> bool:
    """The stacked forms' usual case: no output but the last, which is far from the rest."""
    if not regions:
        return True
    slot, low, high, _, _, _ = regions[-1]
    start, end = bases[slot] + low, bases[slot] + high
    for slot, low, high, is_output, _, _ in regions[:-1]:
        if is_output or (bases[slot] + low < end and start < bases[slot] + high):
            return False
    return True


def _named_views(problem: Problem) -> Iterator[tuple[str, object]]:
    yield "offsets or counts", problem.sizes
    for group in problem.groups:
        for name in ("a", "b", "alpha", "bias", "out"):
            value = getattr(group, name)
            if isinstance(value, Quantized):
                for part in ("data", "scales", "global_scale"):
                    yield f"{name}{group.label}.{part}", getattr(value, part)
            else:
                yield f"{name}{group.label}", value


def refuse_self_overlap(name: str, view: View) -> None:
    covered = view.item_bytes
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < covered:
            raise ValueError(
                f"{name} has shape {view.shape} and strides {view.strides}, so its rows or columns run into "
                "each other. Pass an array that was not broadcast."
            )
        covered += (size - 1) * stride


def _refuse_shared_bytes(later: Region, earlier: Region, bases: Sequence[int]) -> None:
    if not (later.is_output or earlier.is_output):
        return
    if bases[earlier.slot] + earlier.high <= bases[later.slot] + later.low:
        return
    try:
        is_shared = np.shares_memory(_phantom(later, bases), _phantom(earlier, bases), _MOST_WORK)  # type: ignore
    except np.exceptions.TooHardError:
        is_shared = True
    if is_shared:
        output, other = (later, earlier) if later.is_output else (earlier, later)
        raise ValueError(
            f"{output.name} overlaps {other.name}; an output must share no memory with an operand or "
            "another output. Give it an array of its own."
        )


class _Interface:
    def __init__(self, interface: dict[str, object]) -> None:
        self.__array_interface__ = interface


def _phantom(region: Region, bases: Sequence[int]) -> NDArray[Any]:
    """Return a NumPy array at a device address. It must never be read."""
    view = region.view
    data = (bases[view.slot] + view.offset, True)
    layout = {"shape": view.shape, "strides": view.strides, "typestr": f"|V{view.item_bytes}"}
    return np.asarray(_Interface({"version": 3, "data": data, **layout}))
