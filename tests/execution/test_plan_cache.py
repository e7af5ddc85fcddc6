"""Calls that share a launch plan: with other arrays, and with other token counts of one bucket."""

import copy
import functools
import itertools

import numpy as np
import pytest
from gemm.devices import simulator_for
from moe.layers import (
    W4A4,
    W4A16,
    assert_right,
    assert_same_bits,
    device_at,
    each_device,
    random_inputs,
    random_weights,
)
from operands import assert_equal, decoded, moved, nans, product, random_tensor, routed_product

import nvfp4_gemm as nv
from nvfp4_gemm.checking.placement import POISON, Placed, poisoned_output
from nvfp4_gemm.execution import binding, plan_cache
from nvfp4_gemm.execution.operands import read_array
from nvfp4_gemm.gemm import functions
from nvfp4_gemm.kernels.dispatch import refusal
from nvfp4_gemm.planning.buckets import MOST_BUCKETED_TOKENS, bucket_of
from nvfp4_gemm.runtime.arrays import leading_slice

WEIGHTS = random_tensor(2, 24, 80)


@pytest.fixture(autouse=True)
def plans():
    plan_cache.clear()
    return plan_cache._plans


def placed(device, values, layout="dense"):
    """The allocation ends where the array does, so the simulator sees any access to a further row."""
    if isinstance(values, nv.NVFP4Tensor):
        return moved(values, lambda part: Placed(device, part, layout).array)
    return Placed(device, values, layout).array


def written(output):
    """Return an output's elements, having checked that every byte around them is untouched."""
    memory = output.read_memory()
    values = output.elements(memory).copy()
    output.elements(memory)[...] = nans(*values.shape, dtype=values.dtype)
    assert (memory == POISON).all()
    return values


def test_buckets_are_few_and_tight():
    counts = np.arange(MOST_BUCKETED_TOKENS + 100)
    buckets = np.array([bucket_of(int(count)) for count in counts])
    assert (np.diff(buckets) >= 0).all() and (counts <= buckets).all() and (4 * buckets <= 5 * counts).all()
    assert len(set(buckets[:8193])) == 49


KERNELS = [
    "hopper (wide build)",
    "hopper (medium build)",
    "hopper (narrow build)",
    "hopper (relay build)",
    "portable",
]
KERNELS += ["blackwell_1cta", "blackwell_2cta", "blackwell_rtx"]


@each_device
@pytest.mark.parametrize(
    "kernel, kind",
    [*itertools.product(KERNELS, ["rows", "blocked"]), *itertools.product(KERNELS[:3], ["float16"])],
)
@pytest.mark.slow
def test_one_plan_serves_every_count_of_a_bucket(kind, kernel, place, plans):
    device = device_at(place, kernel.partition(" ")[0])
    if reason := refusal(kernel, device.facts, "nvfp4"):
        pytest.skip(reason)
    b = WEIGHTS.prepared(device=device)
    plans.clear()
    for tokens in (19, 17, 20, 131, 129):
        host = random_tensor(tokens, 80)
        a = decoded(host).astype(kind) if kind == "float16" else host.with_scale_layout(kind)
        # The last offset lies in the bucket but past the call's rows, so the kernel must clamp it.
        offsets, out = (
            np.int32([0, 5, bucket_of(tokens)]),
            poisoned_output(device, (tokens, 24), "float16", "dense"),
        )
        nv.expert_gemm(placed(device, a, "padded"), b, placed(device, offsets), out=out.array, kernel=kernel)
        assert_equal(written(out), routed_product(host, WEIGHTS, [0, 5, tokens]))
    assert len(plans) == 2


