"""Happens-before, as sets of events.

An event is one asynchronous operation, or one warp's accesses between two of its synchronizations. Each
event of a cluster has a bit, so a set is an int. Knowledge travels only through barriers and flags, so a
missing wait or fence is found however the warps happened to interleave.
"""

from enum import IntEnum

PREVIOUS_GRID_DONE = 1  # the first event of every cluster

# Events of other clusters, by (cluster number, whether a proxy fence has followed). Never changed in place.
ForeignEvents = dict[tuple[int, bool], int]


class Scope(IntEnum):
    CTA = 0
    CLUSTER = 1
    GPU = 2


SCOPES = {"cta": Scope.CTA, "cluster": Scope.CLUSTER, "gpu": Scope.GPU, "sys": Scope.GPU}


def unite(first: ForeignEvents, second: ForeignEvents) -> ForeignEvents:
    if not first or first is second:
        return second
    return first | {key: events | first.get(key, 0) for key, events in second.items()}


class Knowledge:
    __slots__ = ("finished", "foreign", "global_proxy", "shared_proxy", "tensor", "tensor_queued", "visible")

    def __init__(self) -> None:
        self.finished = 0  # events that are over. Any synchronization passes these on, even a relaxed one
        self.visible = 0  # ordinary writes that may be read: these need a release and an acquire
        self.shared_proxy = 0  # ordinary writes that a proxy fence has followed, in shared memory
        self.global_proxy = 0  # and in global memory
        self.tensor = 0  # finished tcgen05 operations that a fence or commit has handed over
        self.tensor_queued = 0  # unfinished ones that a fence has handed over
        self.foreign: ForeignEvents = {}

    def join_execution(self, other: "Knowledge") -> None:
        self.finished |= other.finished
        self.shared_proxy |= other.shared_proxy
        self.global_proxy |= other.global_proxy
        self.tensor |= other.tensor
        self.tensor_queued |= other.tensor_queued

    def join_writes(self, other: "Knowledge") -> None:
        self.visible |= other.visible
        if other.foreign:
            self.foreign = unite(self.foreign, other.foreign)

    def join(self, other: "Knowledge") -> None:
        self.join_execution(other)
        self.join_writes(other)

    def copy(self) -> "Knowledge":
        copy = Knowledge()
        copy.join(self)
        return copy

    def exported(self, cluster: int) -> ForeignEvents:
        return unite(self.foreign, {(cluster, False): self.visible, (cluster, True): self.global_proxy})

    @staticmethod
    def imported(events: ForeignEvents, cluster: int) -> "Knowledge":
        knowledge = Knowledge()
        knowledge.finished = knowledge.visible = events.get((cluster, False), 0)
        knowledge.foreign = events
        return knowledge
