"""`precision="fp8"` on a GPU that has it. test_layer_table.py runs the layer's cases."""

import itertools

import cupy
import numpy as np
import pytest
from moe.layers import BFLOAT16, assert_same_bits, random_inputs, random_weights
from operands import assert_equal

import nvfp4_gemm as nv
from nvfp4_gemm import reference
from nvfp4_gemm.checking import (
    Case,
    Way,
    checks_of,
    fp8_cases,
    large_fp8_cases,
    prove,
    prove_layer,
    small_simulator,
)
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.verdict import verify
from nvfp4_gemm.kernels.dispatch import forced_builds, refusal
from nvfp4_gemm.planning.problem import Form

FP8 = {"precision": "fp8"}


@pytest.fixture(autouse=True)
def has_fp8(gpu):
    if reason := refusal("hopper", gpu.facts, "float16", "fp8"):
        pytest.skip(reason)


def cases_by_name(device):
    return {case.name: case for case in fp8_cases(device.facts) + large_fp8_cases(device.facts)}


@pytest.mark.parametrize("name", list(cases_by_name(small_simulator("sm_90a"))))
def test_case(name, gpu):
    checks = checks_of(cases_by_name(gpu)[name], "hopper", gpu.facts)
    assert checks
    for check in checks.values():
        check(gpu)


def test_the_first_use_checks(gpu):
    prove("hopper", gpu, activation_type="float16", **FP8)
    prove_layer("hopper", gpu, dtype="bfloat16", **FP8)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_build_and_form_gives_the_same_bits(dtype, gpu):
    case = Case("", (150, 33, 1, 250), 520, 7248, "full range", dtype, "float32", **FP8)
    first = None
    for way in case.ways:
        call = PlacedCall(case, way, gpu)
        for build in forced_builds("hopper"):
            call.poison()
            call.run(kernel=build)
            if first is None:
                verify(call)
                first = np.concatenate(call.results())
            assert_equal(np.concatenate(call.results()), first)


def test_long_sums_are_as_close_as_the_docs_say_at_every_batch_size(gpu):
    """The worst-case bound is wide at this K."""
    random = np.random.default_rng(0)
    x = random.standard_normal((1500, 7168), np.float32).astype(BFLOAT16)
    w = nv.quantize(random.standard_normal((264, 7168), np.float32), scale_layout="rows")
    on_gpu, prepared = cupy.asarray(x), w.prepared()
    whole = nv.linear(on_gpu, prepared, out_dtype="float32", **FP8).get()
    truth = reference.gemm(x, reference.decode(w.data, w.scales), w.global_scale, **FP8)
    assert (np.linalg.norm(whole - truth, axis=1) < 3e-3 * np.linalg.norm(truth, axis=1)).all()
    for rows in 1, 7, 33, 100, 300:
        assert_equal(nv.linear(on_gpu[-rows:], prepared, out_dtype="float32", **FP8).get(), whole[-rows:])


@pytest.mark.parametrize("weight_on_input", [False, True])
def test_a_tokens_bits_do_not_depend_on_the_batch(weight_on_input, gpu):
    moe = nv.MoE(*random_weights(8, 528, 272), weight_on_input=weight_on_input, **FP8)
    inputs = [cupy.asarray(each) for each in random_inputs(2000, 4, 8, 528, BFLOAT16)]
    whole = moe(*inputs).get()
    for start, end in itertools.pairwise((0, 1, 8, 40, 300)):
        assert_same_bits(moe(*(each[start:end] for each in inputs)).get(), whole[start:end])


def test_the_simulators_short_sums_have_the_bits_of_the_gpus(gpu):
    case = Case("", (9, 20), 40, 784, "full range", "bfloat16", "float32", **FP8)
    calls = [PlacedCall(case, Way(Form.OFFSETS, True), each) for each in (gpu, small_simulator("sm_90a"))]
    for call in calls:
        call.run()
    assert_equal(*(np.concatenate(call.results()) for call in calls))