@pytest.mark.slow
@each_device
@pytest.mark.parametrize(
    "kernel, kind",
    [
        *itertools.product(KERNELS, ["nvfp4"]),
        *itertools.product(KERNELS[:5], ["float16"]),
        *itertools.product(KERNELS[:2], ["fp8"]),
    ],
)
def test_no_row_between_the_calls_and_its_buckets_is_read(kind, kernel, place):
    """In FP8, the wide build rounds the first count's rows itself, and a pass rounds the second's."""
    device = device_at(place, kernel.partition(" ")[0])
    if reason := refusal(kernel, device.facts, "nvfp4"):
        pytest.skip(reason)
    w, keywords = random_tensor(24, 80), {"kernel": kernel, "precision": "fp8" if kind == "fp8" else "exact"}
    dense, stacked = w.prepared(device=device), WEIGHTS.prepared(device=device)
    for tokens in (17, 65):
        host = random_tensor(tokens, 80)
        a = host if kind == "nvfp4" else decoded(host).astype(np.float16)
        for call in (
            functools.partial(nv.linear, w=dense),
            functools.partial(nv.expert_gemm, b=stacked, offsets=np.int32([0, 5, tokens])),
        ):
            expected = call(a, out=nans(tokens, 24), device=device, **keywords)  # host arrays have no bucket
            if "offsets" in call.keywords:
                call.keywords["offsets"] = placed(device, call.keywords["offsets"])
            out = poisoned_output(device, (tokens, 24), "float16", "dense")
            call(placed(device, a, "padded"), out=out.array, **keywords)
            assert_same_bits(written(out), expected)


@pytest.mark.parametrize("kernel", ["blackwell_1cta", "blackwell_2cta"])
def test_a_buckets_plan_has_the_blackwell_boxes_of_all_its_counts(kernel, plans):
    device = nv.Simulator("sm_100a", sm_count=2)
    b = WEIGHTS.prepared(device=device)
    plans.clear()
    for tokens in (44, 48, 176, 192, 321, 384):
        a, out = random_tensor(tokens, 80), poisoned_output(device, (tokens, 24), "float16", "dense")
        offsets = placed(device, np.int32([0, 0, tokens]))
        nv.expert_gemm(placed(device, a, "padded"), b, offsets, out=out.array, kernel=kernel)
        assert_equal(written(out), routed_product(a, WEIGHTS, [0, 0, tokens]))
    assert len(plans) == 3


@each_device
@pytest.mark.parametrize(
    "kernel, mode",
    [
        ("hopper", W4A16),
        pytest.param("hopper", {"precision": "fp8"}, marks=pytest.mark.slow),
        *(
            pytest.param(kernel, W4A4, marks=pytest.mark.slow)
            for kernel in ("portable", "blackwell_1cta", "blackwell_rtx")
        ),
    ],
)
def test_layers_and_counts_share_a_plan(kernel, mode, place, plans):
    device = device_at(place, kernel)
    weights = [random_weights(seed=seed) for seed in range(2)]
    layers = [nv.MoE(*each, device=device, **mode) for each in weights]
    plans.clear()
    for turn, tokens in enumerate((19, 17, 20)):
        inputs, out = random_inputs(tokens), poisoned_output(device, (tokens, 48), "float16", "dense")
        layers[turn % 2](*[placed(device, array) for array in inputs], out=out.array)
        assert_right(written(out), inputs, weights[turn % 2], **mode)
    assert len(plans) == 1


@pytest.mark.slow
@each_device
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_bucket_may_have_more_blocks_of_scales_than_the_call(kernel, place):
    device, tokens = device_at(place, kernel.partition(" ")[0]), 1025
    if reason := refusal(kernel, device.facts, "nvfp4"):
        pytest.skip(reason)
    host, out = random_tensor(tokens, 80), poisoned_output(device, (tokens, 24), "float16", "dense")
    a, offsets = (
        placed(device, host.with_scale_layout("blocked"), "padded"),
        np.int32([0, 900, bucket_of(tokens)]),
    )
    nv.expert_gemm(a, WEIGHTS.prepared(device=device), placed(device, offsets), out=out.array, kernel=kernel)
    assert_equal(written(out), routed_product(host, WEIGHTS, [0, 900, tokens]))


