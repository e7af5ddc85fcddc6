"""Grouped NVFP4 GEMM for Mixture-of-Experts models.

The names in `__all__` are the public API, with those in the `__all__` of `leaderboard` and `reference`.
Every other module is private.
"""

from nvfp4_gemm import leaderboard, reference
from nvfp4_gemm.checkpoint import Checkpoint, CheckpointError, load_moe, open_checkpoint
from nvfp4_gemm.compiler import CompileError, PrebuiltError, use_prebuilt
from nvfp4_gemm.execution import first_use
from nvfp4_gemm.execution.first_use import SelfCheckError
from nvfp4_gemm.gemm import (
    FunctionalLinear,
    Support,
    expert_gemm,
    grouped_gemm,
    linear,
    linear_scratch_bytes,
    masked_gemm,
    plan_expert_gemm,
    plan_grouped_gemm,
    plan_masked_gemm,
    supports,
)
from nvfp4_gemm.gemm.plan import Plan
from nvfp4_gemm.moe import Activation, FunctionalMoE, MoE, route
from nvfp4_gemm.planning.launch_plan import FirstUseCheck
from nvfp4_gemm.quantization import dequantize, quantize
from nvfp4_gemm.runtime.device import Device
from nvfp4_gemm.runtime.driver import CudaError, NoGpuError
from nvfp4_gemm.simulator import SimulationError, Simulator
from nvfp4_gemm.tensor import NVFP4Tensor, PreparedWeights

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "Checkpoint",
    "CheckpointError",
    "CompileError",
    "CudaError",
    "FunctionalLinear",
    "FunctionalMoE",
    "MoE",
    "NVFP4Tensor",
    "NoGpuError",
    "Plan",
    "PrebuiltError",
    "PreparedWeights",
    "SelfCheckError",
    "SimulationError",
    "Simulator",
    "Support",
    "dequantize",
    "expert_gemm",
    "grouped_gemm",
    "leaderboard",
    "linear",
    "linear_scratch_bytes",
    "load_moe",
    "masked_gemm",
    "open_checkpoint",
    "plan_expert_gemm",
    "plan_grouped_gemm",
    "plan_masked_gemm",
    "quantize",
    "reference",
    "route",
    "supports",
    "use_prebuilt",
]


def _first_use_fault(check: FirstUseCheck, device: Device) -> str | None:
    from nvfp4_gemm import checking  # only an untested GPU pays for importing the table of cases

    return checking.first_use_fault(check, device)


first_use.find_fault = _first_use_fault


def __dir__() -> list[str]:
    """Keep the private modules out of completion."""
    return [*__all__, "__version__"]
