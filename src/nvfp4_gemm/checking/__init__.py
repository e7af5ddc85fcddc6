"""Tables of GEMM and layer cases, which every kernel must pass in every way, on a GPU or in the simulator."""

from typing import Any

from nvfp4_gemm.checking.case import Case, Way
from nvfp4_gemm.checking.layer_case import LayerCase
from nvfp4_gemm.checking.layer_table import large_layer_cases, layer_cases
from nvfp4_gemm.checking.linear import linear_cases, prove_split_k, run_linear_case
from nvfp4_gemm.checking.runner import checks_of, prove, prove_layer, run_case, small_simulator
from nvfp4_gemm.checking.table import edge_cases, fp8_cases, large_cases, large_fp8_cases
from nvfp4_gemm.checking.verdict import MismatchError
from nvfp4_gemm.kernels.linear import SPLIT_K_BUILD
from nvfp4_gemm.planning.launch_plan import FirstUseCheck
from nvfp4_gemm.runtime.device import Device

__all__ = [
    "Case",
    "LayerCase",
    "MismatchError",
    "Way",
    "checks_of",
    "edge_cases",
    "first_use_fault",
    "fp8_cases",
    "large_cases",
    "large_fp8_cases",
    "large_layer_cases",
    "layer_cases",
    "linear_cases",
    "prove",
    "prove_layer",
    "run_case",
    "run_linear_case",
    "small_simulator",
]


def first_use_fault(check: FirstUseCheck, device: Device) -> str | None:
    """Run a first-use check, and return what was wrong, if anything."""
    options: dict[str, Any] = dict(check.options)
    try:
        if check.kernel == SPLIT_K_BUILD:
            prove_split_k(device, **options)
        else:
            (prove_layer if check.is_layer else prove)(check.kernel, device, **options)
    except MismatchError as error:
        return str(error)
    return None
