"""One launch: places clusters on SMs and interleaves their warps and asynchronous operations at random."""

import random
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from nvfp4_gemm.compiler.architectures import REGISTERS_PER_SM
from nvfp4_gemm.runtime.device import LaunchShape
from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.machine.barriers import ClusterBarrier
from nvfp4_gemm.simulator.machine.cta import Cta, Sm
from nvfp4_gemm.simulator.machine.flags import Flag
from nvfp4_gemm.simulator.machine.global_memory import Allocation, GlobalMemory, Traffic
from nvfp4_gemm.simulator.machine.history import Access, Footprints
from nvfp4_gemm.simulator.machine.knowledge import PREVIOUS_GRID_DONE
from nvfp4_gemm.simulator.machine.warp import Strand, Warp
from nvfp4_gemm.simulator.ptx.program import Program

# A loop that looks like a spin may be bounded, so sleepers are retried this often before it is a deadlock.
_POLL_RETRIES = 4000
# Turns that warps may take without any store, arrival or exit before they are taken to loop for ever.
_IDLE_TURNS = 200_000
_MEMO_VALUES = 500_000  # about 100 MB of registers
# Mostly long, because staying with one cluster keeps its state in the processor's cache.
_TURNS_AT_A_TIME = (1, 4, 30, 300, 3000)


