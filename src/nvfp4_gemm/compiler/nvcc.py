"""Compilation with a CUDA toolkit's nvcc, which only the build tool offers."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from nvfp4_gemm.compiler.binary import Binary, CompileError, parse_resources
from nvfp4_gemm.compiler.unit import Unit


class Nvcc:
    """One nvcc executable, given by its path or by a name on PATH."""

    def __init__(self, executable: str = "nvcc") -> None:
        found = shutil.which(executable)
        if found is None:
            raise ValueError(
                f"nvcc={executable!r} is not an executable. Give the path of a CUDA toolkit's nvcc, "
                "or build with NVRTC, which needs no toolkit."
            )
        self._path = Path(found).absolute()
        match = re.search(r"\bV(\d+\.\d+\.\d+)", self._run(["--version"], "report its version"))
        if match is None:
            raise ValueError(
                f"nvcc={executable!r} reports no CUDA version. Give the path of a CUDA toolkit's nvcc."
            )
        self.version = match[1]

    def compile(self, unit: Unit) -> Binary:
        """Compile to PTX, then assemble that very PTX."""
        unit.require_compiler("nvcc", self.version, "Use a newer toolkit, or build with NVRTC.")
        # Relative names in a scratch folder keep machine paths out of the PTX.
        with tempfile.TemporaryDirectory(prefix="nvfp4-gemm-") as scratch:
            folder = Path(scratch)
            for name, text in {unit.variant.source: unit.source, **unit.headers}.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text, encoding="utf-8")
            steps = (
                ["--ptx", "-I.", unit.variant.source, "-o", "kernel.ptx"],
                ["--cubin", "kernel.ptx", "-o", "kernel.cubin"],
            )
            log = "".join(self._run([*unit.options, *step], f"compile {unit}", folder) for step in steps)
            return Binary(
                (folder / "kernel.ptx").read_text(encoding="utf-8"),
                (folder / "kernel.cubin").read_bytes(),
                parse_resources(log, unit.variant.entry),
                log,
            )

    def _run(self, arguments: list[str], purpose: str, folder: Path | None = None) -> str:
        result = subprocess.run(
            [self._path, *arguments], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        output = result.stdout.decode(errors="replace")
        if result.returncode:
            raise CompileError(f"{self._path} could not {purpose}:", output)
        return output
