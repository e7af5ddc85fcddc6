"""`precision="fp8"` in the simulator: its cases, its bits, and what it refuses.

To save time a case runs in one way. `nvfp4-gemm check --simulate sm_90a --match fp8:` runs them all.
"""

from dataclasses import replace

import numpy as np
import pytest
from moe.layers import assert_right, random_inputs, random_weights
from operands import assert_equal, filled, nans

import nvfp4_gemm as nv
from nvfp4_gemm.checking import (
    Case,
    LayerCase,
    MismatchError,
    Way,
    checks_of,
    first_use_fault,
    fp8_cases,
    layer_cases,
    run_case,
    small_simulator,
)
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.layer_case import FP8_LAYER_WAYS
from nvfp4_gemm.checking.layer_runner import run_layer_case
from nvfp4_gemm.checking.products import products_of
from nvfp4_gemm.checking.verdict import verify
from nvfp4_gemm.cli import main
from nvfp4_gemm.execution import plan_cache
from nvfp4_gemm.gemm import plan as plans
from nvfp4_gemm.kernels.dispatch import forced_builds
from nvfp4_gemm.planning.problem import Form

FP8 = {"precision": "fp8"}
FACTS = small_simulator("sm_90a").facts
CASES = {case.name.removeprefix("fp8: "): case for case in fp8_cases(FACTS)}
LAYERS = {case.name.removeprefix("layer: "): case for case in layer_cases()}
SLOW_CASES = (
    "ragged groups",
    "every tail of K",
    "K of zero beside others",
    "K past every ring of stages",
    "no groups",
    "no tokens",
    "factors, bfloat16",
    "misaligned arrays",
    "transposed arrays, 16-bit",
    "sizes out of range",
    "every weight",
    "NaN scales",
    "every activation, bfloat16",
    "special rows, float16",
    "special rows, scaled, bfloat16",
    "long special rows, float16",
)
SLOW_LAYERS = ("special rows", "no gate, weight on input", "one token", "experts held elsewhere", "SiTU")

# In FP8 the weight is 8 x E4M3(1.5 x 1.875 / 8) = 2.75, and the activation is 1.125.
X, W = np.full((2, 16), 1.0938, np.float16), filled(8, 16, codes=0x33, scale=0x3F)
EXACT, ROUNDED = 16 * 1.09375 * 2.8125, 16 * 1.125 * 2.75


def test_special_rows_on_every_build(device):
    run_case(replace(CASES["special rows, bfloat16"], n=24), Way(Form.OFFSETS, True), "hopper", device)


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW_CASES)
def test_case(name):
    case, turn = CASES[name], SLOW_CASES.index(name)
    is_listed = case.in_form(Form.OFFSETS) != case
    way = case.telling_way or case.ways[turn % (2 if is_listed else len(case.ways))]
    run_case(case, way, "hopper", small_simulator("sm_90a", case, seed=turn))


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW_LAYERS)
def test_layer_case(name, device):
    run_layer_case(LAYERS[name], FP8_LAYER_WAYS[1 - SLOW_LAYERS.index(name) % 2], "hopper", device)


@pytest.mark.slow
def test_the_command_runs_the_cases_where_there_is_fp8(capsys):
    arguments = "check", "--match", "fp8: one token and one row", "--simulate"
    assert main([*arguments, "sm_90a"]) == 0
    output = capsys.readouterr().out
    assert "portable  does not apply" in output and output.endswith("1 passed, 0 failed.\n")
    assert main([*arguments, "sm_80"]) == 1


def test_only_hopper_is_given_the_cases():
    for case in CASES["ragged groups"], LAYERS["special rows"]:
        assert checks_of(case, "hopper", FACTS)
        assert not checks_of(case, "portable", FACTS)


