"""Which build `hopper` takes, and how each shares out its work."""

from types import SimpleNamespace

import numpy as np
import pytest
from moe.layers import assert_right, random_inputs, random_weights

import nvfp4_gemm as nv
from nvfp4_gemm.checking import Case, Way
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.verdict import verify
from nvfp4_gemm.compiler import load_binary
from nvfp4_gemm.gemm.plan import variants_of
from nvfp4_gemm.kernels.gemm import plan_gemm
from nvfp4_gemm.kernels.hopper.schedule import WORKER_TILES, Costs, listed_schedule
from nvfp4_gemm.kernels.hopper.variants import QUANTIZE_ROWS, WIDE
from nvfp4_gemm.kernels.layout.rearrange import repacked_bytes
from nvfp4_gemm.planning.problem import Form, Group, Problem, Quantized
from nvfp4_gemm.planning.views import Address, ceil_div, dense_view, round_up

H100 = nv.Simulator("sm_90a").facts
SM_SHARED_BYTES = 228 * 1024


def launch_for(experts, tokens, n, k, is_settled=False):
    data = dense_view(Address(3, 0), "uint8", 1, (experts, repacked_bytes(n, k)))
    a = dense_view(Address(4, 0), "float16", 2, (tokens, k))
    out = dense_view(Address(6, 0), "float16", 2, (tokens, n))
    group = Group("", a, Quantized((experts, n, k), "repacked", data, data, 1.0), out, 1.0, None)
    offsets = dense_view(Address(5, 0), "int32", 4, (experts + 1,))
    planned = plan_gemm(Problem(Form.OFFSETS, (group,), offsets, None, None, None, is_settled), H100)
    assert planned.kernel == "hopper"
    (launch,) = planned.launches
    return launch


@pytest.mark.parametrize(
    ("sizes", "build"),
    [
        ((128, 8, 1536, 2048), "narrow"),
        ((32, 128, 4096, 7168), "narrow"),
        ((64, 1088, 2816, 704), "medium"),
        ((256, 4352, 7168, 256), "medium"),
        ((128, 32768, 2048, 2048), "prepared"),
        ((8, 8192, 4096, 7168), "prepared"),
        ((8192, 16384, 512, 1024), "narrow"),
        ((2048, 34816, 7168, 256), "medium"),
        ((8, 2, 256, 14336), "relay"),
        ((8, 2, 256, 512), "narrow"),
        ((8, 32, 1024, 7168), "relay"),
        ((8, 32, 1088, 7168), "narrow"),
        ((8, 128, 1024, 7168), "narrow"),
        ((8, 128, 512, 7168), "relay"),
    ],
)
def test_the_build(sizes, build):
    assert launch_for(*sizes).variant.name == f"hopper_{build}_float16"


def test_only_a_launch_that_fills_the_gpu_and_is_no_part_of_a_layer_leaves_room_on_its_sms():
    def leaves_room(*sizes, is_settled=False):
        shape = launch_for(*sizes, is_settled).shape
        assert shape.grid[0] <= H100.sm_count
        return 2 * (shape.shared_bytes + 1024) <= SM_SHARED_BYTES

    assert leaves_room(128, 256, 1536, 2048)
    assert not leaves_room(128, 256, 1536, 2048, is_settled=True)
    assert not leaves_room(128, 8, 1536, 2048)


