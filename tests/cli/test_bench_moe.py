"""The layer benchmark's check and figures, with the simulator in the place of a GPU."""

import numpy as np
import pytest
from cli.sample_reports import empty_report

import nvfp4_gemm as nv
from nvfp4_gemm.benchmark import moe_problems
from nvfp4_gemm.benchmark.moe import least_bytes
from nvfp4_gemm.benchmark.moe_problems import (
    ExpectedLayer,
    Mode,
    checked_routing,
    projections,
    random_routing,
)
from nvfp4_gemm.benchmark.problems import (
    Expected,
    Shape,
    WrongResultError,
    activation_pattern,
    hidden_pattern,
    weight_pattern,
)
from nvfp4_gemm.benchmark.results import Ceilings, LayerTiming
from nvfp4_gemm.benchmark.table import render
from nvfp4_gemm.checking import small_simulator
from nvfp4_gemm.checking.models import MODELS, Model
from nvfp4_gemm.runtime.arrays import numpy_dtype

TINY = Model("tiny", experts=5, top_k=2, hidden_size=64, expert_width=32)


@pytest.mark.parametrize("mode", [Mode("float16", False), Mode("nvfp4", False), Mode("nvfp4", True)], ids=str)
@pytest.mark.slow
def test_the_check_takes_the_layers_result_and_no_other(mode, monkeypatch):
    monkeypatch.setattr(moe_problems, "_MOST_SCALING_TOKENS", 6)
    ids, weights = checked_routing(mode, *random_routing(TINY, 12))
    assert (ids == -1).any() == mode.computes_scales
    tensors = (projection.on_host(np.arange(TINY.experts)) for projection in projections(TINY))
    layer = nv.MoE(*tensors, device=small_simulator("sm_80"), **mode.keywords)
    result = layer(activation_pattern().rows(np.arange(12), 64).astype(mode.dtype), ids, weights)
    assert 0.1 < result[0].std() < 3
    expected = ExpectedLayer(TINY, mode, ids, weights)
    expected.check(result, is_ours=True)
    expected.check(result * np.float16(1.01), is_ours=False)

    with pytest.raises(WrongResultError, match="outside the reference's bound"):
        expected.check(result * np.float16(1.01), is_ours=True)
    with pytest.raises(WrongResultError, match=r"is off by 3\.\d%"):
        expected.check(result * np.float16(1.033), is_ours=False)
    result[np.flatnonzero(~weights.any(axis=1))[0], 0] = 1
    with pytest.raises(WrongResultError, match="is not 0"):
        expected.check(result, is_ours=False)


@pytest.mark.slow
def test_the_checks_of_fp8_take_no_exact_result():
    device, mode = small_simulator("sm_90a"), Mode("bfloat16", False, "fp8")
    ids, weights = checked_routing(mode, *random_routing(TINY, 4))
    tensors = [projection.on_host(np.arange(TINY.experts)) for projection in projections(TINY)]
    x = activation_pattern().rows(np.arange(4), 64).astype(numpy_dtype(mode.dtype))
    w = nv.NVFP4Tensor(*weight_pattern().packed_rows(np.arange(24), 64), scale_layout="rows")
    layer, product = (
        ExpectedLayer(TINY, mode, ids, weights),
        Expected.from_patterns(Shape("", (4,), 24, 64), "fp8"),
    )
    layer.check(nv.MoE(*tensors, device=device, **mode.keywords)(x, ids, weights), is_ours=True)
    product.check_stacked(nv.linear(x, w, device=device, precision="fp8"))
    exact = small_simulator("sm_80")
    with pytest.raises(WrongResultError):
        layer.check(nv.MoE(*tensors, device=exact)(x, ids, weights), is_ours=True)
    with pytest.raises(WrongResultError):
        product.check_stacked(nv.linear(x, w, device=exact))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_hidden_values_are_exact_in_their_type_and_use_its_last_bit(dtype):
    values = hidden_pattern(dtype).rows(np.arange(64), 256)
    rounded = values.astype(numpy_dtype(dtype))
    assert np.array_equal(rounded.astype(np.float64), values)
    assert 0.45 < np.mean(rounded.view(np.uint16) % 2) < 0.55


def test_least_bytes():
    model = MODELS["Qwen3-30B"]
    assert least_bytes(model, "float16", 1) == 4096 + 8 * 4096 + 8 * 4096 + 4096
    assert least_bytes(model, "nvfp4", 10) == 10 * (4096 + 8 * (1024 + 128) + 8 * 4096 + 4096)


def test_the_table_has_the_floor_and_the_peer_and_the_json_keeps_its_keys():
    report = empty_report()
    report.ceilings = Ceilings(3.0, 800.0, copy_terabytes_per_second=2.0)
    for tokens, peer_us in ((32, 1440.0), (64, None), (512, 90.0)):
        report.moe.append(LayerTiming("tiny", "W4A16", tokens, 180.0, 100.0, 50.0, 20_000_000, 99.0, peer_us))
    report.router_us["plain"] = 2.94
    text = " ".join(render(report).split())
    assert "floor layer Humming ratio tiny W4A16 32 100.0 50.0 99.0 180.0 1440.0 8.00 " in text
    assert "tiny W4A16 64 100.0 50.0 99.0 180.0 - - " in text
    assert "tiny, W4A16: Humming takes 2.00 times our time, as a geometric mean over 32, 512 tokens" in text
    assert "route, plain: 2.9 us for one token" in text
    assert "allowance" not in text
    times = {"layer_us": 180, "up_us": 100, "down_us": 50, "allowance_us": 175}
    case = {"layer": "tiny", "contender": "W4A16", "tokens": 32, "least_bytes": 20_000_000}
    assert report.as_json()["moe"][0] == case | times | {"floor_us": 99, "peer_us": 1440}
