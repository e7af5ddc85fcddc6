"""What a GEMM kernel declares about itself. kernels/dispatch.py chooses among kernels by this alone."""

from collections.abc import Callable
from enum import Flag, auto
from typing import NamedTuple

from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.planning.launch_plan import PlanBuilder
from nvfp4_gemm.planning.problem import Problem
from nvfp4_gemm.runtime.device import DeviceFacts


class Formats(NamedTuple):
    """The number formats of a GEMM's two operands."""

    activations: str
    weights: str = "nvfp4"

    def __str__(self) -> str:
        return f"{self.activations} by {self.weights}".replace("nvfp4", "NVFP4")


W4A4 = (Formats("nvfp4"),)
W4A16 = (Formats("float16"), Formats("bfloat16"))


class Fusion(Flag):
    """The work of a MoE layer's passes that a GEMM can take on."""

    NONE = 0
    AMAX = auto()  # it fills in `FusedActivation.amax`
    GATHER = auto()  # it takes `Problem.source_rows`
    SORT = auto()  # it takes the `Problem.unsorted` that it was asked about, and the next GEMM does the sum


def always(problem: Problem, facts: DeviceFacts) -> bool:
    return True


class GemmKernel(NamedTuple):
    name: str  # what `kernel=` takes
    architectures: tuple[str, ...]
    gpus: str  # well-known GPUs of those architectures, for messages
    variants: tuple[Variant, ...]  # the builds that belong to it
    formats: tuple[Formats, ...]
    # The `Quantized.layout` in which it wants prepared weights. It must also read the two standard layouts.
    prepared_layout: str
    # Adds the launches for a valid problem that has outputs and no empty group.
    plan: Callable[[Problem, DeviceFacts, PlanBuilder], None]
    # Those of `formats` that its tensor cores multiply as they are. It dequantizes the others first.
    native_formats: tuple[Formats, ...] = ()
    precisions: tuple[str, ...] = ("exact",)
    cluster: int = 1  # the SMs that share a tile
    # Whether it should be the default for a problem, rather than the next kernel that can run it.
    suits: Callable[[Problem, DeviceFacts], bool] = always
    fusions: Callable[[Problem, DeviceFacts], Fusion] = lambda problem, facts: Fusion.NONE
    # If `plan` chooses between builds: a copy of the kernel that takes each one wherever it can,
    # so that small checks reach them all.
    forced_builds: tuple["GemmKernel", ...] = ()

    def refusal(self, facts: DeviceFacts, activation_type: str, precision: str = "exact") -> str | None:
        """Say why it cannot run on a device with activations of a type, or return None if it can."""
        if facts.architecture not in self.architectures:
            needed = " or ".join(self.architectures)
            return f"it needs {needed} ({self.gpus}), and {facts.name} is {facts.architecture}"
        if Formats(activation_type) not in self.formats:
            taken = " or ".join(map(str, self.formats))
            return f"it multiplies {taken}, and the activations are {activation_type}"
        if precision not in self.precisions:
            return f"it has no build for precision={precision!r}"
        if precision == "fp8" and activation_type == "nvfp4":
            return "precision='fp8' takes float16 or bfloat16 activations, and these are NVFP4"
        if facts.sm_count < self.cluster:
            return f"it runs on clusters of {self.cluster} SMs, and {facts.name} has {facts.sm_count}"
        return None

    def is_native(self, activation_type: str) -> bool:
        return Formats(activation_type) in self.native_formats
