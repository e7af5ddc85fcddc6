"""Ids, sizes and layouts: all that happens around a layer's GEMMs."""

import numpy as np
import pytest
from moe.layers import (
    BFLOAT16,
    W4A4,
    W4A4_GIVEN,
    W4A16,
    assert_right,
    assert_same_bits,
    device_at,
    each_device,
    each_mode,
    random_inputs,
    random_weights,
    some_experts,
)
from operands import nans

import nvfp4_gemm as nv
from nvfp4_gemm import reference
from nvfp4_gemm.checking.placement import POISON, Placed

pytestmark = each_device

WEIGHTS = random_weights()


def on_device(device, *arrays):
    return [Placed(device, array).array for array in arrays]


def filled_by(layer, *inputs):
    out = nans(*inputs[0].shape, dtype=inputs[0].dtype)
    assert layer(*inputs, out=out) is out
    return out


@pytest.mark.slow
@each_mode
def test_an_id_of_minus_one_adds_nothing(mode, place):
    weights = random_weights(36, 16, 16)
    x, _, gains = random_inputs(3, hidden_size=16)
    ids = np.int32([[0, -1], [-1, -1], [35, 3]])
    y = filled_by(nv.MoE(*weights, device=device_at(place), **mode), x, ids, np.where(ids < 0, np.nan, gains))
    assert_right(y, (x, ids, gains), weights, **mode)
    assert_same_bits(y[1], np.zeros(16, np.float16))


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize(
    "wild",
    [np.int32([3, -2, 2**31 - 1, -(2**31)]), np.int64([2**32, 2**32 + 1, -(2**32), -(2**63)])],
    ids=str,
)
def test_wild_ids_on_the_device_add_nothing(wild, weight_on_input, place):
    device = device_at(place)
    layer = nv.MoE(*WEIGHTS, weight_on_input=weight_on_input, device=device)
    x, ids, gains = random_inputs(4)
    ids[:, 0], ids[:, 1] = -1, [0, 1, 2, 1]
    wild_ids, wild_gains = ids.astype(wild.dtype), gains.copy()
    wild_ids[:, 0], wild_gains[:, 0] = wild, [np.nan, np.inf, 1, 1]
    y = layer(x, *on_device(device, wild_ids, wild_gains))
    assert_right(y, (x, ids, gains), WEIGHTS, weight_on_input=weight_on_input)


def test_one_expert_four_times_is_that_expert_once(place):
    layer = nv.MoE(*WEIGHTS, device=device_at(place))
    x, _, _ = random_inputs(1)
    once = layer(x, [[0]], [[1.0]])
    assert_right(once, (x, np.int32([[0]]), np.float32([[1]])), WEIGHTS)
    assert_same_bits(layer(x, [[0, 0, 0, 0]], [[0.25] * 4]), once)


@each_mode
def test_no_tokens_no_slots_and_no_experts_and_then_a_normal_call(mode, place):
    layer = nv.MoE(*WEIGHTS, device=device_at(place), **mode)
    assert layer(*random_inputs(0)).shape == (0, 48)
    x, ids, gains = inputs = random_inputs()
    zeros = np.zeros_like(x)
    assert_same_bits(filled_by(layer, x, ids[:, :0], gains[:, :0]), zeros)
    assert_same_bits(filled_by(layer, x, np.full_like(ids, -1), gains), zeros)
    assert_right(filled_by(layer, *inputs), inputs, WEIGHTS, **mode)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tokens, top_k, experts, hidden_size, width, mode",
    [
        (2, 11, 3, 16, 16, W4A16),
        (33, 35, 2, 16, 16, W4A16),
        (33, 35, 2, 16, 16, W4A4 | {"weight_on_input": True}),
        (3, 4, 70, 16, 16, W4A4),
        (2, 2, 2, 2064, 16, W4A4 | {"weight_on_input": True}),
        (2, 2, 2, 528, 16, W4A16),
        (2, 2, 2, 16, 528, W4A4),
        (34, 3, 3, 16, 16, W4A4_GIVEN | {"input_scale": [0.002, 0.002, 0.01]}),
    ],
    ids=[
        "a second batch of slots",
        "more slots than lanes",
        "amax found beside the sort",
        "three sorting CTAs",
        "spans of x",
        "copied spans",
        "spans of h",
        "shared scales",
    ],
)
def test_sizes_past_each_kernels_unit_of_work(tokens, top_k, experts, hidden_size, width, mode, place):
    weights = random_weights(experts, hidden_size, width)
    inputs = x, ids, gains = random_inputs(tokens, top_k, experts, hidden_size)
    ids[-1, -1] = experts - 1
    if ids.size > 1000:
        ids[:-2, 1:] = -1  # which spares the simulator most of the GEMMs
    layer = nv.MoE(*weights, device=device_at(place), **mode)
    assert_right(filled_by(layer, x, ids, gains), inputs, weights, **mode)


@pytest.mark.slow
@each_mode
@pytest.mark.parametrize("tokens", [32, 33], ids=["one id for each sorting thread", "more"])
def test_inputs_that_the_kernel_before_the_sort_writes(tokens, mode, place):
    """Strided ones are copied by such a kernel. Those after the sort may read them while it runs."""
    device, weights = device_at(place, "hopper"), random_weights(2, 16, 16)
    inputs = _, ids, _ = random_inputs(tokens, 32, 2, 16)
    ids[:-1, 1:] = -1
    out = Placed(device, nans(tokens, 16))
    layer = nv.MoE(*weights, weight_on_input=True, device=device, **mode)
    layer(*[Placed(device, array, "transposed").array for array in inputs], out=out.array)
    assert_right(out.read(), inputs, weights, weight_on_input=True, **mode)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["padded", "misaligned", "transposed", "alternate", "upside down"])
