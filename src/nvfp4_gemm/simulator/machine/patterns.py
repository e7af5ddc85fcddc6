"""The shape of a warp's access, relative to its lowest address. Shapes recur, so they are cached."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.machine.lanes import WARP_SIZE, Array, Value, lane_flags

_ADDRESS_MASK = 2**64 - 1


class Pattern(NamedTuple):
    lowest: int  # relative to the first active lane
    span: int  # bytes from the lowest address to the end of the highest access
    is_aligned: bool  # given that the lowest address is
    starts: Array  # each active lane's byte offset
    pieces: Array  # the distinct offsets, in units of one lane's access
    nbytes: int  # distinct bytes
    gather: Array  # [element, lane] indices in elements. Inactive lanes repeat an active one
    scatter: Array  # [element, active lane]
    active: Array  # the active lanes' numbers


@lru_cache(maxsize=8192)
def _pattern(relative: bytes, lanes: int, element_bytes: int, count: int) -> Pattern:
    flags, size = lane_flags(lanes), element_bytes * count
    offsets = np.where(flags, np.frombuffer(relative, np.int64), 0)
    lowest = int(offsets.min())
    offsets -= lowest
    gather = offsets // element_bytes + np.arange(count)[:, None]
    is_aligned = not (offsets % size).any()
    span = int(offsets.max()) + size
    starts, active = offsets[flags], np.flatnonzero(flags)
    pieces = np.unique(starts // size)
    return Pattern(
        lowest, span, is_aligned, starts, pieces, pieces.size * size, gather, gather[:, flags], active
    )


def locate(base: Value, offset: int, lanes: int, element_bytes: int, count: int) -> tuple[int, Pattern]:
    """Return the lowest address and the pattern of an access to `count` elements in each lane."""
    if type(base) is int:
        first, relative = base, bytes(8 * WARP_SIZE)
    else:
        lane = (lanes & -lanes).bit_length() - 1
        first = base.item(lane)
        relative = (base - base[lane]).tobytes()
    pattern = _pattern(relative, lanes, element_bytes, count)
    address = first + offset + pattern.lowest & _ADDRESS_MASK
    size = element_bytes * count
    if address % size or not pattern.is_aligned:
        culprit = next(address + start for start in pattern.starts.tolist() if (address + start) % size)
        raise SimulationError("misaligned", f"an access of {size} bytes at {culprit:#x}")
    return address, pattern


def require_multiple(value: int, multiple: int, what: str) -> None:
    if value % multiple:
        raise SimulationError("misaligned", f"{what} is {value:#x}, which is not a multiple of {multiple}")
