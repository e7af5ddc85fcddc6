"""Makes short CUDA graphs of a stacked GEMM, with a cold L2 and checked results."""

import math
from typing import Any

import numpy as np

from nvfp4_gemm.benchmark import rotation
from nvfp4_gemm.benchmark.contender import StackedGemm
from nvfp4_gemm.benchmark.operands import activation_pattern
from nvfp4_gemm.benchmark.progress import reason_for
from nvfp4_gemm.benchmark.shapes import Shape
from nvfp4_gemm.benchmark.timing import Replay
from nvfp4_gemm.benchmark.verification import check_some_groups
from nvfp4_gemm.runtime.device import DeviceFacts

# A graph is lengthened until it moves this many bytes or holds this many calls.
GRAPH_BYTES = 1_500_000_000
GRAPH_CALLS = 24


class RefusedError(Exception):
    """A peer will not take a problem."""


def laps_for(calls: int, bytes_each: int) -> int:
    return math.ceil(min(GRAPH_CALLS, GRAPH_BYTES / bytes_each) / calls)


class StackedBench:
    """For problems that have the same weights, which are laid out only once."""

    def __init__(self, gemm: StackedGemm, facts: DeviceFacts) -> None:
        self.gemm, self._facts = gemm, facts
        self._copies: dict[int, Any] = {}

    def replay(self, shape: Shape) -> Replay:
        """Each call gives the shape's group sizes to other experts."""
        hit = shape._replace(tokens=tuple(size for size in shape.tokens if size))
        runs = []
        try:
            for copy, experts in rotation.turns(shape.groups, hit.groups, hit.input_bytes(), self._facts):
                if copy not in self._copies:
                    self._copies[copy] = self.gemm.new_weights(shape)
                sizes = np.zeros(shape.groups, int)
                sizes[experts] = hit.tokens
                rotated = shape._replace(tokens=tuple(sizes.tolist()))
                run, out = self.gemm.new_call(rotated, self._copies[copy])
                run()
                runs.append(run)
        except Exception as error:  # a peer refuses a shape with any kind of error
            if self.gemm.is_ours:
                raise
            raise RefusedError(reason_for(error)) from error
        check_some_groups(rotated, out, self.gemm.values or activation_pattern())
        runs *= laps_for(len(runs), hit.moved_bytes())
        return Replay(self.gemm.capture(runs), len(runs), runs)