def test_strided_arrays_give_the_same_bits(layout, place):
    device = device_at(place)
    layer = nv.MoE(*WEIGHTS, device=device)
    inputs = random_inputs()
    out = Placed(device, nans(5, 48), layout, guard_bytes=256)
    layer(*[Placed(device, array, layout).array for array in inputs], out=out.array)
    assert_same_bits(out.read(), layer(*inputs))
    around = out.read_memory()
    out.elements(around)[...] = nans(5, 48)
    assert (around == POISON).all()


def test_broadcast_inputs(place):
    device = device_at(place)
    rows = random_inputs(1, seed=2)
    views = on_device(device, *rows)
    for view in views:
        view.shape, view.strides = (4, view.shape[1]), (0, view.strides[1])
    inputs = [row.repeat(4, axis=0) for row in rows]
    y = nv.MoE(*WEIGHTS, device=device)(*views, out=nans(4, 48))
    assert y.any()
    assert_right(y, inputs, WEIGHTS)


@pytest.mark.parametrize(
    "id_type, weight_type", [("int64", "float16"), ("int8", BFLOAT16), ("int32", "float64")]
)
def test_every_type_of_ids_and_weights(id_type, weight_type, place):
    x, ids, gains = random_inputs()
    gains = gains.astype(weight_type)
    y = nv.MoE(*WEIGHTS, device=device_at(place))(x, ids.astype(id_type), gains)
    assert_right(y, (x, ids, gains.astype(np.float32)), WEIGHTS)


@pytest.mark.slow
@each_mode
def test_expert_shards_add_up_to_the_whole(mode, place):
    device = device_at(place)
    weights = random_weights(5)
    inputs = random_inputs(6, 3, 5)
    total = np.zeros((6, 48))
    rounding = np.zeros((6, 48))
    for start, stop in ((0, 2), (2, 3), (3, 5)):
        own = some_experts(weights, slice(start, stop))
        layer = nv.MoE(*own, first_expert=start, total_experts=5, device=device, **mode)
        assert (layer.experts, layer.total_experts) == (range(start, stop), 5)
        part = filled_by(layer, *inputs)
        assert_right(part, inputs, own, first_expert=start, **mode)
        total += part
        rounding += np.spacing(np.abs(part)) / 2
    truth, bound = reference.moe(*inputs, *weights, **mode)
    assert (np.abs(total - truth) <= bound + rounding).all()


@pytest.mark.slow
@pytest.mark.parametrize("mode", [W4A16, W4A4_GIVEN], ids=["W4A16", "W4A4"])
def test_bits_depend_neither_on_the_order_of_atomics_nor_on_other_tokens(mode, place):
    inputs = random_inputs(8, 4)
    first, second = (nv.MoE(*WEIGHTS, device=device_at(place, seed=seed), **mode) for seed in range(2))
    y = first(*inputs)
    assert_same_bits(second(*inputs), y)
    assert_same_bits(first(*[array[3:4] for array in inputs]), y[3:4])


@pytest.mark.slow
@each_mode
def test_a_token_of_nans_spoils_no_other(mode, place):
    layer = nv.MoE(*WEIGHTS, device=device_at(place), **mode)
    x, ids, gains = random_inputs()
    x[0], ids[0] = 0, [0, 1]
    expected = layer(x, ids, gains)
    x[0] = np.nan
    assert_same_bits(layer(x, ids, gains)[1:], expected[1:])


@pytest.mark.slow
@pytest.mark.parametrize("has_gate, dtype", [(True, np.float16), (False, BFLOAT16)])
def test_a_gemm_that_finds_the_amax_counts_only_finite_values_that_it_stores(has_gate, dtype, place):
    """The narrow build leaves the amax to a pass of its own, and its sums have the same bits."""
    gate, up, down = random_weights(width=80)
    x, ids, gains = random_inputs(21, dtype=dtype)
    x[0], ids[0] = np.nan, [0, 1]
    # Without it, the zeros that pad a tile could not raise a maximum.
    bias = {"up_bias": np.full((3, 80), 4, np.float32)}
    device, weights = device_at(place, "hopper"), (gate if has_gate else None, up, down)
    wide, narrow = (
        nv.MoE(*weights, device=device, kernel=f"hopper ({build} build)", **bias, **W4A4)(x, ids, gains)
        for build in ("wide", "narrow")
    )
    assert_same_bits(wide[1:], narrow[1:])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_a_token_has_the_same_bits_whether_or_not_it_is_sorted_and_gathered(dtype, place):
    weights = random_weights(hidden_size=144, width=48)
    inputs = random_inputs(12, top_k=3, hidden_size=144, dtype=dtype)
    biases = {"down_bias": np.random.default_rng(0).standard_normal((3, 144), np.float32)}
    device = device_at(place, "hopper")
    layers = [
        nv.MoE(*weights, device=device, kernel=f"hopper ({build} build)", **biases)
        for build in ("wide", "medium", "narrow")
    ]
    wide, *others = (layer(*inputs) for layer in layers)
    for other in others:
        assert_same_bits(other, wide)
    assert_same_bits(layers[-1](*(each[:2] for each in inputs)), wide[:2])
    if place == "simulator":
        assert [launch.entry for launch in device.launches[-2:]] == ["hopper_pairs_gemm"] * 2
