"""Compilation with NVRTC 13, whichever other NVRTC the process uses.

cuda.bindings takes any NVRTC that is already loaded, and some builds of torch load 12.8. So the library is
opened here by its path, and its symbols are kept private. That happens only when it is first needed.
"""

import ctypes
import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import metadata
from pathlib import Path

from nvfp4_gemm.compiler.architectures import ARCHITECTURES, compiler_target
from nvfp4_gemm.compiler.binary import Binary, CompileError, parse_resources
from nvfp4_gemm.compiler.unit import Unit

_WHEEL = "nvidia-cuda-nvrtc"
_LIBRARY = "libnvrtc.so.13"
_BUILTINS = "libnvrtc-builtins.so.13.*"
_INSTALL = f"Run: pip install --upgrade '{_WHEEL}>=13.0.88,<14'"

_OPTIONS = (
    "--no-source-include",  # a header found on disk would escape the fingerprint
    "--no-cache",  # NVRTC's own cache starts the driver, and a hit skips ptxas's report
)


@functools.cache
def nvrtc_version() -> str:
    """Return the full version, such as "13.0.88". NVRTC's API tells only the first two parts."""
    if wheel := _find_wheel():
        return wheel[1]
    with _compiled("an empty program", "empty.cu", "", {}, _OPTIONS) as program:
        ptx = _text(program, "PTX")
    if match := re.search(r"\bV(\d+\.\d+\.\d+)", ptx):
        return match[1]
    raise CompileError(f"The version of the toolkit's NVRTC cannot be told from its PTX. {_INSTALL}", ptx)


def why_nvrtc_cannot_target(architecture: str) -> str | None:
    """For an architecture that is missing from the table, say which compiler it needs if not this one."""
    target = compiler_target(architecture)
    if architecture in ARCHITECTURES or target in (targets := _targets()):
        return None
    return (
        f"NVRTC {nvrtc_version()} compiles for nothing after {targets[-1]}, and {architecture} needs an "
        f"NVRTC that has the target {target}. {_INSTALL}"
    )


def _targets() -> list[str]:
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    capabilities = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", capabilities)
    return [f"sm_{capability}" for capability in sorted(capabilities)]


def compile_with_nvrtc(unit: Unit) -> Binary:
    """Compile to PTX and cubin in one call, so that the one is the source of the other."""
    with _compiled_unit(unit, unit.options) as program:
        log = _text(program, "ProgramLog")
        resources = parse_resources(log, unit.variant.entry)
        return Binary(_text(program, "PTX"), _output(program, "CUBIN"), resources, log)


def compile_to_ptx(unit: Unit) -> str:
    """Return the same PTX in about half the time. For a virtual architecture, NVRTC does not run ptxas."""
    options = [option.replace("architecture=sm_", "architecture=compute_") for option in unit.options]
    with _compiled_unit(unit, options) as program:
        return _text(program, "PTX")


def _compiled_unit(unit: Unit, options: Sequence[str]) -> AbstractContextManager[ctypes.c_void_p]:
    unit.require_compiler("NVRTC", nvrtc_version(), _INSTALL)
    if reason := why_nvrtc_cannot_target(unit.architecture):
        raise CompileError(reason)
    return _compiled(str(unit), unit.variant.source, unit.source, unit.headers, [*options, *_OPTIONS])


def _find_wheel() -> tuple[str, str] | None:
    """Return the path and the version of the library that pip installed."""
    for wheel in metadata.distributions(name=_WHEEL):
        for file in wheel.files or ():
            if file.name == _LIBRARY and os.path.exists(path := str(file.locate())):
                return path, wheel.version
    return None


def _toolkit_paths() -> list[str]:
    """The bare name leaves the search to the system's loader."""
    roots = filter(None, map(os.environ.get, ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")))
    named = [f"{root}/{folder}/{_LIBRARY}" for root in roots for folder in ("lib64", "lib")]
    return [*named, _LIBRARY, f"/usr/local/cuda/lib64/{_LIBRARY}"]


@functools.cache
def _library() -> ctypes.CDLL:
    _let_others_keep_nvrtc_12()
    wheel, errors = _find_wheel(), []
    for path in [wheel[0]] if wheel else _toolkit_paths():
        try:
            return _open(path)
        except OSError as error:
            errors.append(str(error))
    raise CompileError(f"NVRTC 13 could not be loaded. {_INSTALL}", "\n".join(errors))


def _open(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path, ctypes.RTLD_LOCAL)
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    if path != _LIBRARY:
        # NVRTC opens its builtins by their bare name, and 13.0 does not look for them in its own folder.
        for builtins in Path(path).parent.glob(_BUILTINS):
            ctypes.CDLL(str(builtins), ctypes.RTLD_LOCAL)
    return library


def _let_others_keep_nvrtc_12() -> None:
    """CuPy asks cuda.pathfinder, which settles for good on the newest NVRTC loaded. So ask before ours is."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    with suppress(OSError):
        ctypes.CDLL("libnvrtc.so.12", os.RTLD_NOLOAD)
        load_nvidia_dynamic_lib("nvrtc")


@contextmanager
def _compiled(
    description: str, file_name: str, source: str, headers: dict[str, str], options: Sequence[str]
) -> Iterator[ctypes.c_void_p]:
    program = ctypes.c_void_p()
    included = len(headers), _strings(list(headers.values())), _strings(list(headers))
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), file_name.encode(), *included)
    try:
        if status := _library().nvrtcCompileProgram(program, len(options), _strings(options)):
            raise CompileError(
                f"NVRTC could not compile {description} ({_status_name(status)}):",
                _text(program, "ProgramLog"),
            )
        yield program
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise CompileError(f"{function} failed with {_status_name(status)}.")


def _status_name(status: int) -> str:
    return _library().nvrtcGetErrorString(status).decode()


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{kind}", program, buffer)
    return buffer.raw


def _text(program: ctypes.c_void_p, kind: str) -> str:
    return _output(program, kind).rstrip(b"\0").decode(errors="replace")