@pytest.mark.slow
def test_the_sums_that_are_compared_bit_for_bit_lose_nothing():
    longest = [Case("", (40,), 264, k, activation_type="float16", **FP8) for k in (2048, 8192)]
    for case in *CASES.values(), *longest:
        if case.values == "codes" and not case.has_nan_scales:
            for product in products_of(replace(case, out_type="float32", factors=None, bias_type=None)):
                assert product.error_bound().max(initial=0) < 0.01, case.name


@pytest.mark.slow
def test_a_rows_bits_depend_on_no_build_form_or_other_row(device):
    case = Case("", (9, 3, 17, 5), 24, 784, "full range", "bfloat16", "float32", factors="device", **FP8)
    results = []
    # The narrow build has no FP8.
    ways = Way(Form.LISTED, False), Way(Form.OFFSETS, True)
    for way, build in zip(ways, forced_builds("hopper"), strict=False):
        call = PlacedCall(case, way, device)
        call.run(kernel=build)
        verify(call)
        results.append(np.concatenate(call.results()))
        assert_equal(results[-1], results[0])
    last = call.products[-1]
    assert (results[0][-5:] != last.exact_result).mean() > 0.9
    w = nv.NVFP4Tensor(*last.b, last.factors.weight_global, scale_layout="rows")
    alone = nv.linear(last.a.data[-1], w, alpha=last.factors.alpha, out_dtype="float32", device=device, **FP8)
    assert_equal(alone, results[0][-1])


def test_a_cached_plan_serves_only_its_precision(device, on_device):
    x, w = on_device(X), W.prepared(device=device)
    plan_cache.clear()
    for precision, expected in (("fp8", ROUNDED), ("exact", EXACT)) * 2:
        result = nv.linear(x, w, out_dtype="float32", batch_invariant=True, precision=precision)
        assert_equal(result, np.full((2, 8), expected, np.float32))


@pytest.mark.slow
def test_functional_layers(device):
    dense = nv.FunctionalLinear(W, device=device, **FP8)
    assert dense != nv.FunctionalLinear(W, device=device)
    packed = dense.pack(W, out=np.empty(dense.weight_bytes, np.uint8))
    assert (dense(packed, X, out=nans(2, 8)) == ROUNDED).all()
    assert dense.scratch_bytes(2) == nv.linear_scratch_bytes(X, W.prepared(device=device), **FP8) > 0


@pytest.mark.slow
def test_a_warm_layer_loads_nothing_more_and_fits_its_scratch(device, on_device):
    moe = nv.MoE(*random_weights(), device=device, **FP8)
    assert moe.precision == "fp8" and "precision='fp8'" in repr(moe)
    assert moe.functional != nv.MoE(*random_weights(), device=device).functional
    moe.warm_up("float16")
    loaded, scratch = set(device._kernels), on_device(np.empty(moe.scratch_bytes(70, 2), np.uint8))
    for tokens in 1, 70:
        inputs = random_inputs(tokens)
        assert_right(moe(*inputs, scratch=scratch), inputs, random_weights(), **FP8)
    assert set(device._kernels) == loaded


@pytest.mark.slow
def test_a_warm_dense_layer_has_both_passes(device):
    nv.FunctionalLinear(W, device=device, **FP8).warm_up("float16")
    assert {"fp8_quantize_few_rows", "fp8_quantize_rows"} <= {each.name for each in device._kernels}


def test_the_default_loads_nothing_for_fp8(device):
    nv.grouped_gemm([X], [W.prepared(device=device)], device=device)
    assert device._kernels and not [each.name for each in device._kernels if "fp8" in each.name]


@pytest.mark.slow
def test_the_first_use_check_is_fp8s_own_and_can_fail(device, monkeypatch):
    checks = []
    monkeypatch.setattr(plans, "check_on_first_use", lambda plan, *_: checks.extend(plan.checks))
    nv.plan_grouped_gemm([X], [W.prepared(device=device)], device=device, **FP8)
    (check,) = checks
    # A kernel that does not round passes all but the last of the check's cases.
    plan = PlacedCall.plan

    def exact_plan(call, **keywords):
        call.keywords["precision"] = "exact"
        return plan(call, **keywords)

    monkeypatch.setattr(PlacedCall, "plan", exact_plan)
    monkeypatch.setattr("nvfp4_gemm.checking.runner.PROOF", Case("small", (2,), 8, 16))
    assert "fails 'special rows'" in first_use_fault(
        check._replace(kernel=forced_builds("hopper")[0]), device
    )


