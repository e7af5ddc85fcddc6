"""The `mbarrier` instructions."""

from typing import TYPE_CHECKING

from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.machine.history import Kind
from nvfp4_gemm.simulator.machine.knowledge import SCOPES, Scope
from nvfp4_gemm.simulator.machine.lanes import Value, agreeing, blend, per_thread
from nvfp4_gemm.simulator.machine.mbarrier import MAX_COUNT, MBARRIER_BYTES, Mbarrier, find_mbarrier
from nvfp4_gemm.simulator.machine.patterns import require_multiple
from nvfp4_gemm.simulator.machine.shared_memory import SHARED_SPACES, resolve
from nvfp4_gemm.simulator.ptx.emitter import Emitter
from nvfp4_gemm.simulator.ptx.registry import instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp


_SPURIOUS_FAILURES = 0.05  # the share of try_waits that time out whatever the phase


def barrier_operand(e: Emitter, operand: str) -> tuple[str, str]:
    """Consume the state space and type, and return expressions for the space and the address."""
    space = e.take(*SHARED_SPACES)
    e.need("b64")
    return repr(space), e.address(operand, 32 if space else 64)


def _scope(e: Emitter) -> str:
    return e.constant(SCOPES[e.take("cta", "cluster") or "cta"])


def _local_offset(warp: "Warp", space: str | None, address: int) -> int:
    cta, offset = resolve(warp, address, space)
    if cta is not warp.cta:
        raise SimulationError("mbarrier", "only arrivals and byte counts may go to another CTA's mbarrier")
    return offset


def _initialize(warp: "Warp", lane: int, space: str | None, address: int, count: int) -> None:
    cta, offset = warp.cta, _local_offset(warp, space, address)
    require_multiple(offset, MBARRIER_BYTES, "an mbarrier's address")
    cta.shared.require_inside(offset, offset + MBARRIER_BYTES)
    if not 1 <= count <= MAX_COUNT:
        raise SimulationError("invalid-operand", f"an mbarrier cannot expect {count} arrivals")
    access = warp.access(Kind.BARRIER)
    cta.shared.note_write(warp.launch.shared_footprints.of_range(offset, MBARRIER_BYTES, True), access)
    cta.mbarriers[offset] = Mbarrier(cta, offset, count, access, lane)


@instruction("mbarrier.init")
def _translate_init(e: Emitter) -> None:
    address, count = e.arguments(2)
    e.perform(per_thread(_initialize), *barrier_operand(e, address), e.value(count, 32))


def _invalidate(warp: "Warp", lane: int, space: str | None, address: int) -> None:
    cta, offset = warp.cta, _local_offset(warp, space, address)
    find_mbarrier(warp, cta, offset)
    del cta.mbarriers[offset]
    footprint = warp.launch.shared_footprints.of_range(offset, MBARRIER_BYTES, True)
    del cta.shared.history.writes[footprint]
    cta.shared.note_write(footprint, warp.access())


@instruction("mbarrier.inval")
def _translate_inval(e: Emitter) -> None:
    e.perform(per_thread(_invalidate), *barrier_operand(e, e.arguments(1)[0]))


def _arrive(
    warp: "Warp",
    lanes: int,
    space: str | None,
    address: Value,
    count: Value,
    nbytes: Value,
    releases: bool,
    scope: Scope,
) -> Value:
    """Return the state, which here is the phase that the arrival belongs to."""
    state: Value = None
    for group, (place, arrivals, expected_bytes) in agreeing(lanes, address, count, nbytes):
        barrier = find_mbarrier(warp, *resolve(warp, place, space))
        state = barrier.phase if state is None else blend(group, barrier.phase, state, 64)
        barrier.hear_from(warp, releases, scope)
        if expected_bytes:
            barrier.add_bytes(expected_bytes * group.bit_count())
        barrier.arrive(warp, arrivals * group.bit_count())
    return state


@instruction("mbarrier.arrive")
def _translate_arrive(e: Emitter) -> None:
    expects_bytes, releases = e.take("expect_tx"), e.take("release", "relaxed") != "relaxed"
    state, address, *rest = e.arguments(3) if expects_bytes else e.arguments(2, 3)
    amount = e.value(rest[0] if rest else "1", 32)
    count, nbytes = (1, amount) if expects_bytes else (amount, 0)
    e.assign(state, e.call(_arrive, *barrier_operand(e, address), count, nbytes, releases, _scope(e)))


def _count_bytes(warp: "Warp", lane: int, space: str | None, address: int, nbytes: int, sign: int) -> None:
    barrier = find_mbarrier(warp, *resolve(warp, address, space))
    barrier.hear_from(warp, False, Scope.CTA)
    barrier.add_bytes(sign * nbytes)


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def _translate_byte_count(e: Emitter) -> None:
    e.take("relaxed")
    _scope(e)
    address, nbytes = e.arguments(2)
    sign = 1 if e.name == "mbarrier.expect_tx" else -1
    e.perform(per_thread(_count_bytes), *barrier_operand(e, address), e.value(nbytes, 32), sign)


def _test(
    warp: "Warp",
    lanes: int,
    space: str | None,
    address: Value,
    phase: Value,
    is_parity: bool,
    may_give_up: bool,
    acquires: bool,
    scope: Scope,
) -> int:
    passed = 0
    for group, (place, number) in agreeing(lanes, address, phase):
        if is_parity and number > 1:
            warp.report("mbarrier-parity", f"the parity is {number}")
        barrier = find_mbarrier(warp, warp.cta, _local_offset(warp, space, place))
        if may_give_up and warp.launch.random.random() < _SPURIOUS_FAILURES:
            continue
        if barrier.has_passed(warp, number & 1, acquires, scope):
            passed |= group
    return passed


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def _translate_wait(e: Emitter) -> None:
    is_parity, acquires = bool(e.take("parity")), e.take("acquire", "relaxed") != "relaxed"
    destination, address, phase, *_ = e.arguments(3, 4)
    operands = *barrier_operand(e, address), e.value(phase, 32 if is_parity else 64)
    e.assign(
        destination, e.call(_test, *operands, is_parity, e.name == "mbarrier.try_wait", acquires, _scope(e))
    )
