"""The work of the benchmark shapes, and the choice of kernel."""

from pathlib import Path

import numpy as np
import pytest
from blackwell.running import CTAS, run, simulator
from operands import filled

import nvfp4_gemm as nv
from nvfp4_gemm import formats, reference
from nvfp4_gemm.checking import Case
from nvfp4_gemm.leaderboard import BENCHMARK_SHAPES, Shapes, generate_input
from nvfp4_gemm.planning.problem import Form

PAGE = Path(__file__).parents[2] / "docs" / "dev" / "blackwell.md"
# What the busiest SM receives with the tiles of the task's record holder. The default may not pass it.
BUSIEST_KIB = {"A": 2352, "B": 1216, "C": 448, "D": 168}


def simulate(shapes, kernel=None):
    """Run one call of the task on 148 SMs, and compare every bit. Return the kernel's name and the counts."""
    matrices, scales, _, _ = generate_input(*shapes, seed=0, on_gpu=False)
    a, b = (
        [(abc[side][..., 0], pair[side][..., 0]) for abc, pair in zip(matrices, scales, strict=True)]
        for side in (0, 1)
    )
    a_list, b_list = (
        [nv.NVFP4Tensor(data, formats.to_blocked(rows), scale_layout="blocked") for data, rows in side]
        for side in (a, b)
    )
    outputs = [np.full((m, n), np.nan, np.float16) for m, n in zip(shapes.m, shapes.n, strict=True)]
    device = nv.Simulator("sm_100a")
    plan = nv.plan_grouped_gemm(a_list, b_list, out=outputs, kernel=kernel, device=device)
    plan.run()
    for found, left, right in zip(outputs, a, b, strict=True):
        truth = reference.gemm(reference.decode(*left), reference.decode(*right))
        expected = reference.round_to(truth + 0.0, "float16")  # adding zero turns -0 into 0
        np.testing.assert_array_equal(found.view(np.uint16), expected.view(np.uint16))
    (counts,) = device.launches
    return plan.kernel, counts


def table_row(name, shapes, kernel, counts):
    useful_volume = sum(m * n * k for m, n, k in zip(*shapes, strict=True))
    return (
        f"| {name} | {kernel} | {counts.total('ctas')} | {counts.total('bytes_fetched') / 2**20:.1f} "
        f"| {counts.busiest('bytes_received') / 1024:g} | {BUSIEST_KIB[name]} | {counts.busiest('mmas')} "
        f"| {counts.total('mma_volume') / useful_volume - 1:.1%} |"
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARK_SHAPES)
def test_the_busiest_sm_receives_no_more_than_the_record_holders(name):
    """When all groups have one K, the tiles do not depend on it. So one block of 256 k stands for all."""
    shapes = BENCHMARK_SHAPES[name]
    (k,) = set(shapes.k)
    kernel, counts = simulate(shapes._replace(k=(256,) * len(shapes.k)))
    assert (kernel, len(counts.sms)) == ("blackwell_2cta", 148)
    assert 0 < counts.busiest("bytes_received") * k // 256 <= BUSIEST_KIB[name] * 1024


@pytest.mark.parametrize("name", BENCHMARK_SHAPES)
@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(None, id="default", marks=pytest.mark.slow),
        pytest.param("blackwell_1cta", marks=pytest.mark.exhaustive),
    ],
)
def test_the_whole_shapes_give_the_documented_counts(kernel, name):
    chosen, counts = simulate(BENCHMARK_SHAPES[name], kernel)
    assert kernel or counts.busiest("bytes_received") <= BUSIEST_KIB[name] * 1024
    assert table_row(name, BENCHMARK_SHAPES[name], chosen, counts) in PAGE.read_text(encoding="utf-8")


def test_the_counts_of_one_tile():
    shapes = Shapes((120,), (256,), (256,))
    row = table_row("D", shapes, *simulate(shapes))
    assert row == "| D | blackwell_2cta | 2 | 0.1 | 28 | 168 | 4 | 6.7% |"


