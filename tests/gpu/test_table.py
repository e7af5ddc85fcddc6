"""The table of cases, on every kernel that the GPU runs."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cupy
import numpy as np
import pytest
from blackwell_rtx import stand_in
from operands import assert_equal

import nvfp4_gemm as nv
from nvfp4_gemm.checking import (
    Case,
    MismatchError,
    Way,
    edge_cases,
    large_cases,
    prove,
    run_case,
    small_simulator,
)
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.verdict import verify
from nvfp4_gemm.kernels.dispatch import forced_builds, refusal, runnable_kernels
from nvfp4_gemm.leaderboard import BENCHMARK_SHAPES, TEST_SHAPES, custom_kernel, generate_input
from nvfp4_gemm.planning.problem import Form


def cases_by_name(device):
    return {case.name: case for case in edge_cases(device.facts) + large_cases(device.facts)}


@pytest.mark.parametrize("name", list(cases_by_name(small_simulator("sm_90a"))))
def test_case(name, gpu, with_stand_in):
    """One test for all kernels and ways, because they share the reference."""
    case = cases_by_name(gpu)[name]
    kernels = runnable_kernels(gpu.facts, case.activation_type)
    assert kernels, f"no kernel takes {case.activation_type} activations"
    failures = []
    for way in case.ways:
        for kernel in kernels:
            try:
                run_case(case, way, kernel, gpu)
            except MismatchError as error:
                failures.append(str(error))
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("name", BENCHMARK_SHAPES)
def test_200_runs_give_the_same_bits(name, is_prepared, kernel, gpu):
    # Sums that round, kept in float32, show any change in the order of additions.
    case = replace(cases_by_name(gpu)[f"benchmark {name}"], values="full range", out_type="float32")
    call = PlacedCall(case, Way(Form.OFFSETS, is_prepared), gpu)
    plan, (output,) = call.plan(kernel=kernel), call.outputs
    plan.run()
    first = output.read_memory()
    assert output.elements(first)[: sum(case.m)].std() > 0
    address = output.array.address - output.start
    for run in range(1, 200):
        cupy.cuda.runtime.memset(address, 0xFF, first.nbytes)
        plan.run()
        assert (output.read_memory().view("u4") == first.view("u4")).all(), f"run {run} differs"


@pytest.mark.parametrize("m", [(150, 33, 1, 250), (16, 0, 21, 5), (2, 13)], ids=str)
@pytest.mark.parametrize("dtype", ["nvfp4", "float16", "bfloat16"])
def test_a_kernels_builds_give_the_same_bits(dtype, m, kernel, gpu):
    """The token counts choose between them, and a row's bits may not depend on those."""
    if reason := refusal(kernel, gpu.facts, dtype):
        pytest.skip(reason)
    case = Case("", m, 520, 7248, "full range", activation_type=dtype, out_type="float32")
    results = []
    for way in Way(Form.OFFSETS, True), Way(Form.LISTED, True), Way(Form.LISTED, False):
        call = PlacedCall(case, way, gpu)
        for build in forced_builds(kernel):
            call.poison()
            call.run(kernel=build)
            verify(call)
            results.append(np.concatenate(call.results()))
    for other in results[1:]:
        assert_equal(other, results[0])


def test_the_simulator_gives_the_bits_of_the_gpu(kernel, gpu):
    if kernel == stand_in.KERNEL.name:
        pytest.skip("the stand-in for one MMA is a hundred instructions, which take too long to simulate")
    shapes = TEST_SHAPES[0]
    simulator = nv.Simulator(gpu.facts.architecture, sm_count=6)
    simulated = custom_kernel(generate_input(*shapes, on_gpu=False), kernel=kernel, device=simulator)
    real = custom_kernel(generate_input(*shapes), kernel=kernel)
    for found, expected in zip(real, simulated, strict=True):
        assert_equal(found[..., 0].get(), expected[..., 0])


def test_prove(kernel, gpu):
    prove(kernel, gpu)


@pytest.mark.parametrize("form", list(Form), ids=lambda form: form.name.lower())
def test_one_shot_calls_back_to_back(form, kernel, gpu):
    """They reuse each other's scratch while their launches overlap."""
    names = ("tiles by cost", "ragged groups", "more groups than the parameters hold", "misaligned arrays")
    cases = cases_by_name(gpu)
    calls = [PlacedCall(cases[name], Way(form, False), gpu) for name in names * 2]
    for call in calls * 5:
        call.run(kernel=kernel)
    for call in calls:
        verify(call)


def test_a_second_process_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("NVFP4_GEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("NVFP4_GEMM_CUBIN_DIR", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(Path(nv.__file__).parent.parent), prepend=os.pathsep)
    script = """
import numpy as np, nvfp4_gemm as nv
from nvfp4_gemm.compiler import loading
compiled, compile_with_nvrtc = [], loading.compile_with_nvrtc
loading.compile_with_nvrtc = lambda unit: compiled.append(unit) or compile_with_nvrtc(unit)
ones = nv.NVFP4Tensor(np.full((8, 64), 0x22, np.uint8), np.full((8, 8), 0x38, np.uint8), scale_layout="rows")
assert (nv.grouped_gemm([ones], [ones])[0] == 128).all()
print(len(compiled))
"""
    first, second = (int(subprocess.check_output([sys.executable, "-c", script], timeout=120)) for _ in "12")
    assert first > 0
    assert second == 0
