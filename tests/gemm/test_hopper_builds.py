"""Which build `hopper` takes, and how the narrow and medium ones share out their tiles."""

import numpy as np
import pytest
from moe.layers import assert_right, random_inputs, random_weights

import nvfp4_gemm as nv
from nvfp4_gemm.checking import Case, Way
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.verdict import verify
from nvfp4_gemm.kernels.gemm import plan_gemm
from nvfp4_gemm.kernels.layout.rearrange import repacked_bytes
from nvfp4_gemm.planning.problem import Form, Group, Problem, Quantized
from nvfp4_gemm.planning.views import Address, ceil_div, dense_view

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
