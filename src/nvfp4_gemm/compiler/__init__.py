"""Turns kernel sources into cubins, and keeps them. Nothing here needs a GPU or a driver."""

from nvfp4_gemm.compiler.binary import Binary, CompileError, Resources
from nvfp4_gemm.compiler.cache import cache_folder
from nvfp4_gemm.compiler.loading import compile_variant, load_binary, load_ptx, prebuilt_folder, use_prebuilt
from nvfp4_gemm.compiler.manifest import PrebuiltError
from nvfp4_gemm.compiler.nvrtc import nvrtc_version

__all__ = [
    "Binary",
    "CompileError",
    "PrebuiltError",
    "Resources",
    "cache_folder",
    "compile_variant",
    "load_binary",
    "load_ptx",
    "nvrtc_version",
    "prebuilt_folder",
    "use_prebuilt",
]
