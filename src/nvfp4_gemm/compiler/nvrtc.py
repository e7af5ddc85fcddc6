"""Compilation with NVRTC.

cuda.bindings finds the library through cuda.pathfinder, which takes one that the process has already
loaded, then the PyPI wheel, and only then a toolkit. Both are imported on first use, so loading
prebuilt cubins never touches NVRTC.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from nvfp4_gemm.compiler.binary import Binary, CompileError, parse_resources
from nvfp4_gemm.compiler.unit import Unit, release

_WHEEL = "nvidia-cuda-nvrtc"
_INSTALL = f"Run: pip install --upgrade '{_WHEEL}>=13.0.88,<14'"

# From this release on NVRTC has a cache of its own. It starts the driver, and a hit skips ptxas's report.
_FIRST_RELEASE_WITH_CACHE = (12, 9)


@functools.cache
def nvrtc_library() -> Path:
    """Load NVRTC and return the file that it came from."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return Path(load_nvidia_dynamic_lib("nvrtc").abs_path).resolve()
    except DynamicLibNotFoundError as error:
        raise CompileError(f"NVRTC was not found. {_INSTALL}") from error


@functools.cache
def nvrtc_version() -> str:
    """Return the loaded NVRTC's full version, such as "13.0.88". Its API tells only the first two parts."""
    library = nvrtc_library()
    for wheel in metadata.distributions(name=_WHEEL):
        if any(Path(str(file.locate())).resolve() == library for file in wheel.files or ()):
            return wheel.version
    if match := re.search(r"\.so\.(\d+\.\d+\.\d+)$", library.name):
        return match[1]
    return _version_in_ptx()


def compile_with_nvrtc(unit: Unit) -> Binary:
    """Compile to PTX and cubin in one call, so that the one is the source of the other."""
    version = nvrtc_version()
    unit.require_compiler("NVRTC", version, _INSTALL)
    # Headers come from memory alone: one found on disk would escape the fingerprint.
    options = [*unit.options, "--no-source-include"]
    if release(version) >= _FIRST_RELEASE_WITH_CACHE:
        options.append("--no-cache")
    with _compiled(str(unit), unit.variant.source, unit.source, unit.headers, options) as program:
        log = _text(program, "ProgramLog")
        resources = parse_resources(log, unit.variant.entry)
        return Binary(_text(program, "PTX"), _output(program, "CUBIN"), resources, log)


def _version_in_ptx() -> str:
    with _compiled("an empty program", "empty.cu", "", {}, []) as program:
        ptx = _text(program, "PTX")
    match = re.search(r"\bV(\d+\.\d+\.\d+)", ptx)
    if match is None:
        raise CompileError(f"The version of {nvrtc_library()} cannot be told from its PTX. {_INSTALL}", ptx)
    return match[1]


@contextmanager
def _compiled(
    description: str, file_name: str, source: str, headers: dict[str, str], options: list[str]
) -> Iterator[Any]:
    from cuda.bindings import nvrtc

    texts = [text.encode() for text in headers.values()]
    names = [name.encode() for name in headers]
    (program,) = _call("nvrtcCreateProgram", source.encode(), file_name.encode(), len(names), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(
                f"NVRTC could not compile {description} ({status.name}):", _text(program, "ProgramLog")
            )
        yield program
    finally:
        _call("nvrtcDestroyProgram", program)


def _call(function: str, *arguments: object) -> list[Any]:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, function)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"{function} failed with {status.name}.")
    return results


def _output(program: Any, kind: str) -> bytes:
    (size,) = _call(f"nvrtcGet{kind}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{kind}", program, buffer)
    return bytes(buffer)


def _text(program: Any, kind: str) -> str:
    return _output(program, kind).rstrip(b"\0").decode(errors="replace")
