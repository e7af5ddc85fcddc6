"""Who last touched which cells of shared or tensor memory.

A kernel touches the same few sets of cells again and again, in every CTA. Each set becomes one `Footprint`
that lists the others it overlaps, so a hazard check is a few dictionary lookups and exact to the byte.
"""

from collections import defaultdict
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nvfp4_gemm.simulator.machine.lanes import Array
from nvfp4_gemm.simulator.ptx.parser import Instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp

_PAGE_CELLS = 512


class Kind(Enum):
    ORDINARY = "an access"
    READ_ONLY = "a load through the read-only cache"
    ATOMIC = "an atomic access"
    BARRIER = "an mbarrier's initialization"
    COPY = "a cp.async or st.async"  # asynchronous, but in the generic proxy
    ASYNC = "an asynchronous operation"  # in the async proxy
    TENSOR_MMA = "an MMA"
    TENSOR_COPY = "a copy to tensor memory"
    TENSOR_MOVE = "a tensor-memory load or store"

    __hash__ = object.__hash__  # Enum's own is written in Python, and this is a hot dictionary key


class Access(NamedTuple):
    event: int
    kind: Kind
    warp: "Warp"
    instruction: Instruction
    detail: Any = None

    def __str__(self) -> str:
        return f"{self.kind.value} by {self.warp} at line {self.instruction.line} (`{self.instruction.text}`)"


class Footprint:
    __slots__ = ("cells", "is_write", "readers", "start", "stop", "writers")

    def __init__(self, start: int, cells: int, is_write: bool) -> None:
        self.start = start
        self.stop = start + cells.bit_length()
        self.cells = cells  # bit i stands for cell start + i
        self.is_write = is_write
        # The footprints that overlap this one, each with whether this one covers all of it.
        self.writers: list[tuple[Footprint, bool]] = []
        self.readers: list[tuple[Footprint, bool]] = []


class Footprints:
    """Every footprint that a launch has used in one kind of memory."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int, bool], Footprint] = {}
        self._ranges: dict[tuple[int, int, bool], Footprint] = {}
        self._pages: dict[int, list[Footprint]] = defaultdict(list)

    def of_range(self, start: int, count: int, is_write: bool) -> Footprint:
        key = start, count, is_write
        if key not in self._ranges:
            self._ranges[key] = self.of_mask(start, (1 << count) - 1, is_write)
        return self._ranges[key]

    def of_pieces(self, starts: Array, length: int, is_write: bool) -> Footprint:
        """Return the footprint of pieces of `length` cells, each of which starts on a multiple of that."""
        first = int(starts.min())
        pieces = (starts - first) // length
        touched = np.zeros((int(pieces.max()) + 1, length), np.uint8)
        touched[pieces] = 1
        cells = int.from_bytes(np.packbits(touched, bitorder="little").tobytes(), "little")
        return self.of_mask(first, cells, is_write)

    def of_mask(self, start: int, cells: int, is_write: bool) -> Footprint:
        key = start, cells, is_write
        if key in self._known:
            return self._known[key]
        new = self._known[key] = Footprint(start, cells, is_write)
        neighbours: dict[Footprint, None] = {}
        for page in range(start // _PAGE_CELLS, (new.stop - 1) // _PAGE_CELLS + 1):
            self._pages[page].append(new)
            neighbours.update(dict.fromkeys(self._pages[page]))
        for old in neighbours:
            if not (is_write or old.is_write) or old.start >= new.stop or old.stop <= start:
                continue
            origin = min(start, old.start)
            ours, theirs = cells << start - origin, old.cells << old.start - origin
            if common := ours & theirs:
                (new.writers if old.is_write else new.readers).append((old, common == theirs))
                if old is not new:
                    (old.writers if is_write else old.readers).append((new, common == ours))
        return new


class History:
    """The accesses to one CTA's memory that a later one could conflict with."""

    def __init__(self) -> None:
        # One warp's accesses of one kind finish in order, so only its latest is kept.
        self.writes: dict[Footprint, dict[object, Access]] = {}
        self.reads: dict[Footprint, dict[object, Access]] = {}
        self.decoded: dict[Footprint, dict[object, Array]] = {}  # operands, kept until they are overwritten

    def overlapping(self, footprint: Footprint) -> list[Access]:
        """Return the accesses that a write to `footprint` would have to follow."""
        records = [self.reads.get(other, {}) for other, _ in footprint.readers]
        records += [self.writes.get(other, {}) for other, _ in footprint.writers]
        return [access for record in records for access in record.values()]

    def read(self, footprint: Footprint, access: Access, known: int) -> list[Access]:
        """Record a read, and return the earlier writes whose events are not in `known`."""
        unknown = []
        for other, _ in footprint.writers:
            if other in self.writes:
                for earlier in self.writes[other].values():
                    if not earlier.event & known:
                        unknown.append(earlier)
        self.reads.setdefault(footprint, {})[access.warp, access.kind] = access
        return unknown

    def write(
        self, footprint: Footprint, access: Access, known_reads: int
    ) -> tuple[list[Access], list[Access]]:
        """Record a write. Return the earlier reads that are not in `known_reads`, and all earlier writes."""
        # Atomics do not order one another, so one cannot stand in for the accesses before it.
        replaces = access.kind is not Kind.ATOMIC
        reads: list[Access] = []
        writes: list[Access] = []
        for other, covered in footprint.readers:
            if other in self.reads:
                reads += [
                    earlier for earlier in self.reads[other].values() if not earlier.event & known_reads
                ]
                self.decoded.pop(other, None)
                if covered and replaces:
                    del self.reads[other]
        for other, covered in footprint.writers:
            if other in self.writes:
                writes += self.writes[other].values()
                if covered and replaces:
                    del self.writes[other]
        self.writes.setdefault(footprint, {})[access.warp, access.kind] = access
        return reads, writes
