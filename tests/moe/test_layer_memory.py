"""A layer's weights on their way to the device, its scratch, and its launches."""

import gc
import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from gemm.test_structs import compile_assertions, layout_of
from moe.layers import (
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
)
from operands import filled, moved

import nvfp4_gemm as nv
from nvfp4_gemm.checking.placement import Placed
from nvfp4_gemm.kernels.moe import passes as moe_passes
from nvfp4_gemm.kernels.moe import route as moe_route
from nvfp4_gemm.kernels.moe import variants
from nvfp4_gemm.moe import weights as copying
from nvfp4_gemm.planning.buckets import bucket_of
from nvfp4_gemm.runtime.arrays import Array, row_major_strides
from nvfp4_gemm.runtime.device import Buffer

WEIGHTS = random_weights()
INPUTS = random_inputs(6, 3)


class Idle(nv.Simulator):
    """Records what a device is asked for, and does none of it."""

    def __init__(self, architecture):
        super().__init__(architecture)
        self.entries, self.sizes = [], []

    def allocate(self, nbytes, stream=None):
        self.sizes.append(nbytes)
        return Buffer(len(self.sizes) << 40, nbytes, self)

    def write(self, address, data, stream=None):
        self.entries.append("write")

    def load(self, variant):
        return variant.entry

    def launch(self, kernel, shape, parameters, stream=None):
        self.entries.append(kernel)


def on_device(tensor, device, layout):
    data, scales = (Placed(device, part, layout).array for part in (tensor.data, tensor.scales))
    global_scale = Placed(device, tensor.global_scale, layout).array
    return nv.NVFP4Tensor(data, scales, global_scale, scale_layout=tensor.scale_layout)


FORMS = {
    "blocked": lambda tensor, device: tensor.with_scale_layout("blocked"),
    "column-major": lambda tensor, device: moved(tensor, np.asfortranarray),
    "prepared": lambda tensor, device: tensor.prepared(device=device),
    "reversed on the device": lambda tensor, device: on_device(tensor, device, "reversed"),
    "blocked on the device": lambda tensor, device: on_device(
        tensor.with_scale_layout("blocked"), device, "padded"
    ),
}


@pytest.mark.slow
@each_device
@pytest.mark.parametrize("kernel, mode", [("portable", W4A16), ("blackwell_1cta", W4A4)])
def test_weights_in_any_form_and_in_several_chunks(kernel, mode, place, monkeypatch):
    device = device_at(place, kernel)
    expected = nv.MoE(*WEIGHTS, device=device, **mode)(*INPUTS)
    assert_right(expected, INPUTS, WEIGHTS, **mode)
    monkeypatch.setattr(copying, "_CHUNK_BYTES", 1600)  # one expert of gate and up, and two of down
    forms = [*FORMS.values(), lambda tensor, device: tensor]
    for three_forms in (forms[:3], forms[3:]):
        given = [form(tensor, device) for form, tensor in zip(three_forms, WEIGHTS, strict=True)]
        assert_same_bits(nv.MoE(*given, device=device, **mode)(*INPUTS), expected)


@each_device
def test_biases_and_scales_on_the_device(place):
    device = device_at(place)
    random = np.random.default_rng(0)
    numbers = {
        "gate_bias": random.standard_normal((3, 32)).astype(np.float16),
        "down_bias": random.standard_normal((3, 48), np.float32),
        "input_scale": np.float32([0.002, 0.004, 0.003]),
    }
    placed = {name: Placed(device, values, "reversed").array for name, values in numbers.items()}
    assert_right(nv.MoE(*WEIGHTS, **W4A4, **placed)(*INPUTS), INPUTS, WEIGHTS, **W4A4, **numbers)


def test_a_layer_keeps_none_of_its_arguments():
    weights = [moved(tensor, np.copy) for tensor in WEIGHTS]
    layer = nv.MoE(*weights, device=device_at("simulator"))
    arrays = [weakref.ref(part) for tensor in weights for part in (tensor.data, tensor.scales)]
    del weights
    gc.collect()
    assert not any(array() is not None for array in arrays)
    assert_right(layer(*INPUTS), INPUTS, WEIGHTS)


@pytest.mark.slow
def test_construction_copies_no_whole_stack():
    up, down = filled(64, 1024, 1024), filled(64, 1024, 1024)
    gate = moved(up, np.asfortranarray)
    device = Idle("sm_90a")
    tracemalloc.start()
    nv.MoE(gate, up, down, device=device)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    own, *temporary = device.sizes
    assert own == pytest.approx(3 * (up.data.nbytes + up.scales.nbytes), rel=0.001)
    assert max(peak, *temporary) < up.data.nbytes / 4


