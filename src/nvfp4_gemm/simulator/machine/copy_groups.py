"""The commit groups through which threads wait for their own `cp.async` or bulk copies."""

from collections.abc import Callable
from dataclasses import dataclass

from nvfp4_gemm.simulator.machine.lanes import Array, broadcast, lane_flags, mask_of

_NO_COMMITS = broadcast(0, 32)


@dataclass
class PendingCopy:
    lanes: int  # those that took part and have not waited for it yet
    group: Array  # each lane's count of commits when it was issued
    source_read: int  # the event that a wait for reads reveals
    written: int  # the event that only a full wait reveals
    finish: Callable[[], None] | None = None


class CopyGroups:
    def __init__(self) -> None:
        self.commits = _NO_COMMITS
        self.pending: list[PendingCopy] = []

    def commit(self, lanes: int) -> None:
        self.commits = self.commits + lane_flags(lanes)

    def hand_over(self, lanes: int) -> int:
        """Return the events of the copies that only `lanes` took part in, for an mbarrier to announce."""
        self.commit(0)  # later copies then get an event of their own
        return sum(copy.written for copy in self.pending if not copy.lanes & ~lanes)

    def wait(self, lanes: int, groups_left: int, reads_only: bool = False) -> int:
        """Finish all but the latest groups of `lanes`, and return the events that are now over."""
        events = 0
        for copy in self.pending:
            remaining = copy.lanes & ~(mask_of(self.commits - copy.group > groups_left) & lanes)
            if not remaining:
                if copy.finish:
                    copy.finish()
                events |= copy.source_read if reads_only else copy.source_read | copy.written
            if not reads_only:
                copy.lanes = remaining
        self.pending = [copy for copy in self.pending if copy.lanes]
        return events