@pytest.mark.parametrize("most_kept, encoded_again", [(256, False), (1, True)])
def test_tensor_maps_are_kept_for_each_address_and_count(most_kept, encoded_again, monkeypatch):
    monkeypatch.setattr(binding, "_MOST_MAPS_KEPT", most_kept)
    device, w = simulator_for("hopper"), random_tensor(24, 128)
    weights = w.prepared(device=device)
    hosts = [decoded(random_tensor(20, 128, seed=seed)).astype(np.float16) for seed in range(2)]
    buffers = [placed(device, host) for host in hosts]

    def call(buffer, tokens):
        out, before = poisoned_output(device, (tokens, 24), "float16", "dense"), len(device.tensor_maps)
        x = leading_slice(buffers[buffer], 0, tokens)
        nv.linear(x, weights, out=out.array, kernel="hopper (split-K build)")
        assert_equal(written(out), product(hosts[buffer][:tokens], w))
        return len(device.tensor_maps) > before

    calls = [(0, 17), (1, 17), (0, 20)]
    assert all(call(*each) for each in calls)
    assert [call(*each) for each in calls] == [encoded_again] * 3


@each_device
def test_the_router_shares_a_plan(place, plans):
    device = device_at(place)
    for tokens in (35, 33, 40):
        logits = np.random.default_rng(tokens).standard_normal((tokens, 6), np.float32)
        ids, weights = (
            poisoned_output(device, (tokens, 2), dtype, "dense") for dtype in ("int32", "float32")
        )
        nv.route(placed(device, logits), 2, out=(ids.array, weights.array))
        expected_ids, expected_weights = nv.route(logits, 2)
        np.testing.assert_array_equal(written(ids), expected_ids)
        np.testing.assert_allclose(written(weights), expected_weights, rtol=1e-5)
    assert len(plans) == 1


@each_device
@pytest.mark.parametrize("layout", ["misaligned", "transposed", "upside down"])
@pytest.mark.slow
def test_rows_that_are_copied_or_out_of_order_get_a_plan_for_each_count(layout, place, plans):
    device = device_at(place)
    layer = nv.MoE(*random_weights(), device=device)
    inputs = random_inputs(20)
    expected = layer(*inputs)
    plans.clear()
    for tokens in (19, 17, 19):
        x, *routing = (array[:tokens] for array in inputs)
        out = poisoned_output(device, x.shape, "float16", layout)
        layer(placed(device, x, layout), *[placed(device, array) for array in routing], out=out.array)
        assert_same_bits(written(out), expected[:tokens])
    assert len(plans) == 2


class Gemm:
    """A call that has been made once, to be made again with some arguments changed."""

    def __init__(self):
        self.device = device = simulator_for("portable")
        self.rows = Placed(device, np.ones((60, 80), np.float16)).array
        self.arguments = {
            "a": leading_slice(self.rows, 0, 19),
            "b": random_tensor(1, 80, 80).prepared(device=device),
            "offsets": placed(device, np.int32([0, 19])),
            "out": leading_slice(self.rows, 19, 38),
            "alpha": 1.0,
        }
        self()

    def __call__(self, **changes):
        return nv.expert_gemm(**self.arguments | changes)


def test_a_known_signature_is_not_read_again(monkeypatch):
    reads, read = [], functions.stacked_call
    monkeypatch.setattr(functions, "stacked_call", lambda *given: reads.append(given) or read(*given))
    gemm = Gemm()
    gemm(a=leading_slice(gemm.rows, 40, 60), out=leading_slice(gemm.rows, 20, 40))
    assert len(reads) == 1 and len(gemm.device.launches) >= 2


@pytest.mark.parametrize(
    "change, error, message",
    [
        (
            lambda rows: {"out": leading_slice(rows, 19, 39)},
            ValueError,
            r"\(20, 80\); the product is \(19, 80\)",
        ),
        (lambda rows: {"out": leading_slice(rows, 18, 37)}, ValueError, "out overlaps a"),
        (
            lambda rows: {"a": leading_slice(rows, 0, 20), "out": leading_slice(rows, 19, 39)},
            ValueError,
            "overlaps",
        ),
        (lambda rows: {"alpha": True}, TypeError, "alpha has dtype bool"),
    ],
    ids=["rows of the same bucket", "overlap", "overlap by the last row", "True for 1.0"],
)
def test_a_known_signature_hides_no_error(change, error, message):
    gemm = Gemm()
    launches = len(gemm.device.launches)
    with pytest.raises(error, match=message):
        gemm(**change(gemm.rows))
    assert len(gemm.device.launches) == launches


