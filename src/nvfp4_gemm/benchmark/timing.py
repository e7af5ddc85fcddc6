"""Times calls on the current stream, in CUDA graphs and with a cold L2.

Under sustained load a GPU lowers its clock, by an amount that depends on what ran before. So work runs in
bursts of a few milliseconds, each after a rest.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import cupy
import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.runtime.device import DeviceFacts

REST_SECONDS = 0.025
TIMED_REPLAYS = 3
# Long enough that the gap between two graphs is a small part of each.
GRAPH_MICROSECONDS = 1000

Work = Callable[[], object]
# Records calls in a CUDA graph, and returns what launches it.
Capture = Callable[[Sequence[Work]], Work]

LEAST_ROTATED_BYTES = 150_000_000
ROTATED_CACHES = 3


class Replay(NamedTuple):
    """Something that queues `calls` calls."""

    launch: Work
    calls: int = 1
    owner: object = None  # of the memory that a graph uses

    def burst(self, rest_seconds: float = REST_SECONDS) -> list[float]:
        """Rest, then return the microseconds per call of each timed launch."""
        stream = cupy.cuda.get_current_stream()
        events = [cupy.cuda.Event() for _ in range(TIMED_REPLAYS + 1)]
        stream.synchronize()
        time.sleep(rest_seconds)
        # The first launch is not timed. It keeps the GPU busy while the host queues the others.
        for event in events:
            self.launch()
            event.record(stream)
        stream.synchronize()
        return [elapsed_us(*pair) / self.calls for pair in itertools.pairwise(events)]


def medians(
    replays: Mapping[str, Replay], rounds: int, rest_seconds: float = REST_SECONDS
) -> dict[str, float]:
    """Let the replays take turns, and return each one's median microseconds per call."""
    samples: dict[str, list[float]] = {name: [] for name in replays}
    for _ in range(rounds):
        for name, replay in replays.items():
            samples[name] += replay.burst(rest_seconds)
    return {name: statistics.median(times) for name, times in samples.items()}


def median_us(replay: Replay, rounds: int = 3) -> float:
    return medians({"": replay}, rounds)[""]


def elapsed_us(start: cupy.cuda.Event, end: cupy.cuda.Event) -> float:
    return 1000 * float(cupy.cuda.get_elapsed_time(start, end))


def capture_with_cupy(calls: Sequence[Work]) -> Work:
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        for call in calls:
            call()
    finally:
        graph = stream.end_capture()
    return lambda: graph.launch(stream)


def replay_of(calls: Sequence[Work], capture: Capture = capture_with_cupy) -> Replay:
    """Capture as many laps of the calls as fill `GRAPH_MICROSECONDS`. Each must have run before."""
    lap = Replay(capture(calls), len(calls))
    laps = math.ceil(GRAPH_MICROSECONDS / (min(lap.burst()) * len(calls)))
    return lap if laps == 1 else Replay(capture(list(calls) * laps), len(calls) * laps)


def host_us(call: Callable[..., object], *arguments: object) -> float:
    """Return how long the host takes to queue a call."""
    start = time.perf_counter_ns()
    call(*arguments)
    return (time.perf_counter_ns() - start) / 1000


class Turn(NamedTuple):
    """The weights that one call reads."""

    copy: int
    experts: NDArray[np.intp]


def rotated_bytes(facts: DeviceFacts) -> int:
    return max(LEAST_ROTATED_BYTES, ROTATED_CACHES * facts.l2_bytes)


def rotated_sets(input_bytes: int, facts: DeviceFacts) -> int:
    """Return how many copies of the inputs it takes for each to have left L2 before its next turn."""
    return max(rotated_bytes(facts) // input_bytes + 1, 2)


def turns(experts: int, experts_hit: int, input_bytes: int, facts: DeviceFacts) -> list[Turn]:
    """Return enough calls to read `rotated_bytes` between them, of which no two share a weight.

    They go through the experts in a shuffled order, and then on to another copy of the layer.
    """
    order = np.random.default_rng(0).permutation(experts)
    if not experts_hit:
        return [Turn(0, order[:0])]
    places = (
        divmod(call, experts // experts_hit) for call in range(math.ceil(rotated_bytes(facts) / input_bytes))
    )
    return [Turn(copy, order[share * experts_hit :][:experts_hit]) for copy, share in places]
