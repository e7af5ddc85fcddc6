"""A translation unit: everything that decides a kernel's code, except the compiler itself."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from nvfp4_gemm.compiler.architectures import ARCHITECTURES, compiler_target
from nvfp4_gemm.compiler.binary import CompileError
from nvfp4_gemm.compiler.variant import Variant

KERNELS_FOLDER = Path(__file__).resolve().parent.parent / "kernels"

# NVRTC and nvcc spell these alike. Fast math stays off: approximate division changes rounding.
OPTIONS = ("--std=c++17", "--ptxas-options=-v")

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    """Sources are read once and compiled from memory, so a fingerprint describes what was compiled."""

    variant: Variant
    architecture: str
    source: str
    headers: dict[str, str]  # by the name in the #include

    def __str__(self) -> str:
        return f"{self.variant.name} for {self.architecture}"

    @property
    def options(self) -> list[str]:
        defines = [f"-D{name}={value:d}" for name, value in self.variant.defines]
        return [f"--gpu-architecture={compiler_target(self.architecture)}", *OPTIONS, *defines]

    @property
    def fingerprint(self) -> str:
        """A hash that is the same on every machine and with either kind of line ending."""
        inputs = [self.variant.entry, self.options, self.source, self.headers]
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()

    def require_compiler(self, compiler: str, version: str, remedy: str) -> None:
        """Refuse a compiler that predates the architecture, before it fails less clearly."""
        if self.architecture not in ARCHITECTURES:
            return
        needed = ARCHITECTURES[self.architecture].first_cuda_release
        if release(version) < needed:
            raise CompileError(
                f"{compiler} {version} is too old for {self.architecture}, "
                f"which needs {needed[0]}.{needed[1]} or later. {remedy}"
            )


def release(version: str) -> tuple[int, int]:
    """Return (13, 0) for "13.0.88"."""
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def read_unit(variant: Variant, architecture: str, kernels: Path = KERNELS_FOLDER) -> Unit:
    """Read a variant's source and every header that it includes, directly or not."""
    if not isinstance(variant, Variant):
        raise TypeError(f"variant={variant!r} must be a Variant. Take one from kernels.builds.VARIANTS.")
    if architecture not in variant.architectures:
        raise ValueError(
            f"architecture={architecture!r} is not one that {variant.name} is written for. "
            f"Choose from {', '.join(variant.architectures)}."
        )
    if not (kernels / variant.source).is_file():
        raise CompileError(
            f"{variant.name}'s source {kernels / variant.source} is missing. Reinstall nvfp4-gemm."
        )
    source = (kernels / variant.source).read_text(encoding="utf-8-sig")
    headers: dict[str, str] = {}
    pending = _INCLUDE.findall(source)
    while pending:
        name = pending.pop()
        # A missing header may sit in a comment or a dead #if. Otherwise the compiler names its line.
        if name not in headers and (kernels / name).is_file():
            headers[name] = (kernels / name).read_text(encoding="utf-8-sig")
            pending += _INCLUDE.findall(headers[name])
    return Unit(variant, architecture, source, headers)
