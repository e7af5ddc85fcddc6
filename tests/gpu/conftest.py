"""Every test here needs a GPU. None runs a CuPy kernel, as those need a CUDA toolkit."""

import cupy
import pytest

from nvfp4_gemm.planning.kernels import KERNELS, refusal
from nvfp4_gemm.runtime.cuda import cuda_device
from nvfp4_gemm.runtime.driver import why_no_gpu


@pytest.fixture(autouse=True)
def gpu():
    if reason := why_no_gpu():
        pytest.skip(f"needs a GPU: {reason}")
    yield cuda_device()
    # A fault is then reported by the test that caused it.
    cupy.cuda.runtime.deviceSynchronize()
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture(params=list(KERNELS))
def kernel(request, gpu):
    if reason := refusal(request.param, gpu.facts, "nvfp4"):
        pytest.skip(f"{request.param} cannot run: {reason}")
    return request.param
