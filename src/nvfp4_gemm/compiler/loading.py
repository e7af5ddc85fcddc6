"""Where a binary comes from: the prebuilt folder, then the cache, then NVRTC."""

import functools
import os
import warnings
from collections import defaultdict
from pathlib import Path

from nvfp4_gemm.compiler.architectures import TESTED_COMPILERS
from nvfp4_gemm.compiler.binary import Binary
from nvfp4_gemm.compiler.building import compiler_name
from nvfp4_gemm.compiler.cache import read_cached, read_cached_ptx, write_cached, write_cached_ptx
from nvfp4_gemm.compiler.manifest import build_command, read_manifest
from nvfp4_gemm.compiler.nvrtc import compile_to_ptx, compile_with_nvrtc, nvrtc_version
from nvfp4_gemm.compiler.prebuilt import read_prebuilt
from nvfp4_gemm.compiler.unit import KERNELS_FOLDER, read_unit
from nvfp4_gemm.compiler.variant import Variant

PREBUILT_VARIABLE = "NVFP4_GEMM_CUBIN_DIR"

_chosen_folder: Path | None = None
# By architecture. Kernels stay loaded when the folder changes, so their compilers go on counting.
_compilers_used: defaultdict[str, set[str]] = defaultdict(set)


def use_prebuilt(folder: str | os.PathLike[str] | None) -> None:
    """Take kernels from a folder that `nvfp4-gemm build` wrote. Kernels already loaded are kept.

    This overrides `NVFP4_GEMM_CUBIN_DIR`, and None hands the choice back to it. A folder without a valid
    manifest raises `PrebuiltError` at once; a stale or damaged binary raises it when it is first needed.
    A kernel that the folder does not list is compiled, with a warning.
    """
    global _chosen_folder
    _next_compilers.cache_clear()
    if folder is None:
        _chosen_folder = None
        return
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder={folder!r} must be a path or None. Give the --out of `nvfp4-gemm build`.")
    path = Path(folder).expanduser().absolute()
    read_manifest(path)
    _chosen_folder = path


def prebuilt_folder() -> Path | None:
    """Return the prebuilt folder in use, if there is one."""
    if _chosen_folder is not None:
        return _chosen_folder
    named = os.environ.get(PREBUILT_VARIABLE)
    return Path(named).expanduser() if named else None


def compile_variant(variant: Variant, architecture: str, *, kernels: Path = KERNELS_FOLDER) -> Binary:
    """Compile with NVRTC, whatever is cached or prebuilt. `kernels` is the root of sources and headers."""
    return compile_with_nvrtc(read_unit(variant, architecture, kernels))


def load_binary(variant: Variant, architecture: str, *, kernels: Path = KERNELS_FOLDER) -> Binary:
    """Return a variant's binary from the prebuilt folder or the cache, or else compile and cache it.

    Every call reads the sources again, so callers keep the result.
    """
    unit = read_unit(variant, architecture, kernels)
    if (folder := prebuilt_folder()) is not None:
        if (binary := read_prebuilt(folder, unit)) is not None:
            _next_compilers.cache_clear()  # the folder may have been rebuilt
            _compilers_used[architecture] |= _next_compilers(folder, architecture)
            return binary
        warnings.warn(
            f"The prebuilt folder {folder} has no {unit}, so it comes from NVRTC or the cache. "
            f"Add it with: {build_command(folder, architecture)}",
            RuntimeWarning,
            stacklevel=2,
        )
    version = nvrtc_version()
    if (binary := read_cached(unit, version)) is None:
        binary = compile_with_nvrtc(unit)
        write_cached(unit, version, binary)
    _compilers_used[architecture].add(compiler_name())
    return binary


def load_ptx(variant: Variant, architecture: str, *, kernels: Path = KERNELS_FOLDER) -> str:
    """Return the PTX of `load_binary`'s result, without assembling a cubin. The simulator needs no more."""
    if prebuilt_folder() is not None:
        return load_binary(variant, architecture, kernels=kernels).ptx
    unit, version = read_unit(variant, architecture, kernels), nvrtc_version()
    if (ptx := read_cached_ptx(unit, version)) is None:
        ptx = compile_to_ptx(unit)
        write_cached_ptx(unit, version, ptx)
    return ptx


def untested_compiler(architecture: str) -> str | None:
    """Name what builds the kernels in use, unless it has been tested on real GPUs of the architecture."""
    compilers = _compilers_used[architecture] | _next_compilers(prebuilt_folder(), architecture)
    return " and ".join(sorted(compilers.difference(TESTED_COMPILERS.get(architecture, ())))) or None


@functools.cache  # each new shape of call asks
def _next_compilers(folder: Path | None, architecture: str) -> frozenset[str]:
    """Name the compilers of the kernels that `load_binary` would return."""
    if folder is not None and (records := read_manifest(folder).get(architecture)):
        return frozenset(str(record.get("compiler", "an unknown compiler")) for record in records.values())
    return frozenset([compiler_name()])
