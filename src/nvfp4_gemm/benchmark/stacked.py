"""Times GEMMs over a stack of experts in short CUDA graphs, for the sections that have many points."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nvfp4_gemm.benchmark import timing
from nvfp4_gemm.benchmark.contenders import StackedGemm
from nvfp4_gemm.benchmark.problems import Shape, activation_pattern, check_dead_rows, check_some_groups
from nvfp4_gemm.benchmark.results import Progress, reason_for
from nvfp4_gemm.benchmark.timing import Replay
from nvfp4_gemm.runtime.device import DeviceFacts

ROUNDS = 2
REST_SECONDS = 0.005

# A graph is lengthened until it moves this many bytes or holds this many calls.
_GRAPH_BYTES = 1_500_000_000
_GRAPH_CALLS = 24
# Calls that have no tokens are so short that the gap between graphs would show among fewer.
_EMPTY_CALLS = 240


class RefusedError(Exception):
    """A peer will not take a problem."""


def describe_method(rounds: int) -> str:
    return (
        f"Calls run back to back in a CUDA graph of {_GRAPH_CALLS} calls or {_GRAPH_BYTES / 1e9:g} GB. "
        f"Contenders take turns for {rounds} bursts of a {REST_SECONDS * 1000:g} ms rest, one replay and "
        f"{timing.TIMED_REPLAYS} timed ones, and the median is reported. Calls rotate over different experts "
        f"and copies until they have read {timing.LEAST_ROTATED_BYTES // 10**6} MB and "
        f"{timing.ROTATED_CACHES} times L2. Rows of the first, the last, the largest and the smallest group "
        "must match float64 before a call is timed."
    )


def laps_for(calls: int, bytes_each: int) -> int:
    return math.ceil((min(_GRAPH_CALLS, _GRAPH_BYTES / bytes_each) if bytes_each else _EMPTY_CALLS) / calls)


class StackedBench:
    """Makes checked graphs of problems with one E, N and K, whose weights are laid out only once."""

    def __init__(self, gemms: Sequence[StackedGemm], facts: DeviceFacts) -> None:
        self.gemms, self._facts = gemms, facts
        self._copies: dict[tuple[object, int], Any] = {}

    def weights(self, gemm: StackedGemm, shape: Shape, copy: int) -> Any:
        key = gemm.new_weights, copy
        if key not in self._copies:
            self._copies[key] = gemm.new_weights(shape)
        return self._copies[key]

    def replay(self, gemm: StackedGemm, shape: Shape) -> Replay:
        """Each call gives the shape's group sizes to other experts."""
        hit, runs = shape.hit, []
        try:
            for copy, experts in timing.turns(shape.groups, hit.groups, hit.input_bytes(), self._facts):
                sizes = np.zeros(shape.groups, int)
                sizes[experts] = hit.tokens
                rotated = shape._replace(tokens=tuple(sizes.tolist()))
                run, out = gemm.new_call(rotated, self.weights(gemm, shape, copy))
                run()
                runs.append(run)
        except Exception as error:  # a peer refuses a shape with any kind of error
            if gemm.is_ours:
                raise
            raise RefusedError(reason_for(error)) from error
        check_some_groups(rotated, out, gemm.values or activation_pattern(), gemm.precision)
        if gemm.is_ours:  # a peer makes no such promise
            check_dead_rows(rotated, out)
        runs *= laps_for(len(runs), hit.moved_bytes())
        return Replay(gemm.capture(runs), len(runs), runs)

    def time(
        self, shape: Shape, rounds: int, progress: Progress
    ) -> tuple[dict[str, float], float | None, str | None]:
        """Return our contenders' microseconds, the peer's, and why the peer would not take the problem."""
        replays, refusal = {}, None
        for gemm in self.gemms:
            with progress.attempt(gemm.name, shape.name, is_ours=gemm.is_ours):
                try:
                    replays[gemm.name] = self.replay(gemm, shape)
                except RefusedError as error:
                    refusal = str(error)
        times = timing.medians(replays, rounds, REST_SECONDS)
        peer_us = next((times.pop(gemm.name, None) for gemm in self.gemms if not gemm.is_ours), None)
        return times, peer_us, refusal
