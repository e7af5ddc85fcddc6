"""Takes a warp's addresses to the memory that they name, checking and recording the access on the way."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.machine.global_memory import LOCAL_WINDOW, SHARED_WINDOW, SLOT_BITS
from nvfp4_gemm.simulator.machine.history import Access
from nvfp4_gemm.simulator.machine.lanes import LANE_IDS, Array, Value, agreeing, in_lane
from nvfp4_gemm.simulator.machine.patterns import Pattern, locate
from nvfp4_gemm.simulator.machine.shared_memory import OFFSET_MASK, RANK_SHIFT, SHARED_SPACES, resolve

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp


PARAMETER_SPACES = ("param", "param::entry")


class Form(NamedTuple):
    """What each lane accesses."""

    space: str | None  # None for a generic address
    element_bytes: int
    length: int  # in elements
    is_write: bool


class Target(NamedTuple):
    """The part of an access that falls in one memory."""

    lanes: int
    elements: Array  # from the lowest address on
    gather: Array
    scatter: Array
    active: Array
    is_inverted: bool = False

    def read(self) -> Array:
        """Return the data, indexed by element and then lane."""
        data = self.elements.take(self.gather)
        return ~data if self.is_inverted else data

    def write(self, data: Array) -> None:
        if self.active.size != data.shape[1]:
            data = data.take(self.active, axis=1)
        self.elements[self.scatter] = ~data if self.is_inverted else data


def reach(warp: "Warp", lanes: int, form: Form, base: Value, offset: int, access: Access) -> list[Target]:
    space = form.space
    if space is None:
        targets = []
        for group, (slot,) in agreeing(lanes, _absolute(base, offset) >> SLOT_BITS):
            if slot == SHARED_WINDOW >> SLOT_BITS:
                targets += _reach_shared(warp, group, form, base, offset, access)
            elif slot == LOCAL_WINDOW >> SLOT_BITS:
                targets.append(_reach_local(warp, group, form, base, offset - LOCAL_WINDOW))
            else:
                targets += _reach_global(warp, group, form, base, offset, access)
        return targets
    if space in SHARED_SPACES:
        return _reach_shared(warp, lanes, form, base, offset, access)
    if space in PARAMETER_SPACES:
        base, offset = _absolute(base, offset), warp.launch.parameters.address
    elif space == "local":
        return [_reach_local(warp, lanes, form, base, offset)]
    return _reach_global(warp, lanes, form, base, offset, access)


def _absolute(base: Value, offset: int) -> Value:
    """Add the offset at the register's own width, then widen."""
    if type(base) is int:
        return base + offset
    return (base + offset % 2 ** (8 * base.itemsize)).astype(np.uint64)


def _reach_shared(
    warp: "Warp", lanes: int, form: Form, base: Value, offset: int, access: Access
) -> list[Target]:
    launch, size = warp.launch, form.element_bytes
    key = base if type(base) is int else base.tobytes(), offset, lanes, form
    layout = launch.layouts.get(key)
    if layout is None:
        addresses = _absolute(base, offset)
        address, pattern = locate(addresses, 0, lanes, size, form.length)
        if pattern.span > OFFSET_MASK // 2:
            groups = [group for group, _ in agreeing(lanes, addresses >> RANK_SHIFT)]
            if len(groups) > 1:
                return [t for group in groups for t in _reach_shared(warp, group, form, base, offset, access)]
        start = address & OFFSET_MASK
        warp.cta.shared.require_inside(start, start + pattern.span)
        footprint = launch.shared_footprints.of_pieces(
            pattern.starts + start, size * form.length, form.is_write
        )
        layout = launch.layouts[key] = address, pattern, footprint
    address, pattern, footprint = layout
    cta, start = resolve(warp, address, form.space)
    (cta.shared.note_write if form.is_write else cta.shared.note_read)(footprint, access)
    return [
        Target(
            lanes, cta.shared.views[size][start // size :], pattern.gather, pattern.scatter, pattern.active
        )
    ]


def _reach_global(
    warp: "Warp", lanes: int, form: Form, base: Value, offset: int, access: Access
) -> list[Target]:
    size, traffic, counts = form.element_bytes, warp.launch.traffic, warp.cta.sm.counts
    address, pattern = locate(base, offset, lanes, size, form.length)
    if pattern.span >> 32:
        groups = [group for group, _ in agreeing(lanes, _absolute(base, offset) >> SLOT_BITS)]
        if len(groups) > 1:
            return [t for group in groups for t in _reach_global(warp, group, form, base, offset, access)]
    allocation, start = warp.launch.memory.find(address, pattern.span)

    def select(per_byte: Array) -> Array:
        return _by_access(per_byte, start, pattern, size * form.length).take(pattern.pieces, axis=0)

    if form.is_write:
        writers, writer = traffic.write(access, allocation, start, start + pattern.span, select)
        _by_access(writers, start, pattern, size * form.length)[pattern.pieces] = writer
        counts.bytes_stored += pattern.nbytes
    elif not allocation.is_read_only:
        traffic.read(access, allocation, start, start + pattern.span, select)
        counts.bytes_fetched += pattern.nbytes
    elements = allocation.views[size][start // size :]
    return [Target(lanes, elements, pattern.gather, pattern.scatter, pattern.active, True)]


def _by_access(per_byte: Array, start: int, pattern: Pattern, access_bytes: int) -> Array:
    return per_byte[start : start + pattern.span].reshape(-1, access_bytes)


def _reach_local(warp: "Warp", lanes: int, form: Form, base: Value, offset: int) -> Target:
    size, memory = form.element_bytes, warp.local_memory()
    address, pattern = locate(_absolute(base, offset), 0, lanes, size, form.length)
    nbytes = warp.launch.program.entry.ends["local"]
    if address + pattern.span > nbytes:
        raise SimulationError("out-of-bounds", f"an access at {address:#x} to {nbytes} bytes of local memory")
    gather = pattern.gather + LANE_IDS * (memory.shape[1] // size)
    elements = memory.reshape(-1).view(f"u{size}")[address // size :]
    return Target(lanes, elements, gather, gather[:, pattern.active], pattern.active)


def location(warp: "Warp", lane: int, space: str | None, base: Value, offset: int) -> tuple[object, str]:
    """Return a launch-wide key for one lane's address, and words for it."""
    address = in_lane(base, lane) + offset
    if space in SHARED_SPACES or address >> SLOT_BITS == SHARED_WINDOW >> SLOT_BITS:
        cta, start = resolve(warp, address, space)
        return (cta, start), f"shared offset {start} of CTA {cta.position}"
    return address, f"global address {address:#x}"
