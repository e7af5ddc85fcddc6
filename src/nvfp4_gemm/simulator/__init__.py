"""A device that executes PTX on the CPU and reports what real hardware would get wrong only sometimes."""

from nvfp4_gemm.simulator.counts import LaunchCounts, SmCounts
from nvfp4_gemm.simulator.device import Simulator
from nvfp4_gemm.simulator.errors import FATAL_CHECKS, WAIVABLE_CHECKS, SimulationError

__all__ = ["FATAL_CHECKS", "WAIVABLE_CHECKS", "LaunchCounts", "SimulationError", "Simulator", "SmCounts"]
