"""What the adapters ask about a device when they choose between W4A4 and W4A16."""

from typing import Any

import numpy as np

import nvfp4_gemm as nv

_FP4_KERNELS = ("blackwell_1cta", "blackwell_rtx")


def multiplies_fp4(device: Any, kernel: str | None = None) -> bool:
    """Whether FP4 tensor cores would do the work. Without them, W4A4 costs accuracy and gains no speed."""
    block = nv.quantize(np.ones((1, 16), np.float32))
    is_allowed = kernel is None or str(kernel).startswith("blackwell")
    return is_allowed and any(nv.supports(name, block, block, device=device) for name in _FP4_KERNELS)
