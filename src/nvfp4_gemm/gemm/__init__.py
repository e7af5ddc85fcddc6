"""The grouped GEMM in its three forms, their plans, and the product of a dense layer."""

from nvfp4_gemm.gemm.dense import linear, linear_scratch_bytes
from nvfp4_gemm.gemm.functional import FunctionalLinear
from nvfp4_gemm.gemm.functions import (
    Support,
    expert_gemm,
    grouped_gemm,
    masked_gemm,
    plan_expert_gemm,
    plan_grouped_gemm,
    plan_masked_gemm,
    supports,
)
from nvfp4_gemm.gemm.plan import Plan

__all__ = [
    "FunctionalLinear",
    "Plan",
    "Support",
    "expert_gemm",
    "grouped_gemm",
    "linear",
    "linear_scratch_bytes",
    "masked_gemm",
    "plan_expert_gemm",
    "plan_grouped_gemm",
    "plan_masked_gemm",
    "supports",
]
