"""The hardware barriers: a CTA's sixteen named ones, and the cluster's."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.machine.knowledge import Knowledge, Scope
from nvfp4_gemm.simulator.machine.lanes import WARP_SIZE

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.cta import Cta
    from nvfp4_gemm.simulator.machine.warp import Strand, Warp

# Given a reducing barrier's count of true predicates and of threads.
VoteReceiver = Callable[[int, int], None]


class NamedBarrier:
    def __init__(self, cta: "Cta", number: int) -> None:
        self.cta = cta
        self.number = number
        self._reset()

    def _reset(self) -> None:
        self._threads: int | None = None  # None stands for every warp that has not exited
        self._arrivals = self._votes = self._voters = 0
        self._knowledge = Knowledge()
        self._sleepers: list[tuple[Strand, VoteReceiver | None]] = []

    def __str__(self) -> str:
        return (
            f"barrier {self.number}, at which {self._arrivals} of {self._expected_warps} warps have arrived"
        )

    @property
    def _expected_warps(self) -> int:
        return self.cta.live_warps if self._threads is None else self._threads // WARP_SIZE

    def arrive(
        self,
        warp: "Warp",
        threads: int | None,
        waits: bool,
        votes: int = 0,
        receiver: VoteReceiver | None = None,
    ) -> None:
        everyone = len(self.cta.warps) * WARP_SIZE
        if self._arrivals and (threads or everyone) != (self._threads or everyone):
            raise SimulationError("divergence", f"this expects {threads or everyone} threads at {self}")
        self._threads = threads
        self._arrivals += 1
        self._votes += votes.bit_count()
        self._voters += warp.live.bit_count()
        warp.publish(self._knowledge)
        warp.launch.progress += 1
        if waits:
            self._sleepers.append((warp.sleep(self), receiver))
        self.release_if_complete()

    def release_if_complete(self) -> None:
        if self._arrivals and self._arrivals >= self._expected_warps:
            for strand, receiver in self._sleepers:
                strand.warp.receive(self._knowledge)
                if receiver:
                    receiver(self._votes, self._voters)
                strand.wake()
            self._reset()


class ClusterBarrier:
    def __init__(self) -> None:
        self.members: set[Warp] = set()
        self._arrived: set[Warp] = set()
        self._phase = 0
        self._gathering = Knowledge()
        self._completed = Knowledge()
        self._sleepers: list[Strand] = []

    def __str__(self) -> str:
        return f"the cluster barrier, at which {len(self._arrived)} of {len(self.members)} warps have arrived"

    def arrive(self, warp: "Warp", releases: bool) -> None:
        if warp.cluster_phase is not None:
            raise SimulationError(
                "divergence", "a second arrival at the cluster barrier with no wait between"
            )
        warp.cluster_phase = self._phase
        warp.publish(self._gathering, releases, Scope.CLUSTER)
        warp.launch.progress += 1
        self._arrived.add(warp)
        self._release_if_complete()

    def wait(self, warp: "Warp") -> None:
        if warp.cluster_phase is None:
            raise SimulationError("deadlock", "a wait at the cluster barrier by a warp that has not arrived")
        if warp.cluster_phase < self._phase:
            warp.receive(self._completed)
        else:
            self._sleepers.append(warp.sleep(self))
        warp.cluster_phase = None

    def leave(self, warp: "Warp") -> None:
        # The barrier waits for the exit instead of an arrival, which orders execution but releases nothing.
        if warp not in self._arrived:
            self._gathering.join_execution(warp.known)
        self.members.discard(warp)
        self._arrived.discard(warp)
        self._release_if_complete()

    def _release_if_complete(self) -> None:
        if self._arrived and len(self._arrived) == len(self.members):
            self._completed = self._gathering.copy()
            self._phase += 1
            self._arrived = set()
            for strand in self._sleepers:
                strand.warp.receive(self._completed)
                strand.wake()
            self._sleepers = []