@pytest.mark.slow
def test_tiles_are_found_where_an_entry_has_more_groups_than_a_warp_has_lanes():
    """An entry has 34 groups. These lie on both sides of each step of the search, and in the last entry."""
    tokens = np.zeros(34_100, int)
    tokens[[0, 31, 32, 33, 34, 67, 1087, 1088, 1121, 20_000, 34_067, 34_099]] = [1, 17, 2] * 4
    device = nv.Simulator("sm_90a", sm_count=2)
    call = PlacedCall(Case("", tuple(tokens.tolist()), 1, 32), Way(Form.OFFSETS, False), device)
    call.run(kernel="hopper (narrow build)")
    verify(call)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_every_element_is_computed_exactly_once(seed):
    random = np.random.default_rng(seed)
    groups = random.choice([1, 3, 40, 70])
    tokens = random.integers(1, 40, groups) * (random.random(groups) < 4 / groups)
    case = Case("random", tuple(tokens.tolist()), int(random.integers(1, 300)), 32)
    device = nv.Simulator("sm_90a", sm_count=int(random.integers(2, 12)), seed=seed)
    call = PlacedCall(case, Way(list(Form)[seed % 3], True), device)
    call.run(kernel="hopper (narrow build)")
    verify(call)
    # An instruction takes 8 tokens, 16 rows and 16 k, and NVFP4 tokens are padded to 128 k.
    assert device.launches[-1].total("mmas") == sum(
        ceil_div(m, 8) * ceil_div(n, 16) * 8 for m, n, _ in case.shapes
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "n", "sm_count"),
    [(96, 512, 2), (128, 256, 2), (96, 256, 2), (96, 256, 3), (96, 256, 6), (16, 256, 2)],
)
def test_the_medium_build_gives_each_sm_one_tile_of_a_hot_expert(tokens, n, sm_count):
    """Only the device knows the sizes. The cases take its six shapes of tile in turn."""
    device = nv.Simulator("sm_90a", sm_count=sm_count)
    call = PlacedCall(Case("hot", (0, tokens, 0), n, 128, spare_rows=500), Way(Form.OFFSETS, True), device)
    call.run(kernel="hopper (medium build)")
    verify(call)
    sms = device.launches[-1].sms
    assert [sm.mma_volume for sm in sms] == [tokens * n * 128 // sm_count] * sm_count
    # An instruction takes 64 rows and 16 k.
    assert [sm.mmas for sm in sms] == [(128 if tokens == 16 else 256) // 64 * 8] * sm_count


@pytest.mark.slow
@pytest.mark.parametrize("form", [Form.OFFSETS, Form.COUNTS], ids=["offsets", "counts"])
def test_the_wide_build_dequantizes_only_live_rows(form):
    def stored_bytes(tokens, spare_rows):
        device = nv.Simulator("sm_90a", sm_count=2)
        call = PlacedCall(Case("", tokens, 8, 128, spare_rows=spare_rows), Way(form, True), device)
        call.run(kernel="hopper (wide build)")
        verify(call)
        return device.launches[-1].total("bytes_stored")

    # A larger buffer has larger units, and so other atomics.
    assert stored_bytes((8, 8), 400) < 2 * 16 * 128 + 2 * 16 * 8 + 100
    assert stored_bytes((0, 0), 400) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("sm_count", "ctas"), [(2, 9), (4, 4), (40, 36)])
def test_a_few_pairs_take_one_cta_for_each_sm_or_else_small_ones(sm_count, ctas):
    """The first GEMM has 36 warps, and a CTA holds up to 16."""
    weights, inputs = random_weights(width=48), random_inputs(2, top_k=3)
    device = nv.Simulator("sm_90a", sm_count=sm_count)
    assert_right(nv.MoE(*weights, device=device, kernel="hopper (narrow build)")(*inputs), inputs, weights)
    assert device.launches[-2].total("ctas") == ctas


@pytest.mark.slow
@pytest.mark.parametrize("activation_type", ["nvfp4", "bfloat16"])
@pytest.mark.parametrize(
    ("k", "n", "sm_count"),
    [(512, 88, 2), (1536, 56, 2), (1552, 56, 4), (2560, 56, 8), (3600, 24, 2), (5136, 24, 8)],
)
def test_the_relay_gives_the_bits_of_one_warp_wherever_k_ends(k, n, sm_count, activation_type):
    """Three warpgroups take 512 k each, and one, two or four CTAs take a tile.

    Sums that round show any change in the order of additions.
    """
    case = Case("", (13, 0, 2), n, k, "full range", activation_type, "float32", bias_type="float32")
    results = []
    for build in "relay", "narrow":
        call = PlacedCall(case, Way(Form.OFFSETS, True), nv.Simulator("sm_90a", sm_count=sm_count))
        call.run(kernel=f"hopper ({build} build)")
        verify(call)
        results.append(np.concatenate(call.results()).tobytes())
    assert results[0] == results[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "form", "first"),
    [
        (Case("", (1, 0, 3), 8, (16, 16, 2448)), Form.LISTED, None),
        (Case("", (9, 60), 8, 528), Form.LISTED, None),
        (Case("", (9, 20), 8, 528), Form.OFFSETS, None),
        (
            Case("", (3, 4), 8, 528, activation_type="float16", precision="fp8"),
            Form.LISTED,
            "fp8_quantize_few_rows",
        ),
        (
            Case("", (1, 2), 8, 2064, activation_type="float16", precision="fp8"),
            Form.LISTED,
            "fp8_quantize_few_rows",
        ),
        (Case("", (3, 4), 8, 528, activation_type="float16", precision="fp8"), Form.OFFSETS, None),
        (Case("", (3, 20), 8, 2064, activation_type="bfloat16", precision="fp8"), Form.LISTED, None),
        (
            Case("", (3, 40), 8, 528, activation_type="float16", precision="fp8"),
            Form.LISTED,
            "fp8_quantize_rows",
        ),
        (
            Case("", (33,), 8, 8208, activation_type="bfloat16", precision="fp8"),
            Form.LISTED,
            "fp8_quantize_rows",
        ),
    ],
)
def test_who_converts_the_wide_builds_activations(case, form, first):
    call = PlacedCall(case, Way(form, True), nv.Simulator("sm_90a", sm_count=2))
    plan = call.plan(kernel="hopper (wide build)")
    passes = [variant.name for variant in variants_of(plan)[:-1] if variant.name != "rearrange"]
    assert passes == [first] * bool(first)
    for _ in range(2):  # the second run overlaps the first
        plan.run()
    verify(call)