class Cluster:
    def __init__(self, launch: "Launch", number: int, sms: list[Sm]) -> None:
        self.launch = launch
        self.number = number
        self.is_scheduled = False
        self._next_event = PREVIOUS_GRID_DONE << 1
        self._ready: list[Warp] = []
        self._operations: list[tuple[Access, Callable[[], None]]] = []
        # Each cluster has its own temper: from operations that finish at once to ones that finish last.
        self._operation_share = launch.random.choice((0.0, 0.05, 0.3, 0.9))
        self._longest_turn = launch.random.choice((4, 16, 64))
        self.barrier = ClusterBarrier()
        width, height, _ = launch.shape.grid
        self.ctas = []
        for rank, sm in enumerate(sms):
            index = number * len(sms) + rank
            self.ctas.append(
                Cta(self, rank, (index % width, index // width % height, index // width // height), sm)
            )
        for cta in self.ctas:
            self.barrier.members.update(cta.warps)
            for warp in cta.warps:
                self.schedule(warp)

    def new_event(self) -> int:
        event = self._next_event
        self._next_event = event << 1
        return event

    def schedule(self, warp: Warp) -> None:
        if not warp.is_scheduled:
            warp.is_scheduled = True
            self._ready.append(warp)
            if not self.is_scheduled:
                self.is_scheduled = True
                self.launch.ready.append(self)

    def defer(self, issue: Access, operation: Callable[[], None]) -> None:
        """Run `operation` at some later time. Its faults are laid to the instruction that issued it."""
        self._operations.append((issue, operation))

    def run(self, turns: int) -> bool:
        """Take up to `turns` turns. Return whether anything is left that could run."""
        draw, ready, operations = self.launch.random.random, self._ready, self._operations
        for _ in range(turns):
            if operations and (not ready or draw() < self._operation_share):
                issue, operation = operations.pop(int(draw() * len(operations)))
                try:
                    operation()
                except SimulationError as error:
                    raise issue.warp.blame(issue.instruction.blame(error)) from None
            elif ready:
                # Squaring favours the front of the list, so that some warps fall far behind.
                index = int(draw() ** 2 * len(ready))
                warp = ready[index]
                if not warp.run(1 + int(draw() * self._longest_turn)):
                    warp.is_scheduled = False
                    del ready[index]
            else:
                break
        return bool(ready or operations)


class Launch:
    def __init__(
        self,
        program: Program,
        shape: LaunchShape,
        memory: GlobalMemory,
        parameters: Allocation,
        variables: dict[str, int],
        sm_count: int,
        ctas_per_sm: int,
        generator: random.Random,
        waived: frozenset[str],
    ) -> None:
        self.program = program
        self.shape: LaunchShape = shape
        self.memory = memory
        self.parameters = parameters
        self.variables = variables
        self.sms: list[Sm] = [Sm(index) for index in range(sm_count)]
        self.random = generator
        self.waived = waived
        self.traffic = Traffic()
        self.flags: dict[object, Flag] = {}
        self.shared_footprints = Footprints()
        self.tensor_footprints = Footprints()
        self.layouts: dict[object, Any] = {}  # address computations, which every CTA would repeat
        self.memo: dict[object, tuple[Any, ...]] = {}
        self._memo_values = 0
        self.nanoseconds = 2**40
        self.progress = 0  # grows with everything that another thread could be waiting for
        self.holds_back_dependents = False  # whether the next launch starts only after the previous one ends
        self.ready: list[Cluster] = []

        directives = program.entry.directives
        threads = prod(directives.get("maxntid", (shape.threads,))) * directives.get("minnctapersm", (1,))[0]
        self.registers_per_thread = directives.get(
            "maxnreg", (min(256, REGISTERS_PER_SM // threads // 8 * 8),)
        )[0]

        self._resident: dict[Cluster, None] = {}
        self._unstarted = list(range(prod(shape.grid) // shape.cluster))
        generator.shuffle(self._unstarted)  # CUDA promises no order
        self._vacancies = [
            self.sms[first : first + shape.cluster]
            for first in range(0, sm_count - shape.cluster + 1, shape.cluster)
        ][::-1] * ctas_per_sm

    def run(self) -> None:
        progress, idle_turns, retries = -1, 0, 0
        with np.errstate(all="ignore"):
            while self._unstarted or self._resident:
                while self._unstarted and self._vacancies:
                    self._start_cluster()
                if progress != self.progress:
                    progress, idle_turns, retries = self.progress, 0, 0
                if not self.ready:
                    pollers = [strand for strand in self._strands() if strand.is_polling]
                    if not pollers or retries > max(_POLL_RETRIES, 4 * len(pollers)):
                        raise self._deadlock()
                    retries += len(pollers)
                    for strand in pollers:
                        strand.wake()
                index = self.random.randrange(len(self.ready))
                cluster, turns = self.ready[index], self.random.choice(_TURNS_AT_A_TIME)
                if cluster.run(turns):
                    idle_turns += turns
                    if idle_turns > _IDLE_TURNS:
                        raise self._deadlock()
                    continue
                cluster.is_scheduled = False
                del self.ready[index]
                if not cluster.barrier.members:
                    self._finish_cluster(cluster)

    def remember(self, key: tuple[object, ...], values: tuple[Any, ...]) -> None:
        self._memo_values += len(key) + len(values)
        if self._memo_values > _MEMO_VALUES:
            self.memo, self._memo_values = {}, 0
        self.memo[key] = values

    def _start_cluster(self) -> None:
        sms = self._vacancies.pop()
        for sm in sms:
            sm.counts.ctas += 1
        self._resident[Cluster(self, self._unstarted.pop(), sms)] = None

    def _finish_cluster(self, cluster: Cluster) -> None:
        del self._resident[cluster]
        self._vacancies.append([cta.sm for cta in cluster.ctas])
        for cta in cluster.ctas:
            cta.discard()

    def _strands(self) -> list[Strand]:
        clusters = sorted(self._resident, key=lambda cluster: cluster.number)
        return [strand for c in clusters for cta in c.ctas for warp in cta.warps for strand in warp.strands]

    def _deadlock(self) -> SimulationError:
        waits: dict[object, tuple[Strand, str]] = {}
        # Lanes that only wait for the rest of their warp are seldom the cause, so they are listed last.
        for strand in sorted(self._strands(), key=lambda strand: strand.waits_for is None):
            warp = strand.warp
            if strand.waits_for is not None:
                state = f"waits for {strand.waits_for}"
            else:
                strand.waits_at = self.program.blocks[strand.block].instructions[0]
                missing = warp.missing_lanes(strand)
                state = f"waits for its lanes {missing:#x}" if missing else "loops without any effect"
            waits.setdefault((strand.waits_at, warp.cta.rank), (strand, state))
        lines = [f"\n  {s.warp}, at line {s.waits_at.line}, {state}" for s, state in waits.values()]
        unstarted = f"\n  {len(self._unstarted)} clusters have no room to start" if self._unstarted else ""
        error = SimulationError("deadlock", f"no thread can make progress:{''.join(lines[:16])}{unstarted}")
        first, _ = next(iter(waits.values()))
        return first.warp.blame(first.waits_at.blame(error))
