"""`cp.async` and `st.async`. Their bytes move at once, but nobody may use them before a wait."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nvfp4_gemm.simulator.errors import SimulationError, unsupported
from nvfp4_gemm.simulator.instructions.load_store import drop_cache_policy, gather
from nvfp4_gemm.simulator.instructions.mbarriers import barrier_operand
from nvfp4_gemm.simulator.instructions.operands import width
from nvfp4_gemm.simulator.machine.addressing import Form, reach
from nvfp4_gemm.simulator.machine.copy_groups import PendingCopy
from nvfp4_gemm.simulator.machine.history import Access, Kind
from nvfp4_gemm.simulator.machine.knowledge import Knowledge, Scope
from nvfp4_gemm.simulator.machine.lanes import (
    WARP_SIZE,
    Array,
    Value,
    agreeing,
    blend,
    in_lane,
    lane_flags,
    lane_numbers,
    stack,
)
from nvfp4_gemm.simulator.machine.mbarrier import Mbarrier, find_mbarrier
from nvfp4_gemm.simulator.machine.patterns import locate
from nvfp4_gemm.simulator.machine.shared_memory import resolve
from nvfp4_gemm.simulator.ptx.emitter import Emitter, elements
from nvfp4_gemm.simulator.ptx.registry import instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp

Address = tuple[Value, int]


def _read_padded(warp: "Warp", lanes: int, nbytes: int, used: int, source: Address) -> Array:
    """Return the words that lanes copy when each reads `used` bytes, indexed by word and then lane."""
    if used == nbytes:
        return gather(reach(warp, lanes, Form("global", 4, nbytes // 4, False), *source, warp.access()))
    if used > nbytes:
        raise SimulationError("invalid-operand", f"a source size of {used} in a copy of {nbytes} bytes")
    data = np.zeros((WARP_SIZE, nbytes), np.uint8)
    if used:
        locate(*source, lanes, 4, nbytes // 4)
    for index in range(used):
        targets = reach(warp, lanes, Form("global", 1, 1, False), source[0], source[1] + index, warp.access())
        data[:, index] = gather(targets)[0]
    return data.view(np.uint32).T


def _copy(warp: "Warp", lanes: int, nbytes: int, sizes: Value, destination: Address, source: Address) -> None:
    data = None
    for group, (used,) in agreeing(lanes, sizes):
        words = _read_padded(warp, group, nbytes, used, source)
        data = words if data is None else np.where(lane_flags(group), words, data)
    assert data is not None
    copies = warp.copies
    if not (copies.pending and copies.pending[-1].group is copies.commits):
        event = warp.cluster.new_event()
        copies.pending.append(PendingCopy(0, copies.commits, event, event))
    copies.pending[-1].lanes |= lanes
    access = Access(copies.pending[-1].written, Kind.COPY, warp, warp.instruction)
    for target in reach(warp, lanes, Form("shared", 4, nbytes // 4, True), *destination, access):
        target.write(data)


@instruction("cp.async.ca", "cp.async.cg")
def _translate_copy(e: Emitter) -> None:
    drop_cache_policy(e)
    e.need("shared", "shared::cta")
    e.need("global")
    e.take("L2::64B", "L2::128B", "L2::256B")
    destination, source, size, *limit = e.arguments(3, 4)
    nbytes = e.literal(size)
    if nbytes not in ((16,) if e.name == "cp.async.cg" else (4, 8, 16)):
        raise unsupported(f"{e.name} of {nbytes} bytes")
    if limit and e.entry.bits(limit[0].lstrip("!")) == 1:
        sizes = e.apply(blend, e.value(limit[0], 1), 0, nbytes, 32)
    else:
        sizes = e.value(limit[0] if limit else size, 32)
    addresses = ["({}, {})".format(*e.address_parts(operand)) for operand in (destination, source)]
    e.perform(_copy, nbytes, sizes, *addresses)


@instruction("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
def _commit_or_wait(e: Emitter) -> None:
    if e.name != "cp.async.wait_group":
        e.perform(lambda warp, lanes: warp.copies.commit(lanes))
    if e.name != "cp.async.commit_group":
        groups_left = e.literal(e.arguments(1)[0]) if e.name == "cp.async.wait_group" else 0
        e.perform(lambda warp, lanes: warp.learn(warp.copies.wait(lanes, groups_left)))


def _arrive_later(warp: "Warp", lanes: int, space: str | None, address: Value, is_counted: bool) -> None:
    events = warp.copies.hand_over(lanes)
    for group, (place,) in agreeing(lanes, address):
        barrier = find_mbarrier(warp, *resolve(warp, place, space))
        if not is_counted:
            barrier.pending_arrivals += group.bit_count()

        def arrive(barrier: Mbarrier = barrier, count: int = group.bit_count()) -> None:
            barrier.near.finished |= events
            barrier.near.visible |= events
            barrier.arrive(warp, count)

        warp.cluster.defer(warp.access(), arrive)


@instruction("cp.async.mbarrier.arrive")
def _translate_arrive(e: Emitter) -> None:
    e.perform(_arrive_later, *barrier_operand(e, e.arguments(1)[0]), bool(e.take("noinc")))


def _announce_store(barrier: Mbarrier, released: Knowledge, nbytes: int) -> None:
    barrier.far = barrier.far or Knowledge()
    barrier.far.join(released)
    barrier.add_bytes(-nbytes)


def _store(
    warp: "Warp", lanes: int, form: Form, address: Value, signal: Value, values: tuple[Value, ...]
) -> None:
    data = stack(values, 8 * form.element_bytes)
    for group, (barrier_address,) in agreeing(lanes, signal):
        barrier = find_mbarrier(warp, *resolve(warp, barrier_address, form.space), is_asynchronous=True)
        if any(
            resolve(warp, in_lane(address, lane), form.space)[0] is not barrier.cta
            for lane in lane_numbers(group)
        ):
            raise SimulationError("mbarrier", "the destination and its mbarrier must be in the same CTA")
        access = warp.asynchronous_access(Kind.COPY)
        for target in reach(warp, group, form, address, 0, access):
            target.write(data)
        nbytes = group.bit_count() * form.element_bytes * form.length
        # The signal releases this one store at cluster scope, and whatever a fence has released before it.
        released = Knowledge()
        released.finished = released.visible = access.event
        warp.publish(released, releases=False, reach=Scope.CLUSTER)
        warp.cluster.defer(access, partial(_announce_store, barrier, released, nbytes))


@instruction("st.async")
def _translate_store(e: Emitter) -> None:
    e.take("weak", "cluster")
    e.need("mbarrier::complete_tx::bytes")
    space, length = e.take("shared::cluster"), int((e.take("v2", "v4") or "v1")[1:])
    bits = width(e.need("b32", "b64", "u32", "u64", "s32", "s64", "f32", "f64"))
    address, source, signal = e.arguments(3)
    if len(elements(source)) != length:
        raise unsupported(f"a vector of {length} with the registers {source}")
    addresses = [e.address(operand, 32 if space else 64) for operand in (address, signal)]
    e.perform(
        _store, e.constant(Form(space, bits // 8, length, True)), *addresses, e.values(elements(source), bits)
    )
