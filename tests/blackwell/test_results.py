"""Both kernels give the reference's bits, on the task's shapes and at the corners of their own design."""

import pytest
from blackwell.running import CTAS, run, run_after_router, simulator

from nvfp4_gemm.checking import Case
from nvfp4_gemm.leaderboard import TEST_SHAPES
from nvfp4_gemm.planning.problem import Form

pytestmark = pytest.mark.parametrize("kernel", CTAS)

STACKED_FORMS = pytest.mark.parametrize("form", [Form.OFFSETS, Form.COUNTS], ids=lambda form: form.name)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "workers"), [(1, None), (2, 1), (3, 2)])
@pytest.mark.parametrize("number", range(len(TEST_SHAPES)))
def test_the_tasks_shapes_in_one_launch_with_no_copy(kernel, number, seed, workers):
    device = simulator(kernel, workers, seed=100 * number + seed)
    plan = run(Case(f"task {seed}", *TEST_SHAPES[number], "task", out_layout="dense"), kernel, device)
    assert (len(device.launches), plan.staged, plan.scratch_bytes) == (1, (), 0)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_103a", "sm_100f", "sm_110"])
@pytest.mark.parametrize("form", [Form.LISTED, Form.OFFSETS], ids=lambda form: form.name)
def test_the_rest_of_the_family(kernel, form, architecture):
    run(Case("family", (250, 9), 136, 288), kernel, simulator(kernel, 1, architecture=architecture), form)


def test_nan_padding_past_k_reaches_no_sum(kernel):
    """A case pads blocked scales with NaN. Every tail is here, and some under two SF blocks of tokens."""
    tails = (*range(16, 257, 16), 272, 288, 304)
    case = Case("tails", tuple(130 if k % 80 == 16 else 5 for k in tails), 8, tails, input_layout="padded")
    device = simulator(kernel, 1)
    plan = run(case, kernel, device)
    assert (len(device.launches), plan.staged) == (1, ())
    assert device.launches[0].busiest("mmas") == sum(-(-k // 64) for k in tails)


@pytest.mark.slow
@STACKED_FORMS
@pytest.mark.parametrize("scale_layout", ["blocked", "rows"])
def test_experts_that_start_anywhere_in_an_atom(kernel, form, scale_layout):
    case = Case("experts", (3, 0, 130, 127, 1), 136, 96, scale_layout=scale_layout, factors="device", runs=2)
    device = simulator(kernel, 2, seed=form)
    plan = run(case, kernel, device, form)
    builds_atoms = form == Form.OFFSETS or scale_layout == "rows"
    assert plan.staged == (("b.scales",) if scale_layout == "rows" else ())
    assert len(device.launches) == case.runs * (1 + builds_atoms + len(plan.staged))


@STACKED_FORMS
def test_sizes_from_the_kernel_before(kernel, form):
    run_after_router(Case("routed", (3, 0, 20), 24, 64), kernel, simulator(kernel, 2), form)


@STACKED_FORMS
def test_an_expert_with_no_tokens_costs_no_weights(kernel, form):
    received = []
    for tokens in ((9, 20), (0, 9, 0, 0, 20, 0)):
        device = simulator(kernel, 2)
        run(Case("sparse", tokens, 256, 256), kernel, device, form)
        received.append(device.launches[-1].total("bytes_received"))
    assert received[0] == received[1]


@pytest.mark.parametrize("seed", range(2))
def test_accumulators_that_share_columns(kernel, seed):
    """In this order, neighbours overlap by 96 columns, by 16, by 32, and just not."""
    tokens = (256, 250, 176, 240, 208, 208, 224, 33, 256)
    case = Case("overlap", tokens, 40, tuple(range(144, 0, -16)))
    run(case, kernel, simulator(kernel, 1, seed))


@pytest.mark.parametrize("form", Form, ids=lambda form: form.name)
def test_tiles_that_start_in_the_middle_of_an_sf_block(kernel, form):
    """An even cut falls at 192 tokens. The tile after it takes two MMAs, unless it has 192 tokens too."""
    device = simulator(kernel, 1)
    run(Case("mid SF block", (321, 257, 320, 560), 24, 336), kernel, device, form)
    widths = (192, 64, 80), (192, 64, 16), (192, 64, 64), (192, 192, 176)
    assert device.launches[-1].total("mma_volume") == sum(map(sum, widths)) * 128 * CTAS[kernel] * 384


@pytest.mark.parametrize("seed", range(2))
def test_stages_of_changing_size_wrap_round_the_pipeline(kernel, seed):
    case = Case("pipeline", (1, 256, 40, 140, 9), 8, (3104, 1536, 1296, 1040, 768))
    run(case, kernel, simulator(kernel, 1, seed))


@pytest.mark.slow
def test_a_table_too_large_for_the_parameters(kernel):
    plan = run(Case("many", (1, 20, 3) * 13, 8, 32, runs=2), kernel, simulator(kernel, 3))
    assert plan.scratch_bytes > 0


def test_eight_groups_with_five_maps_each_fit_in_the_parameters(kernel):
    device = simulator(kernel, 4)
    plan = run(Case("eight", (257,) * 8, 8, 32), kernel, device)
    assert (len(device.tensor_maps), plan.scratch_bytes) == (40, 0)
