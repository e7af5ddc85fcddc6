"""One table of cases, which every kernel must pass in every form, on a GPU or in the simulator."""

from nvfp4_gemm.checking.case import Case, Way
from nvfp4_gemm.checking.runner import prove, run_case, small_simulator
from nvfp4_gemm.checking.table import edge_cases, large_cases
from nvfp4_gemm.checking.verdict import MismatchError

__all__ = [
    "Case",
    "MismatchError",
    "Way",
    "edge_cases",
    "large_cases",
    "prove",
    "run_case",
    "small_simulator",
]
