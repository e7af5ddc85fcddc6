import pytest

import nvfp4_gemm as nv
from nvfp4_gemm.runtime.cuda import cuda_device
from nvfp4_gemm.runtime.driver import why_no_gpu


@pytest.fixture
def gpu():
    if reason := why_no_gpu():
        pytest.skip(f"needs a GPU: {reason}")
    return cuda_device()


@pytest.fixture(params=["simulator", "gpu"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else nv.Simulator("sm_80", sm_count=4)
