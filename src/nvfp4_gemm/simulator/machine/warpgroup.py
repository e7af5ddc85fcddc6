"""The `wgmma` operations that a warpgroup has in flight, and the registers that they hold."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.machine.lanes import Array
from nvfp4_gemm.simulator.ptx.parser import Instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Strand, Warp

WARPS_PER_GROUP = 4


@dataclass(eq=False)
class RegisterUse:
    """What a stretch of code with no wgmma instruction in it does to registers."""

    reads: dict[str, Instruction] = field(default_factory=dict)
    writes: dict[str, Instruction] = field(default_factory=dict)
    copies: list[tuple[str, str, Instruction]] = field(default_factory=list)  # destination, source


@dataclass
class Batch:
    """One wgmma-group. It can only finish once all four warps have issued their quarters of it."""

    event: int
    operations: list[object] | None = None  # as the first warp to commit issued them
    commits: int = 0
    finished_before_issue: int = 0
    sleepers: list["Strand"] = field(default_factory=list)

    def __str__(self) -> str:
        return f"a wgmma-group that {self.commits} of {WARPS_PER_GROUP} warps have committed"


class Warpgroup:
    def __init__(self) -> None:
        self.batches: list[Batch] = []


class WgmmaState:
    """One warp's view of its warpgroup's operations."""

    def __init__(self, group: Warpgroup) -> None:
        self._group = group
        self._committed = 0
        self._waited = 0
        self._operations: list[object] = []
        # Registers in flight, with the number of the last batch that uses them.
        self._accumulators: dict[str, int] = {}
        self._fragments: dict[str, int] = {}
        self._shapes: dict[str, int] = {}  # the N of each accumulation since the fence, by its first register
        self._since_fence: set[RegisterUse] | None = None  # None until the first fence
        # Recent results as registers and as the matrix that those are rows of, by the identity of the first.
        self.results: dict[int, tuple[list[Array], Array]] = {}

    def note(self, warp: "Warp", use: RegisterUse) -> None:
        if self._since_fence is None:
            return
        self._since_fence.add(use)
        accumulators, fragments = self._accumulators, self._fragments
        if not accumulators:
            return
        for destination, source, instruction in use.copies:
            if source in accumulators:
                accumulators[destination] = accumulators[source]
            elif destination in accumulators:
                self._report_use(warp, destination, instruction)
        for held, touched in ((accumulators, use.reads), (accumulators, use.writes), (fragments, use.writes)):
            if not held.keys().isdisjoint(touched.keys()):
                name = next(name for name in touched if name in held)
                self._report_use(warp, name, touched[name])

    @staticmethod
    def _report_use(warp: "Warp", name: str, instruction: Instruction) -> None:
        warp.instruction = instruction
        warp.report("wgmma-registers", f"{name} belongs to a wgmma that has not been waited for")

    def fence(self) -> None:
        self._since_fence = set()
        self._shapes.clear()

    def issue(
        self, warp: "Warp", accumulators: tuple[str, ...], fragments: tuple[str, ...], key: object
    ) -> Batch:
        if self._since_fence is None:
            warp.report("wgmma-fence", "no wgmma.fence comes before the first wgmma")
            self.fence()
        for use in self._since_fence or ():
            if not use.writes.keys().isdisjoint(accumulators + fragments):
                name = next(name for name in accumulators + fragments if name in use.writes)
                line = use.writes[name].line
                warp.report("wgmma-fence", f"no wgmma.fence has followed the write to {name} at line {line}")
        if self._shapes.setdefault(accumulators[0], len(accumulators)) != len(accumulators):
            warp.report("wgmma-fence", "no wgmma.fence separates two shapes on the same accumulator")
        self._accumulators.update(dict.fromkeys(accumulators, self._committed))
        self._fragments.update(dict.fromkeys(fragments, self._committed))
        self._operations.append(key)
        batch = self._open_batch(warp)
        batch.finished_before_issue |= warp.known.finished
        warp.close_event()
        return batch

    def commit(self, warp: "Warp") -> None:
        batch = self._open_batch(warp)
        if batch.operations is None:
            batch.operations = self._operations
        elif batch.operations != self._operations:
            raise SimulationError(
                "divergence", "the warps of a warpgroup issued different wgmmas or descriptors"
            )
        self._operations = []
        self._committed += 1
        batch.commits += 1
        warp.launch.progress += 1
        if batch.commits == WARPS_PER_GROUP:
            for strand in batch.sleepers:
                strand.warp.known.finished |= batch.event | batch.finished_before_issue
                strand.wake()

    def wait(self, warp: "Warp", batches_left: int) -> None:
        done = self._committed - batches_left
        if done <= self._waited:
            return
        batches = self._group.batches[self._waited : done]
        self._waited = done
        self._accumulators = {name: last for name, last in self._accumulators.items() if last >= done}
        self._fragments = {name: last for name, last in self._fragments.items() if last >= done}
        for batch in batches:
            warp.known.finished |= batch.event | batch.finished_before_issue
        if batches[-1].commits < WARPS_PER_GROUP:
            batches[-1].sleepers.append(warp.sleep(batches[-1]))

    def _open_batch(self, warp: "Warp") -> Batch:
        if len(self._group.batches) == self._committed:
            self._group.batches.append(Batch(warp.cluster.new_event()))
        return self._group.batches[self._committed]
