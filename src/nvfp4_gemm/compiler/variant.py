"""What a kernel build is."""

from dataclasses import dataclass

from nvfp4_gemm.compiler.architectures import EVERY_ARCHITECTURE


@dataclass(frozen=True)
class Variant:
    """One entry point of one source file under one set of macro definitions."""

    name: str
    source: str  # relative to the kernels folder
    entry: str
    architectures: tuple[str, ...] = EVERY_ARCHITECTURE
    defines: tuple[tuple[str, int], ...] = ()
    shared_bytes: int = 0  # the most dynamic shared memory of a launch
    runs_beside_gemm: bool = False  # it is still on the SMs when a GEMM kernel starts

    def __hash__(self) -> int:
        return hash(self.name)  # every call looks its kernels up

    def constant(self, name: str) -> int:
        """Return a macro's value, so that the host and the kernel share one definition of it."""
        return dict(self.defines)[name]


# Tables up to this size travel in the kernel's parameters, which then stay under 4 KiB.
TABLE_BYTES = 3840
