"""The build of `hopper` that splits K for `linear`."""

import re

import numpy as np
import pytest
from operands import assert_equal, decoded, filled, moved, nans, product, random_tensor

import nvfp4_gemm as nv
from nvfp4_gemm.checking import Case, edge_cases, linear_cases, run_linear_case, small_simulator
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.linear import LINEAR_WAY
from nvfp4_gemm.checking.placement import poisoned_output
from nvfp4_gemm.checking.verdict import verify
from nvfp4_gemm.compiler import load_ptx
from nvfp4_gemm.execution import first_use
from nvfp4_gemm.kernels.linear import SPLIT_K_BUILD
from nvfp4_gemm.kernels.split_k.tiling import choose_tiling
from nvfp4_gemm.planning.problem import Group, Quantized
from nvfp4_gemm.planning.views import Address, dense_view
from nvfp4_gemm.runtime.arrays import leading_slice

SPLIT_K_ENTRY = "hopper_split_k_gemm"


def table_runs():
    facts = small_simulator("sm_90a").facts
    for case in linear_cases() + edge_cases(facts):
        is_small = case.values != "task" and len(case.m) <= 17 and sum(case.m) < 1000
        if LINEAR_WAY in case.ways and is_small:
            is_quick = case.name in ("linear: every tile width, bfloat16", "K of 464")
            yield pytest.param(case, id=case.name, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize("case", list(table_runs()))
def test_the_split_k_build_passes_the_table(case):
    device = nv.Simulator("sm_90a", sm_count=8, seed=len(case.name))
    run_linear_case(case, SPLIT_K_BUILD, device)
    launches = sum(launch.entry == SPLIT_K_ENTRY for launch in device.launches)
    assert launches == sum(map(all, case.shapes))


@pytest.mark.parametrize("dtype", ["nvfp4", "float16"])
def test_a_plan_for_a_bucket_touches_only_the_calls_rows(dtype, device, on_device):
    q = random_tensor(24, 272)
    weights = q.prepared(device=device)
    for tokens in (17, 19):
        a = random_tensor(tokens, 272, seed=1)
        x = moved(a, on_device) if dtype == "nvfp4" else on_device(decoded(a).astype(dtype))
        out = poisoned_output(device, (20, 24), "float16", "dense")
        nv.linear(x, weights, out=leading_slice(out.array, 0, tokens), kernel=SPLIT_K_BUILD)
        assert_equal(out.read(), np.concatenate([product(a, q), nans(20 - tokens, 24)]))
    assert device.launches[-1].entry == SPLIT_K_ENTRY


@pytest.mark.slow
def test_bits_repeat_and_only_batch_invariant_ones_are_the_grouped_gemms():
    case = Case("", (3,), 40, 4096, "full range", activation_type="float16", out_type="float32")

    def bits(seed, keywords):
        call = PlacedCall(case, LINEAR_WAY, nv.Simulator("sm_90a", seed=seed))
        call.run() if keywords is None else call.linear_calls(**keywords)[0]()
        verify(call)
        return call.results()[0].tobytes()

    assert bits(0, {}) == bits(1, {}) != bits(0, None) == bits(0, {"batch_invariant": True})


class GpuThatDropsASplit(nv.Simulator):
    """Only the split-K build adds partial sums, so the grouped builds are right."""

    untested = "Example GPU"

    def load(self, variant):
        ptx = load_ptx(variant, "sm_90a")
        if variant.entry == SPLIT_K_ENTRY:
            ptx = re.sub(r"\badd\.f32\b", "max.f32", ptx)
        return self.load_ptx(ptx, variant.entry)


@pytest.mark.slow
def test_the_first_use_check_refuses_a_wrong_split_k_build(tmp_path, monkeypatch):
    monkeypatch.setattr(first_use, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(first_use, "_proved", set())
    device, out = GpuThatDropsASplit("sm_90a"), nans(1, 8)
    with pytest.raises(nv.SelfCheckError, match=re.escape(f"{SPLIT_K_BUILD} gave wrong results")):
        nv.linear(np.ones((1, 8192), np.float16), filled(8, 8192).prepared(device=device), out=out)
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("tokens", "n", "k", "splits"),
    [
        (1, 1024, 8192, 8),
        (16, 4096, 14336, 3),  # 32 clusters of four would take two waves
        (64, 14336, 4096, 1),
        (1, 65536, 2048, None),
        (2048, 4096, 4096, None),
    ],
)
def test_k_is_split_only_as_far_as_one_wave_of_clusters_goes(tokens, n, k, splits):
    x = dense_view(Address(3, 0), "float16", 2, (tokens, k))
    group = Group("", x, Quantized((n, k), "repacked", None, None, 1.0), None, 1.0, None)
    tiling = choose_tiling(group, nv.Simulator("sm_90a").facts)
    assert (tiling and tiling.splits) == splits
