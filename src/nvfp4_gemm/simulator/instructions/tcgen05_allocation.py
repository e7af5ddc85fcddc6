"""Allocating and freeing tensor memory, for one CTA or for a pair."""

from functools import cache
from typing import TYPE_CHECKING

from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.instructions.warp_matrix import require_whole_warp
from nvfp4_gemm.simulator.machine.history import Kind
from nvfp4_gemm.simulator.machine.lanes import Value, uniform
from nvfp4_gemm.simulator.machine.patterns import require_multiple
from nvfp4_gemm.simulator.machine.shared_memory import resolve
from nvfp4_gemm.simulator.machine.tensor_memory import COLUMNS, column_mask
from nvfp4_gemm.simulator.ptx.emitter import Emitter
from nvfp4_gemm.simulator.ptx.registry import Trait, instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.cta import Cta
    from nvfp4_gemm.simulator.machine.warp import Strand, Warp

_SIZES = (32, 64, 128, 256, 512)


def cta_group(e: Emitter) -> int:
    return int(e.need("cta_group::1", "cta_group::2")[-1])


def group_members(warp: "Warp", size: int) -> list["Cta"]:
    """Return the CTA, or its pair with the even CTA first."""
    first = warp.cta.rank // size * size
    members = warp.cluster.ctas[first : first + size]
    if len(members) != size:
        raise SimulationError("invalid-operand", "cta_group::2 needs a cluster with an even number of CTAs")
    return members


def _meet(
    warp: "Warp", size: int, request: tuple[object, ...], offset: int = 0
) -> list[tuple["Strand", int]]:
    """Put the warp to sleep. Once every CTA of the group has asked, return each one's strand and offset."""
    arrival = warp.sleep(f"its peer or the SM, to {request[0]} tensor memory"), offset
    if size == 1:
        return [arrival]
    (peer,) = [cta for cta in group_members(warp, size) if cta is not warp.cta]
    if not warp.known.finished & peer.started:
        warp.report("peer-not-started", f"nothing shows that CTA {peer.position} has started")
    if peer.tensor.waiting_for_peer is None:
        warp.cta.tensor.waiting_for_peer = arrival[0], request, offset
        return []
    (strand, peer_request, peer_offset), peer.tensor.waiting_for_peer = peer.tensor.waiting_for_peer, None
    if request != peer_request:
        raise SimulationError("tensor-memory", f"this CTA asks to {request} and its peer to {peer_request}")
    return [arrival, (strand, peer_offset)]


def _place(arrivals: list[tuple["Strand", int]], count: int) -> None:
    ctas = [strand.warp.cta for strand, _ in arrivals]
    launch = ctas[0].cluster.launch
    taken = ctas[0].sm.used_tensor_columns | ctas[-1].sm.used_tensor_columns
    free = [start for start in range(0, COLUMNS, count) if not taken & column_mask(start, count)]
    if "tensor-memory-base" in launch.waived and not ctas[0].tensor.allocations:
        free = [start for start in free if start == 0]
    if not free:
        retry = cache(lambda: _place(arrivals, count))  # the first SM to free anything retries
        for cta in ctas:
            cta.sm.waiting_allocations.append(retry)
        return
    first = launch.random.choice([start for start in free if start] or free)
    launch.progress += 1
    for strand, offset in arrivals:
        strand.warp.cta.tensor.claim(first, count)
        strand.warp.cta.shared.views[4][offset // 4] = first
        strand.wake()


def _allocate(warp: "Warp", lanes: int, size: int, space: str | None, address: Value, count: Value) -> None:
    require_whole_warp(lanes)
    cta, count = warp.cta, uniform(count, lanes, "the column count")
    if count not in _SIZES or count > cta.tensor.largest_request or not cta.tensor.may_allocate:
        raise SimulationError(
            "tensor-memory",
            f"a request for {count} columns must be one of {_SIZES}, no larger than an earlier one, "
            "and before relinquish_alloc_permit",
        )
    cta.tensor.largest_request = count
    _, offset = resolve(warp, uniform(address, lanes, "the result's address"), space)
    require_multiple(offset, 4, "the result's address")
    cta.shared.require_inside(offset, offset + 4)
    cta.shared.note_write(warp.launch.shared_footprints.of_range(offset, 4, True), warp.access())
    if arrivals := _meet(warp, size, ("allocate", count), offset):
        _place(arrivals, count)


@instruction("tcgen05.alloc", traits=Trait.WHOLE_WARP | Trait.BLOCKS)
def _translate_alloc(e: Emitter) -> None:
    e.need_all("sync", "aligned", "b32")
    (address, count), space = e.arguments(2), e.take("shared::cta")
    e.perform(
        _allocate, cta_group(e), repr(space), e.address(address, 32 if space else 64), e.value(count, 32)
    )


def _free(warp: "Warp", lanes: int, size: int, first: Value, count: Value) -> None:
    require_whole_warp(lanes)
    first, count = uniform(first, lanes, "the address"), uniform(count, lanes, "the column count")
    if warp.cta.tensor.allocations.get(first) != count:
        raise warp.cta.tensor.not_allocated(first, count)
    # Either CTA's dealloc may free the pair's columns, so each must know that both are done with them.
    for cta in group_members(warp, size):
        cta.tensor.check_unused(warp.access(Kind.TENSOR_MOVE), first, count)
        cta.tensor.being_freed |= column_mask(first, count)
    for strand, _ in _meet(warp, size, ("free", first, count)):
        strand.warp.cta.tensor.free(first)
        strand.wake()


@instruction("tcgen05.dealloc", traits=Trait.WHOLE_WARP | Trait.BLOCKS)
def _translate_dealloc(e: Emitter) -> None:
    e.need_all("sync", "aligned", "b32")
    e.perform(_free, cta_group(e), *[e.value(operand, 32) for operand in e.arguments(2)])


def _relinquish(warp: "Warp", lanes: int) -> None:
    require_whole_warp(lanes)
    warp.cta.tensor.may_allocate = False


@instruction("tcgen05.relinquish_alloc_permit", traits=Trait.WHOLE_WARP)
def _translate_relinquish(e: Emitter) -> None:
    e.need_all("sync", "aligned")
    cta_group(e)
    e.perform(_relinquish)
