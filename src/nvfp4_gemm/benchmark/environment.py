"""The hardware and the software that a result belongs to."""

import platform
from dataclasses import asdict
from importlib import metadata
from typing import Any

import cupy
import ml_dtypes
import numpy as np

from nvfp4_gemm.compiler import CompileError, nvrtc_version
from nvfp4_gemm.runtime.device import DeviceFacts
from nvfp4_gemm.runtime.driver import driver_version, why_no_gpu


def installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(run from source, not installed)"


def versions() -> dict[str, str]:
    try:
        nvrtc = nvrtc_version()
    except CompileError as error:
        nvrtc = f"none. {error}"
    found = {
        "nvfp4-gemm": installed_version("nvfp4-gemm"),
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "ml_dtypes": ml_dtypes.__version__,
        "CuPy": cupy.__version__,
        "cuda-bindings": installed_version("cuda-bindings"),
        "NVRTC": nvrtc,
    }
    if why_no_gpu() is None:
        found["CUDA driver"] = ".".join(map(str, driver_version()))
    return found


def hardware(facts: DeviceFacts) -> dict[str, Any]:
    return asdict(facts) | {"host": platform.platform()}
