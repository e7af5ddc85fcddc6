"""Refuses outputs that share bytes with an operand, another output, or themselves."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.planning.views import View
from nvfp4_gemm.runtime.arrays import byte_range

# NumPy's exact test is an integer program. Ordinary views need a handful of steps.
_MOST_WORK = 100_000
_ADDRESSES = 2**64
# NumPy sorts more spans faster, and leaves no tuples for the garbage collector to visit.
_MOST_SPANS_IN_PYTHON = 64

# `(slot, low, high, token_bytes, is_output)`: the bytes from an array's lowest to past its highest, as
# offsets from its slot's base. Each token of the call adds `token_bytes` to `high`.
# Every call unpacks its spans, which would take longer if the tuple were named.
Span = tuple[int, int, int, int, bool]


class Region(NamedTuple):
    """An array whose view has a real address as its offset."""

    name: str
    view: View
    is_output: bool


def are_clearly_apart(spans: Sequence[Span], bases: Sequence[int], tokens: int) -> bool:
    """Return True only if no output's span meets another span. Otherwise ask `relative_placement`.

    The outputs come first.
    """
    if len(spans) > 1 and not spans[1][4]:  # with one output, there is nothing to sort
        slot, low, high, token_bytes, _ = spans[0]
        start, end = bases[slot] + low, bases[slot] + high + token_bytes * tokens
        for slot, low, high, token_bytes, is_output in spans:
            base = bases[slot]
            if base + low < end and start < base + high + token_bytes * tokens and not is_output:
                return False
        return True
    if len(spans) > _MOST_SPANS_IN_PYTHON:
        return False
    placed = [
        (bases[slot] + low, bases[slot] + high + token_bytes * tokens, is_output)
        for slot, low, high, token_bytes, is_output in spans
    ]
    end_of_any = end_of_outputs = 0
    for start, end, is_output in sorted(placed):
        if start < (end_of_any if is_output else end_of_outputs):
            return False
        if end > end_of_any:
            end_of_any = end
        if is_output:
            end_of_outputs = end
    return True


def relative_placement(table: NDArray[np.int64], bases: Sequence[int], tokens: int) -> bytes:
    """Describe how the spans that meet lie to each other. For given layouts, that decides any overlap.

    `table` has a row for each span. The result is empty if no output's span meets another.
    """
    slots, lows, highs, token_bytes, outputs = table.T
    own_bases = np.array(bases, np.int64)[slots]
    starts, ends = own_bases + lows, own_bases + highs + token_bytes * tokens
    order = starts.argsort(kind="stable")
    starts, ends, outputs = starts[order], ends[order], outputs[order]
    reached, reached_by_outputs = np.maximum.accumulate([ends, ends * outputs], axis=1)[:, :-1]
    if (starts[1:] >= np.where(outputs[1:], reached, reached_by_outputs)).all():
        return b""
    steps = np.array([order[:-1], order[1:], starts[1:] - starts[:-1]])
    return np.append(steps[:, starts[1:] < reached], tokens).tobytes()


def refuse_overlap(regions: Iterable[Region]) -> None:
    """Check arrays in one address space. They may interleave, as the column halves of one matrix do."""
    pending = [[region for region in regions if region.view.size]]
    for name, view, is_output in pending[0]:
        if is_output:
            _refuse_self_overlap(name, view)
    while pending:
        cluster = pending.pop()
        output = next((region.view for region in cluster if region.is_output), None)
        if output is None or len(cluster) == 1:
            continue
        # Comparing every pair takes quadratic time. Slices of one array lie apart either in memory or within
        # one of its strides, as column slices do within a row.
        periods = (_ADDRESSES, *(abs(stride) for stride in output.strides if stride))
        splits = (_split(cluster, period) for period in periods)
        if parts := next((parts for parts in splits if len(parts) > 1), None):
            pending += parts
        else:
            _refuse_pairs(cluster)


def _split(regions: Sequence[Region], period: int) -> list[list[Region]]:
    """Return clusters that share no address modulo `period`, and so no byte."""
    arcs = []
    for region in regions:
        view = region.view
        strides = tuple(stride if stride % period else 0 for stride in view.strides)
        low, high = byte_range(view.shape, strides, view.item_bytes)
        start = (view.offset + low) % period
        arcs.append((start, start + high - low, region))
    arcs.sort(key=lambda arc: arc[0])
    clusters: list[list[Region]] = [[]]
    reached = max(end for _, end, _ in arcs) - period  # by the arcs that wrap around
    for start, end, region in arcs:
        if start >= reached:
            clusters.append([])
        clusters[-1].append(region)
        reached = max(reached, end)
    wrapped = clusters.pop(0)
    return [*clusters[:-1], clusters[-1] + wrapped] if clusters else [wrapped]


def _refuse_pairs(regions: Sequence[Region]) -> None:
    unended: list[tuple[int, Region]] = []
    ranges = [(region.view.byte_range, region) for region in regions]
    for (start, end), region in sorted(ranges, key=lambda entry: entry[0][0]):
        unended = [entry for entry in unended if entry[0] > start]
        for _, earlier in unended:
            if region.is_output:
                _refuse_shared_bytes(region, earlier)
            elif earlier.is_output:
                _refuse_shared_bytes(earlier, region)
        unended.append((end, region))


def _refuse_self_overlap(name: str, view: View) -> None:
    covered = view.item_bytes
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < covered:
            raise ValueError(
                f"{name} has shape {view.shape} and strides {view.strides}, so its rows or columns run into "
                "each other. Pass an array that was not broadcast."
            )
        covered += (size - 1) * stride


def _refuse_shared_bytes(output: Region, other: Region) -> None:
    try:
        is_shared = np.shares_memory(_phantom(output.view), _phantom(other.view), _MOST_WORK)  # type: ignore
    except np.exceptions.TooHardError:
        is_shared = True
    if is_shared:
        raise ValueError(
            f"{output.name} overlaps {other.name}; an output must share no memory with an operand or "
            "another output. Give it an array of its own."
        )


def _phantom(view: View) -> NDArray[Any]:
    """Return a NumPy array at a device address. It must never be read."""
    layout = {"shape": view.shape, "strides": view.strides, "typestr": f"|V{view.item_bytes}"}
    interface = {"version": 3, "data": (view.offset, True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
