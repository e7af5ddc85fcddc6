"""The device interface, implemented by executing PTX on the CPU."""

import random
import re
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm import compiler
from nvfp4_gemm.compiler.architectures import (
    ARCHITECTURES,
    MAX_PORTABLE_CLUSTER,
    MAX_THREADS_PER_CTA,
    RESERVED_SHARED_BYTES,
)
from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.runtime.device import Buffer, Device, DeviceFacts, LaunchShape, Stream, TensorMapSpec
from nvfp4_gemm.simulator import instructions  # noqa: F401  (importing them registers them)
from nvfp4_gemm.simulator.counts import LaunchCounts
from nvfp4_gemm.simulator.errors import WAIVABLE_CHECKS, SimulationError
from nvfp4_gemm.simulator.machine import tensor_map
from nvfp4_gemm.simulator.machine.global_memory import Allocation, GlobalMemory, Traffic
from nvfp4_gemm.simulator.machine.lanes import WARP_SIZE
from nvfp4_gemm.simulator.machine.launch import Launch
from nvfp4_gemm.simulator.ptx.program import Program, load_program

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_PARAMETER_BYTES = 32764


class SimulatedKernel(NamedTuple):
    program: Program
    variables: dict[str, Allocation]  # the module's global and constant variables


class Simulator(Device):
    """A GPU that runs on the CPU and checks every access. A launch has finished when it returns.

    Parameters
    ----------
    architecture
        One that the library builds for, such as "sm_100a", "sm_90a" or "sm_80".
    seed
        Chooses how warps interleave, when asynchronous operations finish and where tensor memory lies.
    sm_count
        Defaults to that of a well-known GPU of the architecture.
    waive
        Names from `WAIVABLE_CHECKS` that are not to raise `SimulationError`.

    Attributes
    ----------
    launches
        The counts of every launch so far.
    tensor_maps
        The arguments of every tensor map encoded so far.
    """

    def __init__(
        self,
        architecture: str = "sm_100a",
        *,
        seed: int = 0,
        sm_count: int | None = None,
        waive: Iterable[str] = (),
    ) -> None:
        if architecture not in ARCHITECTURES:
            raise ValueError(
                f"architecture={architecture!r} is unknown. Use one of {', '.join(ARCHITECTURES)}."
            )
        for name, number in (("seed", seed), ("sm_count", 1 if sm_count is None else sm_count)):
            if not isinstance(number, int | np.integer):
                raise TypeError(f"{name}={number!r} must be an integer. Omit it for the default.")
        if sm_count is not None and sm_count < 1:
            raise ValueError(f"sm_count={sm_count} must be at least 1. Omit it for the default.")
        self.waived = frozenset([waive] if isinstance(waive, str) else waive)
        if unknown := sorted(self.waived - WAIVABLE_CHECKS.keys()):
            raise ValueError(f"waive={unknown} cannot be waived. Choose from {', '.join(WAIVABLE_CHECKS)}.")
        self._limits = limits = ARCHITECTURES[architecture]
        self.facts = DeviceFacts(
            name=f"simulated {architecture}",
            architecture=architecture,
            sm_count=int(sm_count or limits.sm_count),
            shared_bytes=limits.shared_bytes_per_cta,
            l2_bytes=limits.l2_bytes,
        )
        self.launches: list[LaunchCounts] = []
        self.tensor_maps: list[TensorMapSpec] = []
        self._random = random.Random(int(seed))
        self._memory = GlobalMemory()
        self._kernels: dict[Variant, SimulatedKernel] = {}
        self._unfinished: list[Traffic] = []  # what an early launch could overlap. A copy ends that

    def allocate(self, nbytes: int, stream: Stream = None) -> Buffer:
        allocation = self._memory.allocate(int(nbytes))
        return Buffer(allocation.address, allocation.nbytes, allocation)

    def write(self, address: int, data: NDArray[np.uint8], stream: Stream = None) -> None:
        self._unfinished = []
        if data.size:
            allocation, offset = self._memory.find(int(address), data.nbytes)
            allocation.write(offset, data.reshape(-1).view(np.uint8))

    def read(self, address: int, nbytes: int, stream: Stream = None) -> NDArray[np.uint8]:
        self._unfinished = []
        if nbytes == 0:
            return np.empty(0, np.uint8)
        allocation, offset = self._memory.find(int(address), nbytes)
        return allocation.read(offset, nbytes)

    def encode_tensor_map(self, spec: TensorMapSpec) -> bytes:
        encoded = tensor_map.encode(spec, self._limits.capability)
        self.tensor_maps.append(spec)
        return encoded

    def load(self, variant: Variant) -> SimulatedKernel:
        if variant not in self._kernels:
            ptx = compiler.load_ptx(variant, self.facts.architecture)
            self._kernels[variant] = self.load_ptx(ptx, variant.entry)
        return self._kernels[variant]

    def load_ptx(self, text: str, entry: str) -> SimulatedKernel:
        """Return an entry point of any PTX module, ready for `launch`."""
        program = load_program(text, entry)
        target = program.entry.target
        needed, own = int(re.sub(r"\D", "", target)), self._limits.capability
        if not {"a": needed == own, "f": own // 10 * 10 <= needed <= own}.get(target[-1], needed <= own):
            raise SimulationError("launch", f"PTX for {target} does not run on {self.facts.architecture}")
        variables = {
            name: self._filled(variable.initial, is_read_only=variable.space == "const")
            for name, variable in program.entry.variables.items()
            if variable.space in ("global", "const")
        }
        return SimulatedKernel(program, variables)

    def launch(
        self, kernel: SimulatedKernel, shape: LaunchShape, parameters: bytes, stream: Stream = None
    ) -> None:
        x, y, z = map(int, shape.grid)
        shape = LaunchShape(
            (x, y, z), int(shape.threads), int(shape.shared_bytes), int(shape.cluster), shape[-1]
        )
        if rule := self._broken_launch_rule(kernel, shape, len(parameters)):
            raise SimulationError(
                "launch", f"{kernel.program.entry.name} cannot be launched as {shape}: {rule}"
            )
        launch = Launch(
            kernel.program,
            shape,
            self._memory,
            self._filled(parameters, is_read_only=True),
            {name: allocation.address for name, allocation in kernel.variables.items()},
            self.facts.sm_count,
            self._ctas_per_sm(kernel.program, shape),
            self._random,
            self.waived,
        )
        earlier, self._unfinished = self._unfinished if shape.pdl else [], []
        launch.traffic.follow(earlier)
        launch.run()
        launch.traffic.forget_details()
        self._unfinished = [launch.traffic] if launch.holds_back_dependents else [*earlier, launch.traffic]
        self.launches.append(LaunchCounts(kernel.program.entry.name, tuple(sm.counts for sm in launch.sms)))

    def _filled(self, contents: bytes, is_read_only: bool) -> Allocation:
        allocation = self._memory.allocate(len(contents))
        allocation.write(0, np.frombuffer(contents, np.uint8))
        allocation.is_read_only = is_read_only
        return allocation

    def _ctas_per_sm(self, program: Program, shape: LaunchShape) -> int:
        limits, warps = self._limits, -(-shape.threads // WARP_SIZE)
        shared_bytes = program.entry.dynamic_shared_start + shape.shared_bytes
        by_threads = limits.threads_per_sm // (warps * WARP_SIZE)
        return min(limits.ctas_per_sm, by_threads, limits.shared_bytes_per_sm // shared_bytes)

    def _broken_launch_rule(
        self, kernel: SimulatedKernel, shape: LaunchShape, parameter_bytes: int
    ) -> str | None:
        entry = kernel.program.entry
        directives, declared_bytes = entry.directives, entry.ends["param"]
        max_threads = prod(directives.get("maxntid", (MAX_THREADS_PER_CTA,)))
        max_shared = self.facts.shared_bytes - (entry.dynamic_shared_start - RESERVED_SHARED_BYTES)
        max_cluster = min(MAX_PORTABLE_CLUSTER, self.facts.sm_count) if self._limits.capability >= 90 else 1
        required_threads = prod(directives.get("reqntid", (shape.threads,)))
        required_cluster = prod(directives.get("reqnctapercluster", (shape.cluster,)))
        rules = {
            f"the grid must be between (1, 1, 1) and {_MAX_GRID}": all(
                1 <= size <= limit for size, limit in zip(shape.grid, _MAX_GRID, strict=True)
            ),
            f"it takes 1 to {max_threads} threads": 1 <= shape.threads <= max_threads,
            f"it requires {required_threads} threads": shape.threads == required_threads,
            f"it has room for {max_shared} bytes of dynamic shared memory": 0
            <= shape.shared_bytes
            <= max_shared,
            f"a cluster has 1 to {max_cluster} CTAs here": 1 <= shape.cluster <= max_cluster,
            f"it requires clusters of {required_cluster}": shape.cluster == required_cluster,
            "the grid must be whole clusters": shape.grid[0] % max(shape.cluster, 1) == 0,
            "an early start needs sm_90 or later": not shape.pdl or self._limits.capability >= 90,
            f"it takes {declared_bytes} bytes of parameters, not {parameter_bytes}": parameter_bytes
            == declared_bytes,
            f"parameters are limited to {_MAX_PARAMETER_BYTES} bytes": parameter_bytes
            <= _MAX_PARAMETER_BYTES,
        }
        return next((rule for rule, holds in rules.items() if not holds), None)
