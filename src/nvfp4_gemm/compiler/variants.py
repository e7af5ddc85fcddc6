"""Every kernel that the library can build, and the architectures it is built for."""

from dataclasses import dataclass

ARCHITECTURES = (
    "sm_80",
    "sm_86",
    "sm_89",
    "sm_90a",
    "sm_100a",
    "sm_103a",
    "sm_110",
    "sm_120",
    "sm_121",
)


@dataclass(frozen=True)
class Variant:
    """One entry point of one source file under one set of macro definitions."""

    name: str
    source: str  # relative to the kernels folder
    entry: str
    architectures: tuple[str, ...] = ARCHITECTURES
    defines: tuple[tuple[str, int], ...] = ()


VARIANTS: tuple[Variant, ...] = ()
