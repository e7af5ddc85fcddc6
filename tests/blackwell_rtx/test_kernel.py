"""What is particular to `blackwell_rtx`. The tables of cases in tests/gemm run it too."""

import re
import subprocess
import sys

import numpy as np
import pytest
from blackwell_rtx import stand_in
from operands import assert_equal, product, random_tensor

import nvfp4_gemm as nv
from nvfp4_gemm.checking import Case, Way, run_case
from nvfp4_gemm.compiler import load_ptx
from nvfp4_gemm.execution import first_use
from nvfp4_gemm.kernels.dispatch import default_kernels
from nvfp4_gemm.planning.problem import Form

KERNEL = "blackwell_rtx"


def recording(device):
    """Return a list that gains the name of each build that the device loads."""
    names, load = [], device.load
    device.load = lambda variant: names.append(variant.name) or load(variant)
    return names


@pytest.mark.slow
def test_one_prepared_copy_serves_it_and_the_prepared_build_of_portable():
    device = nv.Simulator("sm_120", sm_count=1)
    a, b = random_tensor(5, 80), random_tensor(24, 80)
    weights, builds = b.prepared(device=device), recording(device)
    for activations in (a, nv.dequantize(a, dtype="float16")):
        plan = nv.plan_grouped_gemm([activations], [weights], device=device)
        assert plan.staged == ()
        assert_equal(plan.run()[0], product(a, b))
    assert builds == ["blackwell_rtx_prepared", "portable_prepared_float16"]


@pytest.mark.parametrize("architecture", ["sm_120", pytest.param("sm_121", marks=pytest.mark.slow)])
def test_a_w4a4_layer_runs_on_it_with_no_pass_for_the_scales(architecture):
    device = nv.Simulator(architecture, sm_count=1)
    weights = nv.quantize(np.ones((2, 32, 32), np.float32))
    layer = nv.MoE(weights, weights, weights, quantize_activations=True, device=device)
    builds = recording(device)
    y = layer(np.ones((3, 32), np.float16), np.zeros((3, 1), np.int32), np.ones((3, 1), np.float32))
    assert (y == 32**3).all()
    assert [name for name in builds if not name.startswith("moe_")] == ["blackwell_rtx_prepared"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [64, 96, 128, 160, 256], ids="{} tokens".format)
def test_each_division_of_the_pipeline_wraps(tokens):
    """These have 6, 5, 5, 4 and 3 stages, and each of the two tiles takes seven."""
    case = Case("", (tokens, tokens - 17), 24, 7 * 128)
    run_case(case, Way(Form.LISTED, False), KERNEL, nv.Simulator("sm_120", seed=tokens, sm_count=1))


@pytest.mark.parametrize(("tokens", "multiplied", "loaded"), [(1, 16, 32), (40, 48, 64)])
def test_the_work_and_the_bytes_of_a_tile(tokens, multiplied, loaded):
    device = nv.Simulator("sm_120", sm_count=1)
    run_case(Case("", (tokens,), 128, 256), Way(Form.LISTED, False), KERNEL, device)
    launch = device.launches[-1]
    assert launch.total("mma_volume") == multiplied * 128 * 256
    assert launch.total("bytes_received") == 128 * (128 + 16) + loaded * 128


class MisreadGpu(nv.Simulator):
    """An untested GPU whose MMA takes its two registers of scales the other way round."""

    def __init__(self):
        super().__init__("sm_120", sm_count=2)
        self.untested = "Example GPU with driver 1"

    def load(self, variant):
        ptx = load_ptx(variant, "sm_120")
        return self.load_ptx(re.sub(r"(%r\d+), \{0, 0\}, (%r\d+),", r"\2, {0, 0}, \1,", ptx), variant.entry)


@pytest.mark.slow
def test_the_first_use_check_stands_between_a_misread_mma_and_the_user(tmp_path, monkeypatch):
    monkeypatch.setattr(first_use, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(first_use, "_proved", set())
    a, weights, device = random_tensor(5, 32), random_tensor(2, 32, 32), MisreadGpu()
    with pytest.raises(nv.SelfCheckError, match=KERNEL):
        nv.grouped_gemm([a], [a], device=device)
    layer = nv.MoE(weights, weights, weights, quantize_activations=True, device=device)
    with pytest.raises(nv.SelfCheckError, match=KERNEL):
        layer(np.ones((1, 32), np.float16), np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32))
    assert_equal(nv.grouped_gemm([a], [a], kernel="portable", device=device)[0], product(a, a))


@pytest.mark.slow
def test_users_are_not_offered_the_stand_in():
    """A new process, because the GPU tests register it in this one."""
    script = """
import nvfp4_gemm as nv
from nvfp4_gemm.kernels.builds import VARIANTS
from nvfp4_gemm.kernels.dispatch import runnable_kernels
print(*runnable_kernels(nv.Simulator("sm_90a").facts))
print(*(variant.name for variant in VARIANTS if "sm_90a" in variant.architectures))
"""
    offered = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert "hopper" in offered and "rtx" not in offered


def test_the_stand_in_is_never_a_default():
    a = random_tensor(5, 80)
    with stand_in.registered():
        assert nv.supports(stand_in.KERNEL.name, [a], [a], device=nv.Simulator("sm_90a"))
        assert default_kernels(nv.Simulator("sm_90a").facts, "nvfp4") == ["hopper"]
