"""The sweep's points, rotation, checks and table, with NumPy in the place of a GPU."""

import itertools

import numpy as np
import pytest
from cli.sample_reports import empty_report

import nvfp4_gemm as nv
from nvfp4_gemm.benchmark import sweep, timing
from nvfp4_gemm.benchmark.contenders import Setting, StackedGemm, stacked_gemm
from nvfp4_gemm.benchmark.problems import Shape, activation_pattern, weight_pattern
from nvfp4_gemm.benchmark.results import Ceilings, Progress, RoutingTiming, ScalingTiming, SweepTiming
from nvfp4_gemm.benchmark.routings import KINDS, Routing
from nvfp4_gemm.benchmark.scaling import growths
from nvfp4_gemm.benchmark.stacked import StackedBench
from nvfp4_gemm.benchmark.sweep import DEFAULT_LAYERS, TOKENS, Point, group_sizes, sweep_points
from nvfp4_gemm.benchmark.table import render
from nvfp4_gemm.checking.models import MODELS

FACTS = nv.Simulator("sm_90a").facts


@pytest.mark.parametrize("tokens", [1, 2, 7, 64, 8192])
def test_routings_place_every_choice_once(tokens):
    for model in MODELS.values():
        even, skewed = (group_sizes(model.experts, model.top_k, tokens, power) for power in (0, -1))
        assert sum(even) == sum(skewed) == tokens * model.top_k
        assert len(even) == len(skewed) == model.experts
        assert even[0] - even[-1] <= 1 and skewed[0] <= tokens and skewed[-1] >= 0
        assert tokens < 64 or skewed[0] > 4 * even[0]


def test_the_default_points_cover_every_models_gemms():
    points = sweep_points(DEFAULT_LAYERS, TOKENS)
    sizes = {(point.shape.rows, point.shape.k) for point in points}
    assert all(size in sizes for model in MODELS.values() for size in model.gemms().values())
    assert len(points) == 24 * 2 * 11
    assert [point.shape[1:4] for point in sweep_points(["Qwen3-30B/2"], [1])] == [
        ((1,) * 8 + (0,) * 120, n, k) for n, k in ((768, 2048), (2048, 384))
    ]


def test_each_growth_is_tenfold_in_one_respect():
    for what, small, large, *_ in growths():
        assert large.flops == 10 * small.flops
        assert large.groups == small.groups * (1 if what == "tokens" else 10)


@pytest.mark.parametrize(("experts", "hit", "nbytes"), [(128, 8, 2e6), (128, 100, 9e7), (16, 16, 1e9)])
def test_turns_outgrow_l2_and_share_no_weights(experts, hit, nbytes):
    turns = timing.turns(experts, hit, int(nbytes), FACTS)
    assert len(turns) * nbytes >= 3 * FACTS.l2_bytes
    assert len({(copy, expert) for copy, chosen in turns for expert in chosen}) == len(turns) * hit


def numpy_gemm(name, is_ours, microseconds, laid_out, fault=lambda out: None):
    def new_call(shape, weights):
        out = np.full((shape.buffer_rows, shape.rows), 0xFFFF, np.uint16).view(np.float16)

        def run():
            for group, start in enumerate(shape.offsets[:-1]):
                tokens = start + np.arange(shape.tokens[group])
                b = weight_pattern().rows(group * shape.rows + np.arange(shape.rows), shape.k)
                out[tokens] = activation_pattern().rows(tokens, shape.k) @ b.T
            fault(out)

        return run, out

    return StackedGemm(
        name, is_ours, lambda shape: laid_out.append(name), new_call, lambda calls: microseconds
    )


@pytest.fixture
def no_clock(monkeypatch):
    monkeypatch.setattr(timing.Replay, "burst", lambda self, rest: [self.launch])
    monkeypatch.setattr(timing, "rotated_bytes", lambda facts: 20_000)


def refuse(out):
    raise AssertionError


def spoil(out):
    out[-1, -1] += 50


@pytest.mark.parametrize(
    ("our_fault", "peer_fault", "ours_us", "peer_us", "refusal", "failures"),
    [
        (len, len, {"ours": 2.0}, 3.0, None, []),
        (len, refuse, {"ours": 2.0}, None, "AssertionError: raise AssertionError", []),
        (len, spoil, {"ours": 2.0}, None, None, [False]),
        (spoil, len, {}, 3.0, None, [True]),
        (refuse, len, {}, 3.0, None, [True]),
    ],
)
def test_only_right_results_are_timed(our_fault, peer_fault, ours_us, peer_us, refusal, failures, no_clock):
    laid_out, report = [], empty_report()
    gemms = [
        numpy_gemm("ours", True, 2.0, laid_out, our_fault),
        numpy_gemm("peer", False, 3.0, laid_out, peer_fault),
    ]
    point = Point("tiny up", 9, "skewed", Shape("tiny", (9, 1, 0, 0, 0), 32, 128))
    sweep.sweep([point, point], gemms, FACTS, 2, Progress(report))
    assert [(p.ours_us, p.peer_us, p.peer_refusal) for p in report.sweep] == [(ours_us, peer_us, refusal)] * 2
    assert [failure.is_ours for failure in report.failures] == failures * 2
    assert max(map(laid_out.count, laid_out)) == 2  # four turns of two experts need two copies


