"""Synchronization through ordinary memory: what atomics and strong loads and stores pass on."""

from typing import TYPE_CHECKING, NamedTuple

from nvfp4_gemm.simulator.machine.knowledge import ForeignEvents, Knowledge, Scope, unite

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Strand, Warp


class Semantics(NamedTuple):
    acquires: bool
    releases: bool
    scope: Scope


class Flag:
    """One location that has had a strong access."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._by_cluster: dict[int, Knowledge] = {}
        self._for_gpu: ForeignEvents = {}
        self._watchers: dict[Strand, None] = {}

    def __str__(self) -> str:
        return f"a change at {self._description}"

    def read(self, warp: "Warp", semantics: Semantics) -> None:
        number = warp.cluster.number
        if number in self._by_cluster:
            warp.receive(self._by_cluster[number], semantics.acquires)
        if self._for_gpu and semantics.scope is Scope.GPU:
            warp.receive(Knowledge.imported(self._for_gpu, number), semantics.acquires, Scope.GPU)

    def watch(self, warp: "Warp", value: object) -> None:
        warp.poll(self, value, self._watchers, self)

    def write(self, warp: "Warp", semantics: Semantics, is_update: bool, changes_value: bool) -> None:
        """An atomic update continues the releases before it, and a store ends them."""
        number = warp.cluster.number
        if not is_update:
            self._by_cluster, self._for_gpu = {}, {}
        warp.publish(self._by_cluster.setdefault(number, Knowledge()), semantics.releases)
        if semantics.scope is Scope.GPU:
            released = Knowledge()
            warp.publish(released, semantics.releases, Scope.GPU)
            self._for_gpu = unite(self._for_gpu, released.exported(number))
        if changes_value:
            warp.launch.progress += 1
            for strand in self._watchers:
                strand.stop_polling()
            self._watchers.clear()