def test_interleaved_arrays_are_read_again_only_when_they_lie_differently(monkeypatch):
    reads, read = [], functions.stacked_call
    monkeypatch.setattr(functions, "stacked_call", lambda *given: reads.append(given) or read(*given))
    gemm = Gemm()

    def call_on_columns(a_start, out_start):
        matrix = Placed(gemm.device, np.ones((19, 240), np.float16))
        a, out = copy.copy(matrix.array), copy.copy(matrix.array)
        for columns, start in (a, a_start), (out, out_start):
            columns.address += 2 * start
            columns.shape = 19, 80
        before = len(reads)
        gemm(a=a, out=out)
        assert (matrix.elements(matrix.read_memory())[:, out_start : out_start + 80] == expected).all()
        return len(reads) - before

    expected = read_array(gemm.arguments["out"], gemm.device, gemm.device.stream(None))
    assert [call_on_columns(0, 80) for _ in range(3)] == [1, 1, 0]
    with pytest.raises(ValueError, match="out overlaps a"):
        call_on_columns(0, 72)
    assert [call_on_columns(*starts) for starts in ((80, 160), (80, 0))] == [0, 1]
    with pytest.raises(ValueError, match="out overlaps a"):
        call_on_columns(72, 0)


@pytest.mark.slow
def test_a_long_list_of_known_layouts_is_still_checked_for_overlap(plans):
    """So many arrays are sorted by NumPy."""
    device, groups, weights = simulator_for("portable"), 40, random_tensor(8, 16)
    values = np.ones((2, 16), np.float16)
    a_list = [placed(device, values) for _ in range(groups)]
    b_list = [weights.prepared(device=device) for _ in range(groups)]

    def call_on_columns(starts):
        matrix = Placed(device, nans(2, 8 * groups, dtype=np.float16))
        out = [copy.copy(matrix.array) for _ in starts]
        for columns, start in zip(out, starts, strict=True):
            columns.address += 2 * start
            columns.shape = 2, 8
        nv.grouped_gemm(a_list, b_list, out=out, kernel="portable", device=device)
        assert_equal(matrix.elements(matrix.read_memory()), np.tile(product(values, weights), groups))

    starts = list(range(0, 8 * groups, 8))
    call_on_columns(starts)
    known = len(plans)
    call_on_columns(starts)
    assert len(plans) == known
    with pytest.raises(ValueError, match=r"out\[3[79]\] overlaps out\[3[79]\]"):
        call_on_columns([*starts[:-1], starts[-3]])


def test_an_error_names_the_real_count():
    device = simulator_for("portable")
    layer = nv.MoE(*random_weights(), device=device)
    arrays = [placed(device, array) for array in random_inputs(17, hidden_size=32)]
    with pytest.raises(ValueError, match=r"x has shape \(17, 32\)"):
        layer(*arrays, out=placed(device, nans(17, 32)))


def test_arrays_that_were_one_in_an_earlier_call_may_be_two():
    device = simulator_for("portable")
    hosts = [random_tensor(8, 32, seed=seed) for seed in range(2)]
    tensors = [placed(device, host) for host in hosts]
    for first, second in ((0, 0), (0, 1), (1, 0), (1, 1)):
        out = poisoned_output(device, (8, 8), "float16", "dense")
        nv.grouped_gemm([tensors[first]], [tensors[second]], out=[out.array])
        assert_equal(written(out), product(hosts[first], hosts[second]))


def test_the_cache_is_bounded(plans, monkeypatch):
    monkeypatch.setattr(plan_cache, "_MOST_PLANS", 3)
    device = simulator_for("portable")
    for rows in range(1, 6):
        nv.plan_grouped_gemm([random_tensor(rows, 16)], [random_tensor(1, 16)], device=device)
    assert len(plans) == 3