@pytest.mark.slow
@pytest.mark.parametrize("k", [112, 256, 656])
@pytest.mark.parametrize("tokens", [128, 129], ids=["one unit for each warp", "one unit more"])
@pytest.mark.parametrize("form", [Form.LISTED, Form.OFFSETS], ids=["listed", "offsets"])
def test_both_ways_of_dequantizing_wherever_k_ends(form, tokens, k):
    """Two SMs have 16 math warps, and a unit has 8 tokens. Batches then have 128 k, or else 256."""
    case = Case("", (tokens,), 8, k, spare_rows=0)
    call = PlacedCall(case, Way(form, True), nv.Simulator("sm_90a", sm_count=2, seed=k))
    plan = call.plan(kernel="hopper (wide build)")
    for _ in range(2):  # the counters must be back at zero
        call.poison()
        plan.run()
        verify(call)


@pytest.mark.slow
def test_the_early_fp8_pass_fits_on_an_sm_beside_the_wide_build():
    registers = shared_bytes = 0
    for variant in WIDE[True, "fp8"], QUANTIZE_ROWS[True]:
        resources = load_binary(variant, "sm_90a").resources
        registers += variant.constant("THREADS") * round_up(resources.registers, 8)
        shared_bytes += variant.shared_bytes + resources.static_shared_bytes + 1024
    assert registers <= 64 * 1024 and shared_bytes <= SM_SHARED_BYTES


@pytest.mark.parametrize(("tokens", "has_splits"), [(2048, False), (1280, True)])
def test_the_hosts_schedule_splits_no_tile_for_a_small_gain(tokens, has_splits):
    """These make 1.94 and 1.21 waves."""
    group = SimpleNamespace(tokens=tokens, n=4096, k=4096)
    packed = listed_schedule([group], Costs(WIDE[True, "bfloat16"]), 66, H100.l2_bytes, 4096)
    workers = list(WORKER_TILES.iter_unpack(packed[: 66 * WORKER_TILES.size]))
    assert any(first_k_tile for *_, first_k_tile in workers) == has_splits
    assert sum(tiles - (first_k_tile > 0) for *_, tiles, _, first_k_tile in workers) == tokens // 256 * 16


def test_whole_tiles_are_shared_out_evenly():
    group = SimpleNamespace(tokens=32, n=67 * 256, k=256)
    packed = listed_schedule([group], Costs(WIDE[True, "bfloat16"]), 66, H100.l2_bytes, 4096)
    assert max(tiles for *_, tiles, _, _ in WORKER_TILES.iter_unpack(packed[: 66 * WORKER_TILES.size])) == 2
