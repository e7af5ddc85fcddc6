"""The table of layer cases, on every kernel that the GPU runs."""

import pytest

from nvfp4_gemm.checking import checks_of, large_layer_cases, layer_cases, prove_layer


@pytest.mark.parametrize("case", layer_cases() + large_layer_cases(), ids=lambda case: case.name)
def test_case(case, kernel, gpu):
    checks = checks_of(case, kernel, gpu.facts)
    assert checks or case.has_special_rows
    for check in checks.values():
        check(gpu)


def test_prove_layer(kernel, gpu):
    prove_layer(kernel, gpu, dtype="bfloat16", quantizes=True)
