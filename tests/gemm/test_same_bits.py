"""A row's bits depend on its own values and the weights alone. Every sum here rounds, so order shows."""

from dataclasses import replace

import numpy as np
import pytest
from gemm.devices import simulator_for
from operands import assert_equal

import nvfp4_gemm as nv
from nvfp4_gemm.checking import Case, Way
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.verdict import verify
from nvfp4_gemm.execution import plan_cache
from nvfp4_gemm.kernels.dispatch import forced_builds
from nvfp4_gemm.kernels.hopper import wide as hopper
from nvfp4_gemm.planning.problem import Form

# Four tiles for three pairs of SMs, so that stream-K splits some.
CASE = Case("same bits", (9, 3, 17, 5), 24, 1296, "full range", out_type="float32", factors="device")
RAW = Way(Form.LISTED, False)


def results(kernel, device, way=RAW, case=CASE):
    call = PlacedCall(case, way, device)
    call.run(kernel=kernel)
    verify(call)
    return np.concatenate(call.results())


_usual_results = {}


@pytest.fixture
def usual(kernel):
    if kernel not in _usual_results:
        _usual_results[kernel] = results(kernel, simulator_for(kernel))
    return _usual_results[kernel]


@pytest.mark.slow
def test_these_sums_round(usual, device):
    exact = np.concatenate([product.exact_result for product in PlacedCall(CASE, RAW, device).products])
    assert (usual != exact).mean() > 0.25


@pytest.mark.slow
def test_prepared_weights_and_another_form(usual, kernel, device):
    assert_equal(results(kernel, device, Way(Form.OFFSETS, True)), usual)


@pytest.mark.slow
@pytest.mark.parametrize("activation_type", ["nvfp4", "bfloat16"])
def test_all_builds_of_hopper(activation_type):
    """The token counts choose between them."""
    case, way = replace(CASE, activation_type=activation_type), Way(Form.OFFSETS, True)
    wide, *others = (results(build, simulator_for("hopper"), way, case) for build in forced_builds("hopper"))
    assert len(others) == 3
    for other in others:
        assert_equal(other, wide)


@pytest.mark.slow
def test_another_sm_count_and_seed(usual, kernel, device):
    assert_equal(results(kernel, nv.Simulator(device.facts.architecture, sm_count=2, seed=1)), usual)


@pytest.mark.slow
def test_a_row_alone(usual, kernel, device):
    call = PlacedCall(CASE, RAW, device)
    last = call.products[-1]
    a = nv.NVFP4Tensor(
        last.a.data[-1:], last.a.scales[-1:], last.factors.activation_global, scale_layout="rows"
    )
    b = nv.NVFP4Tensor(*last.b, last.factors.weight_global, scale_layout="rows")
    keywords = {"alpha": last.factors.alpha, "out_dtype": "float32", "kernel": kernel, "device": device}
    assert_equal(nv.grouped_gemm([a], [b], **keywords)[0], usual[-1:])


@pytest.fixture
def no_spinning(monkeypatch):
    def lose_it():
        monkeypatch.setattr(hopper, "SPIN_LIMIT", 0)
        plan_cache.clear()

    yield lose_it
    plan_cache.clear()


@pytest.mark.slow
def test_stream_k_fixups_that_are_abandoned(no_spinning):
    patient, impatient = simulator_for("hopper"), simulator_for("hopper")
    expected = results("hopper (wide build)", patient)
    no_spinning()
    call = PlacedCall(CASE, RAW, impatient)
    plan = call.plan(kernel="hopper (wide build)")
    for _ in range(2):  # the counters must be back at zero
        call.poison()
        plan.run()
        assert_equal(np.concatenate(call.results()), expected)
    assert impatient.launches[-1].total("mmas") > patient.launches[-1].total("mmas"), "no work was done twice"
