"""Tensor memory: allocation, and the order that tcgen05 operations have among themselves."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.machine.history import Access, Footprint, History, Kind
from nvfp4_gemm.simulator.machine.lanes import Array

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.cta import Cta
    from nvfp4_gemm.simulator.machine.warp import Strand, Warp

COLUMNS = 512
LANES = 128
POISON = 0xFFFFFFFF
_LANES_PER_CELL = 16  # the history's unit: the fewest lanes that an instruction touches
_CELLS_PER_COLUMN = LANES // _LANES_PER_CELL


@dataclass
class Issuer:
    """One thread's MMAs and copies, which only its own commits track."""

    open_event: int = 0  # shared by those since its last commit or fence
    issued: int = 0


class TensorOrder:
    """What one warp's next tcgen05 operation is ordered after."""

    def __init__(self) -> None:
        self.finished = 0
        self.queued = 0  # other threads' MMAs and copies that are ahead of it in the pipeline
        self.unwaited = {"ld": 0, "st": 0}
        self.issuers: dict[int, Issuer] = {}

    def issue(self, warp: "Warp", lane: int) -> int:
        """Return the event of an MMA or copy."""
        issuer = self.issuers.get(lane) or self.issuers.setdefault(lane, Issuer())
        if not issuer.open_event:
            issuer.open_event = warp.cluster.new_event()
            issuer.issued |= issuer.open_event
        return issuer.open_event

    def fence_before_sync(self, warp: "Warp", lanes: int) -> None:
        warp.known.tensor |= self.finished
        for lane, issuer in self.issuers.items():
            if lanes >> lane & 1:
                warp.known.tensor_queued |= issuer.issued
                issuer.open_event = 0

    def fence_after_sync(self, warp: "Warp") -> None:
        self.finished |= warp.known.tensor
        self.queued |= warp.known.tensor_queued


class TensorMemory:
    """One CTA's columns. The SM only records which are taken."""

    def __init__(self, cta: "Cta") -> None:
        self.cta = cta
        self.allocations: dict[int, int] = {}  # columns, by first column
        self.may_allocate = True
        self.largest_request = COLUMNS
        self.history = History()
        self.waiting_for_peer: tuple[Strand, tuple[object, ...], int] | None = None
        self.collected: int | None = None  # the descriptor of the A that the tensor core has kept
        self.being_freed = 0  # a bit for each column that one CTA of a pair has already asked to free
        self._owned = 0
        self._pipeline: deque[Callable[[], None]] = deque()

    @cached_property
    def cells(self) -> Array:
        """Indexed by column, then lane."""
        return np.full((COLUMNS, LANES), POISON, np.uint32)

    def enqueue(self, access: Access, operation: Callable[[], None]) -> None:
        """Run an MMA, copy or commit later, after those issued before it."""
        self._pipeline.append(operation)
        self.cta.cluster.defer(access, lambda: self._pipeline.popleft()())

    def claim(self, first: int, count: int) -> None:
        self.allocations[first] = count
        self._owned |= column_mask(first, count)
        self.cta.sm.used_tensor_columns |= column_mask(first, count)
        self.cells[first : first + count] = POISON

    def free(self, first: int) -> None:
        sm, columns = self.cta.sm, column_mask(first, self.allocations.pop(first))
        self._owned &= ~columns
        self.being_freed &= ~columns
        sm.used_tensor_columns &= ~columns
        retries, sm.waiting_allocations = sm.waiting_allocations, []
        for retry in retries:
            retry()

    def release_at_exit(self, warp: "Warp") -> None:
        for first, count in list(self.allocations.items()):
            warp.report("tensor-memory-leak", f"the CTA exits holding {count} columns of tensor memory")
            self.free(first)

    def touch(
        self, access: Access, is_write: bool, column: int, count: int, lane: int = 0, lanes: int = LANES
    ) -> None:
        """Check and record an access. For an MMA or copy, `access.detail` is (issuing lane, accumulator)."""
        warp = access.warp
        if column_mask(column, count) & ~self._owned:
            raise self.not_allocated(column, count)
        if column_mask(column, count) & self.being_freed:
            warp.report("tensor-race", "a CTA of the pair has already asked to free these columns")
        footprint = _footprint(warp, column, count, lane, lanes, is_write)
        if is_write:
            reads, writes = self.history.write(footprint, access, warp.tensor.finished)
            conflicts = reads + writes
        else:
            conflicts = self.history.read(footprint, access, warp.tensor.finished)
        for earlier in conflicts:
            if not earlier.event & warp.tensor.finished:
                _check_order(access, earlier)

    def check_unused(self, access: Access, column: int, count: int) -> None:
        """Check that every access to some columns is over, before they are freed."""
        footprint = _footprint(access.warp, column, count, 0, LANES, is_write=True)
        for earlier in self.history.overlapping(footprint):
            if not earlier.event & access.warp.tensor.finished:
                _check_order(access, earlier)

    def not_allocated(self, column: int, count: int) -> SimulationError:
        held = ", ".join(f"{first} to {first + size - 1}" for first, size in self.allocations.items())
        problem = (
            f"columns {column} to {column + count - 1} are not allocated; the CTA holds {held or 'none'}"
        )
        assumes_zero = (
            self.allocations and 0 not in self.allocations and column + count <= min(self.allocations)
        )
        return SimulationError("tensor-memory-base" if assumes_zero else "tensor-memory", problem)


def column_mask(first: int, count: int) -> int:
    return (1 << count) - 1 << first


def _footprint(warp: "Warp", column: int, count: int, lane: int, lanes: int, is_write: bool) -> Footprint:
    every_column = ((1 << count * _CELLS_PER_COLUMN) - 1) // ((1 << _CELLS_PER_COLUMN) - 1)
    cells = every_column * ((1 << lanes // _LANES_PER_CELL) - 1)
    return warp.launch.tensor_footprints.of_mask(
        column * _CELLS_PER_COLUMN + lane // _LANES_PER_CELL, cells, is_write
    )


def _check_order(access: Access, earlier: Access) -> None:
    """Judge a conflict with an operation that the warp has not both seen finish and fenced."""
    warp, event = access.warp, earlier.event
    is_finished = event & warp.known.finished
    if access.detail and earlier.detail:
        is_same_thread = earlier.warp is warp and earlier.detail[0] == access.detail[0]
        if is_same_thread or event & warp.tensor.queued:
            is_pipelined = earlier.kind is Kind.TENSOR_COPY or earlier.detail[1] == access.detail[1]
            if access.kind is Kind.TENSOR_MMA and is_pipelined:
                return
            if access.kind is Kind.TENSOR_COPY and not is_finished:
                warp.report("mma-then-copy", f"PTX does not order this copy after {earlier}")
                return
    if not is_finished:
        warp.report("tensor-race", f"nothing shows the end of {earlier}")
        return
    if not event & warp.known.tensor:
        warp.report("tcgen05-fence-before", f"no tcgen05.fence::before_thread_sync has followed {earlier}")
    else:
        warp.report(
            "tcgen05-fence-after", f"no tcgen05.fence::after_thread_sync separates this from {earlier}"
        )
