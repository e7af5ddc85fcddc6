"""No CTA waits for one that cannot start, as when another kernel holds most of the SMs."""

from dataclasses import replace

import pytest

import nvfp4_gemm as nv
from nvfp4_gemm.checking import Case, Way, run_case, small_simulator
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.verdict import verify
from nvfp4_gemm.execution import plan_cache
from nvfp4_gemm.kernels.hopper import wide as hopper
from nvfp4_gemm.planning.problem import Form
from nvfp4_gemm.simulator.machine import launch

pytestmark = pytest.mark.slow


class Crowded(nv.Simulator):
    """Plans for all of its SMs, and runs on two."""

    def launch(self, kernel, shape, parameters, stream=None):
        whole, self.facts = self.facts, replace(self.facts, sm_count=2)
        super().launch(kernel, shape, parameters, stream)
        self.facts = whole


@pytest.mark.parametrize(
    ("seed", "case"),
    [(0, Case("short k", (9, 3, 17, 5), 24, 1296)), (1, Case("long k", (70, 40), 24, 2304))],
    ids=["short k", "long k"],
)
def test_hopper_decodes_and_multiplies_with_one_cluster_at_a_time(monkeypatch, seed, case):
    monkeypatch.setattr(hopper, "SPIN_LIMIT", 2)
    plan_cache.clear()
    device = Crowded("sm_90a", sm_count=6, seed=seed)
    call = PlacedCall(case, Way(Form.LISTED, False), device)
    plan = call.plan(kernel="hopper (wide build)")
    plan_cache.clear()
    for _ in range(2):  # the counters must be back at zero
        call.poison()
        plan.run()
        verify(call)
    assert device.launches[-1].total("ctas") == 6


@pytest.mark.parametrize(
    "case",
    [
        Case("a first tile that takes sums", (64, 256, 128), 256, 512),
        Case("first tiles with no k fill the queue", (1, 130, 130), (1536, 256, 256), (0, 1024, 1024)),
    ],
    ids=lambda case: case.name,
)
def test_no_wait_has_to_time_out_while_every_cta_is_resident(monkeypatch, case):
    """A timeout would hide a circle of waits, at the cost of microseconds. Here it is a deadlock."""
    monkeypatch.setattr(launch, "_POLL_RETRIES", 0)
    form = Form.LISTED if isinstance(case.k, tuple) else Form.OFFSETS
    run_case(case, Way(form, True), "hopper", small_simulator("sm_90a"))
