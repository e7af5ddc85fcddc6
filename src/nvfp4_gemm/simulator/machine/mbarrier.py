"""An mbarrier: phases, pending arrivals and pending bytes."""

from typing import TYPE_CHECKING

from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.machine.history import Access
from nvfp4_gemm.simulator.machine.knowledge import Knowledge, Scope
from nvfp4_gemm.simulator.machine.patterns import require_multiple

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.cta import Cta
    from nvfp4_gemm.simulator.machine.warp import Strand, Warp

MBARRIER_BYTES = 8
MAX_COUNT = 2**20 - 1


class Mbarrier:
    def __init__(self, cta: "Cta", offset: int, count: int, init: Access, init_lane: int) -> None:
        self.cta = cta
        self.offset = offset
        self.init = init
        self.init_lane = init_lane
        self.init_fence = 0  # the event of the fence.mbarrier_init that followed
        self.expected_arrivals = self.pending_arrivals = count
        self.pending_bytes = 0
        self.phase = 0
        self._last_phase_was_seen = True
        # What this CTA's threads and asynchronous operations have told it, and what other CTAs' threads have.
        self.near = Knowledge()
        self.far: Knowledge | None = None
        self._completed_near = Knowledge()
        self._completed_far: Knowledge | None = None
        self._watchers: dict[Strand, None] = {}

    def __str__(self) -> str:
        return (
            f"the mbarrier at shared offset {self.offset} of CTA {self.cta.position}, "
            f"whose phase {self.phase} lacks {self.pending_arrivals} of {self.expected_arrivals} arrivals "
            f"and {self.pending_bytes} bytes"
        )

    def hear_from(self, warp: "Warp", releases: bool, scope: Scope) -> None:
        """Take in what an arriving thread knows."""
        if warp.cta is self.cta:
            warp.publish(self.near, releases)
            return
        self.cta.visit(warp.access())
        self.far = self.far or Knowledge()
        warp.publish(self.far, releases and scope >= Scope.CLUSTER, Scope.CLUSTER)

    def arrive(self, warp: "Warp", count: int) -> None:
        if not self._last_phase_was_seen:
            warp.report("mbarrier-phase", f"no wait has seen the previous phase end on {self}")
        if not 1 <= count <= self.pending_arrivals:
            raise SimulationError("mbarrier", f"{count} arrivals are not possible on {self}")
        self.pending_arrivals -= count
        self._advance()

    def add_bytes(self, nbytes: int) -> None:
        self.pending_bytes += nbytes
        if abs(self.pending_bytes) > MAX_COUNT:
            raise SimulationError("mbarrier", f"the byte count has left its range on {self}")
        self._advance()

    def has_passed(self, warp: "Warp", parity: int, acquires: bool, scope: Scope) -> bool:
        """Return whether the current phase has the other parity, and if so tell the warp what preceded it."""
        if parity == self.phase & 1:
            warp.poll(self, self.phase, self._watchers, self)
            return False
        self._last_phase_was_seen = True
        warp.receive(self._completed_near, acquires)
        if self._completed_far:
            warp.receive(self._completed_far, acquires and scope >= Scope.CLUSTER, Scope.CLUSTER)
        return True

    def _advance(self) -> None:
        self.cta.cluster.launch.progress += 1
        if self.pending_arrivals or self.pending_bytes:
            return
        self.phase += 1
        self.pending_arrivals = self.expected_arrivals
        self._last_phase_was_seen = False
        self._completed_near = self.near.copy()
        self._completed_far = self.far and self.far.copy()
        for strand in self._watchers:
            strand.polled.clear()
            strand.stop_polling()
        self._watchers.clear()


def find_mbarrier(warp: "Warp", cta: "Cta", offset: int, is_asynchronous: bool = False) -> Mbarrier:
    """Return an mbarrier that the warp is entitled to use."""
    barrier = cta.mbarriers.get(offset)
    if barrier is None:
        require_multiple(offset, MBARRIER_BYTES, "an mbarrier's address")
        raise SimulationError(
            "mbarrier", f"no mbarrier is initialized at offset {offset} of CTA {cta.position}"
        )
    known, init = warp.known, barrier.init
    if barrier.init_fence & known.finished:
        return barrier
    if not init.event & known.finished:
        raise SimulationError("mbarrier", f"nothing orders this after {init}")
    is_fenced = not (is_asynchronous or cta is not warp.cta) or init.event & known.shared_proxy
    if not (is_fenced and init.event & known.visible):
        warp.report("mbarrier-init-fence", f"the same thread's fence.mbarrier_init has not followed {init}")
    return barrier