@pytest.mark.parametrize("kernel", CTAS)
@pytest.mark.parametrize("form", Form, ids=lambda form: form.name)
def test_each_tile_is_as_wide_as_its_tokens(kernel, form):
    device = simulator(kernel, 1)
    run(Case("widths", (1, 17, 200), 256, 64), kernel, device, form)
    assert device.launches[-1].total("mma_volume") == (16 + 32 + 208) * 256 * 64


@pytest.mark.parametrize("kernel", CTAS)
@pytest.mark.parametrize("form", Form, ids=lambda form: form.name)
@pytest.mark.parametrize(
    "last", [80, *(pytest.param(last, marks=pytest.mark.slow) for last in range(96, 193, 16))]
)
def test_a_cut_inside_an_atom_is_neither_moved_nor_padded(kernel, form, last):
    """Either would raise the busiest SM's bytes. A stage has 18 KiB of weights and 4 of token scales."""
    device, ctas = simulator(kernel, 2), CTAS[kernel]
    run(Case("cut", (191 + last,), 8, 64), kernel, device, form)
    received = sorted(sm.bytes_received for sm in device.launches[-1].sms)
    assert received == [22 * 1024 + tokens // ctas * 128 for tokens in (last, 192) for _ in range(ctas)]


def test_a_tile_that_is_just_a_workers_whole_share_is_narrowed():
    """Left wide, the first group's one tile would take three stages of 54 KiB."""
    device = simulator("blackwell_1cta", 3)
    run(Case("share", (256, 385), 8, (768, 256)), "blackwell_1cta", device)
    assert device.launches[0].busiest("bytes_received") == (3 * 36 + 40) * 1024


@pytest.mark.parametrize(("workers", "token_tiles"), [(4, 2), (3, 1)])
def test_tiles_are_narrow_only_if_they_then_all_run_at_once(workers, token_tiles):
    device = simulator("blackwell_1cta", workers)
    run(Case("narrow", (256,), 256, 64), "blackwell_1cta", device)
    assert (device.launches[0].total("mmas"), device.launches[0].busiest("mmas")) == (2 * token_tiles, 1)


def default_kernel(tokens, rows, experts=None, sm_count=None):
    device = nv.Simulator("sm_100a", sm_count=sm_count)
    if experts is None:
        return nv.plan_grouped_gemm([filled(tokens, 64)], [filled(rows, 64)], device=device).kernel
    offsets = np.zeros(experts + 1, np.int32)
    return nv.plan_expert_gemm(filled(tokens, 64), filled(experts, rows, 64), offsets, device=device).kernel


@pytest.mark.parametrize(
    ("problem", "ctas"),
    [
        ({"tokens": 32, "rows": 512}, 1),
        ({"tokens": 33, "rows": 512}, 2),
        ({"tokens": 256, "rows": 128}, 1),
        ({"tokens": 256, "rows": 384}, 1),
        ({"tokens": 256, "rows": 640}, 2),
        ({"tokens": 256, "rows": 512, "experts": 8}, 1),
        ({"tokens": 256, "rows": 512, "experts": 4}, 2),
        ({"tokens": 256, "rows": 512, "sm_count": 1}, 1),
    ],
)
def test_the_documented_choice(problem, ctas):
    assert default_kernel(**problem) == f"blackwell_{ctas}cta"


@pytest.mark.parametrize("kernel", CTAS)
def test_refusals(kernel):
    weights, halves = [filled(8, 64)], [np.ones((3, 64), np.float16)]
    with pytest.raises(ValueError, match=r"the activations are float16\. Use portable"):
        nv.grouped_gemm(halves, weights, kernel=kernel, device=nv.Simulator("sm_100a"))
    with pytest.raises(ValueError, match="needs sm_100a or sm_103a"):
        nv.grouped_gemm(weights, weights, kernel=kernel, device=nv.Simulator("sm_90a"))