@pytest.mark.parametrize(
    "architecture, mode, expected",
    [
        ("sm_90a", W4A16, "sort gather hopper_gemm hopper_gemm sum"),
        ("sm_90a", W4A4_GIVEN, "sort quantize hopper_gemm quantize_hidden hopper_gemm sum"),
        ("sm_90a", W4A4, "sort find_amax quantize hopper_gemm quantize_hidden hopper_gemm sum"),
        (
            "sm_80",
            W4A4,
            "sort find_amax quantize portable_gemm find_hidden_amax quantize_hidden portable_gemm sum",
        ),
    ],
)
def test_a_call_is_kernels_alone_and_one_loan_of_scratch(architecture, mode, expected):
    device = Idle(architecture)
    layer = nv.MoE(*WEIGHTS, device=device, **mode)
    x, *routing = (Placed(device, array).array for array in random_inputs(3000, 8))
    out = Placed(device, np.zeros((3000, 48), np.float16)).array
    device.entries.clear()
    device.sizes.clear()
    layer(x, *routing, out=out)
    assert [entry.removeprefix("moe_") for entry in device.entries] == expected.split()
    assert device.sizes == [layer.scratch_bytes(3000, 8)]


def documented_scratch(layer, facts, rows, computed_scales):
    """The table in docs/dev/workspace.md. Return a least and a most, as some parts are only bounded."""
    hidden_size, width, experts = layer.hidden_size, layer.expert_width, len(layer.experts)
    least = rows * (2 * hidden_size + 2 * width + 4) + 4 * experts + 8 * facts.sm_count
    least += 132 * experts * computed_scales
    if facts.architecture == "sm_100a" and layer.quantize_activations:
        least += rows * (16 * -(-width // 32) + width // 16)
        least += 512 * (rows // 128 + experts) * (-(-hidden_size // 64) + -(-width // 64))
    cut_tiles = 2 * 2**18 * (facts.sm_count // 2 - 1) if facts.architecture == "sm_90a" else 0
    return least, least + cut_tiles + 4096


@each_mode
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_100a"])
def test_scratch_follows_the_formula(architecture, mode):
    device = Idle(architecture)
    device.facts = replace(device.facts, sm_count=20)
    up, down = filled(10, 400, 1040), filled(10, 1040, 400)
    layer = nv.MoE(up, up, down, device=device, **mode)
    assert layer.scratch_bytes(0, 8) == 0
    for tokens, top_k in ((1, 1), (33, 6), (4096, 8), (10**6, 8)):
        least, most = documented_scratch(layer, device.facts, bucket_of(tokens) * top_k, 2 * (mode is W4A4))
        assert least <= layer.scratch_bytes(tokens, top_k) <= most


@pytest.mark.parametrize(
    "variant, record, more",
    [
        (variants.SORT, moe_passes.SORT, []),
        (variants.GATHER, moe_passes.PASS, []),
        (
            variants.ROUTE,
            moe_route.ROUTER,
            [f"k{name.title()} == {code}" for code, name in enumerate(moe_route.SCORINGS)],
        ),
    ],
    ids=["Sort", "Pass", "Router"],
)
def test_the_host_and_the_kernels_agree_on_structs(variant, record, more):
    conditions = [*layout_of(record), f"sizeof({record.name}) == {record.nbytes}", *more]
    assert compile_assertions(variant, None, conditions).cubin


@pytest.mark.parametrize(
    "tokens, expected",
    [
        (1, "hopper_pairs_gemm hopper_pairs_gemm"),
        (32, "sort gather hopper_narrow_gemm hopper_narrow_gemm sum"),
        (512, "sort hopper_medium_gemm hopper_medium_gemm sum"),
        (4096, "sort gather hopper_gemm hopper_gemm sum"),
    ],
)
def test_the_launches_of_a_qwen3_layer_on_hopper(tokens, expected):
    device = Idle("sm_90a")

    def new(dtype, item_bytes, *shape):
        address = device.allocate(0).address
        return Array(address, dtype, item_bytes, shape, row_major_strides(shape, item_bytes), device, None)

    def stack(n, k):
        data, scales = new("uint8", 1, 128, n, k // 2), new("uint8", 1, 128, n * k // 16)
        return nv.NVFP4Tensor(data, scales, scale_layout="blocked")

    layer = nv.MoE(stack(768, 2048), stack(768, 2048), stack(2048, 768))
    x, out = (new("bfloat16", 2, tokens, 2048) for _ in range(2))
    device.entries.clear()
    layer(x, new("int32", 4, tokens, 8), new("float32", 4, tokens, 8), out=out)
    assert [entry.removeprefix("moe_") for entry in device.entries] == expected.split()