@pytest.mark.parametrize(
    ("routing", "text", "layout", "buffer_rows"),
    [
        (Routing(3, 32, 128, 5, busy=1, others=2), "5 in 1 of them, else 2", (0, 5, 7, 9), 9),
        (Routing(3, 32, 128, 2, buffer=16), "2, in a buffer of 16", (0, 2, 4, 6), 16),
        (Routing(3, 32, 128, 0, buffer=16), "none, in a buffer of 16", (0, 0, 0, 0), 16),
        (Routing(3, 32, 128, 2, capacity=8), "2, masked, of 8", (2, 2, 2), 24),
    ],
)
def test_a_routing_is_timed_unless_its_last_row_is_spoiled(routing, text, layout, buffer_rows, no_clock):
    def overwrite(out):
        out[-1, -1] = 1e4

    shape, report = routing.shape(), empty_report()
    assert (routing.describe(), shape.layout, shape.buffer_rows) == (text, layout, buffer_rows)
    gemms = [numpy_gemm("right", True, 2.0, []), numpy_gemm("wrong", True, 1.0, [], overwrite)]
    assert StackedBench(gemms, FACTS).time(shape, 1, Progress(report)) == ({"right": 2.0}, None, None)
    assert [failure.reason.partition(":")[0] for failure in report.failures] == ["WrongResultError"]


def test_every_routing_fits_its_buffers_and_has_its_mean():
    for routing in itertools.chain(*KINDS.values()):
        shape = routing.shape()
        assert shape.groups == routing.experts and shape.dead_rows >= 0
        assert not shape.capacity or max(shape.tokens) < shape.capacity
        if routing.is_random:
            assert min(shape.tokens) < np.mean(shape.tokens) == routing.rows


def test_only_activation_types_share_weights():
    def maker(activations, form="expert", is_raw=False):
        return stacked_gemm(Setting(None, activations, form, is_raw)).new_weights

    assert maker("nvfp4") is maker("bfloat16")
    assert len({maker("nvfp4"), maker("nvfp4", "grouped"), maker("nvfp4", is_raw=True)}) == 3


def timed(gemm, tokens, ours, peer, refusal=None):
    return SweepTiming(gemm, tokens, "even", 4, 4, 8, 2, 32, 64, {"ours": ours}, peer, refusal)


def words(report):
    return [" ".join(line.split()) for line in render(report).splitlines()]


def test_the_table_puts_the_worst_point_first_and_names_refusals():
    report = empty_report()
    report.sweep = [timed("a", 1, 1.0, 4.0), timed("b", 1, 4.0, 1.0), timed("a", 8, 1.0, 8.0)]
    report.sweep.append(timed("c", 1, 1.0, None, "no"))
    lines = words(report)
    assert {"1 even 2 1.00 0.25 4.00 1", "all 3 0.50 0.12 4.00 1"} <= set(lines)
    worst = lines.index("Worst points groups largest M N K us Humming ratio") + 1
    assert lines[worst] == "b, 1 even 4 2 32 64 4.0 1.0 4.00"
    assert "Humming refused 1 points of c (N 32, K 64): no" in lines
    assert len(report.as_json()["sweep"]) == 4


def test_scaling_is_over_if_any_of_its_clocks_is():
    report = empty_report()
    for gpu, host, first in ((21.0, 42.0, 84.0), (21.2, 4.0, 8.0), (2.0, 42.4, 8.0), (2.0, 4.0, 84.8)):
        report.scaling.append(ScalingTiming("ours", "groups", "x", 2.0, gpu, (4.0, host), (8.0, first)))
    title, *rows = words(report)[-5:]
    assert title == "Ten times the groups of x"
    assert rows[0] == "ours 2.0 21.0 10.50 4.0 42.0 10.50 8.0 84.0 10.50 ok"
    assert [row.split()[-1] for row in rows[1:]] == ["OVER"] * 3


def test_a_routings_ratio_is_that_of_our_slowest_type():
    report = empty_report()
    report.ceilings = Ceilings(3.0, 800.0)
    report.routings = [
        RoutingTiming("Short K", "17", 2, 64, 32, 1.0, {"a": 3.0, "b": 6.0}, 4.0, None),
        RoutingTiming("Short K", "5", 2, 64, 16, 1.0, {"b": 2.0}, None, "no"),
    ]
    lines = words(report)
    assert lines[-6].endswith("floor a b Humming ratio")
    assert lines[-5:-2] == ["Short K", "2, 64, 32 17 1.0 3.0 6.0 4.0 1.50", "2, 64, 16 5 1.0 - 2.0 - -"]
    assert lines[-1] == "Humming refused 2, 64, 16 with 5: no"


def test_without_the_peer_the_table_has_every_time():
    report = empty_report()
    report.sweep = [timed("a", 8, 2.0, None), timed("a", 1, 1.0, None), timed("b", 8, 3.0, None)]
    assert words(report)[-3:] == ["Tokens 1 8", "a, even 1.0 2.0", "b, even - 3.0"]