@pytest.mark.slow
def test_a_layer_that_stays_exact_fails(device, monkeypatch):
    monkeypatch.setattr(
        "nvfp4_gemm.checking.layer_runner.MoE", lambda **given: nv.MoE(**given | {"precision": "exact"})
    )
    with pytest.raises(MismatchError, match="wrong elements"):
        run_layer_case(LAYERS["silu, gated"], FP8_LAYER_WAYS[0], "portable", device)


@pytest.mark.slow
def test_a_wide_layer_that_is_a_little_off_fails(device, monkeypatch):
    def scaled(down, **given):
        down = nv.NVFP4Tensor(down.data, down.scales, down.global_scale * 1.025, scale_layout="rows")
        return nv.MoE(down=down, **given)

    monkeypatch.setattr("nvfp4_gemm.checking.layer_runner.MoE", scaled)
    with pytest.raises(MismatchError, match=r"off by 2\.\d% in norm"):
        run_layer_case(LayerCase("wide", 1, 1, 1, 16, 2048, ids=((0,),)), FP8_LAYER_WAYS[0], "hopper", device)


STACK, SIZES = filled(1, 8, 16), np.int32([0, 2])
CALLS = {
    "grouped": lambda **keywords: nv.grouped_gemm([X], [W], **keywords),
    "grouped plan": lambda **keywords: nv.plan_grouped_gemm([X], [W], **keywords),
    "expert": lambda **keywords: nv.expert_gemm(X, STACK, SIZES, **keywords),
    "expert plan": lambda **keywords: nv.plan_expert_gemm(X, STACK, SIZES, **keywords),
    "masked": lambda **keywords: nv.masked_gemm(X[None], STACK, SIZES[1:], **keywords),
    "masked plan": lambda **keywords: nv.plan_masked_gemm(X[None], STACK, SIZES[1:], **keywords),
    "linear": lambda **keywords: nv.linear(X, W, **keywords),
    "linear's scratch": lambda **keywords: nv.linear_scratch_bytes(X, W, **keywords),
    "dense layer": lambda **keywords: nv.FunctionalLinear(W, **keywords),
    "layer": lambda **keywords: nv.MoE(*random_weights(), **keywords),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_refusals(call, device):
    with pytest.raises(ValueError, match="precision='FP8' must be 'exact' or 'fp8'"):
        call(device=device, precision="FP8")
    with pytest.raises(TypeError, match="precision=None must be"):
        call(device=device, precision=None)
    with pytest.raises(ValueError, match=r"kernel='portable' cannot .*precision='fp8'. Use hopper"):
        call(device=device, kernel="portable", **FP8)
    for architecture in "sm_89", "sm_100a":
        with pytest.raises(ValueError, match=rf"precision='fp8' .*sm_90a.* is {architecture}"):
            call(device=nv.Simulator(architecture), **FP8)
    assert not device.launches


def test_nvfp4_activations_are_refused(device):
    with pytest.raises(ValueError, match="takes float16 or bfloat16 activations"):
        nv.grouped_gemm([W], [W], device=device, **FP8)
    for name in "dense layer", "layer":
        with pytest.raises(ValueError, match="quantize_activations asks for NVFP4"):
            CALLS[name](quantize_activations=True, device=device, **FP8)
    assert nv.supports("hopper", X, W, device=device, **FP8)
    assert "NVFP4" in nv.supports("hopper", W, W, device=device, **FP8).reason
    assert "precision" in nv.supports("portable", X, W, device=device, **FP8).reason
