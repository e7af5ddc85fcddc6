"""What a launch moved and multiplied. These are counts, not times."""

from dataclasses import dataclass


@dataclass
class SmCounts:
    """The work of every CTA that ran on one SM."""

    ctas: int = 0
    bytes_received: int = 0  # put in its shared memory by bulk copies, multicast and zero fill included
    bytes_fetched: int = 0  # read from global memory by its loads and by the copies that it issued
    bytes_stored: int = 0  # written to global memory
    mmas: int = 0  # an MMA of a CTA pair counts on both SMs, that of a warpgroup once
    mma_volume: int = 0  # the sum of M * N * K over its share of each MMA


@dataclass(frozen=True)
class LaunchCounts:
    """One launch, SM by SM."""

    entry: str
    sms: tuple[SmCounts, ...]

    def total(self, field: str) -> int:
        """Return the sum of a field of `SmCounts` over all SMs."""
        return sum(getattr(sm, field) for sm in self.sms)

    def busiest(self, field: str) -> int:
        """Return the largest value that a field of `SmCounts` has on any SM."""
        return max(getattr(sm, field) for sm in self.sms)
