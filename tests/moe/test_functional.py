"""A layer on the caller's memory, and warming one up."""

import numpy as np
import pytest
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
from moe.test_layer_memory import Idle
from operands import filled

import nvfp4_gemm as nv
from nvfp4_gemm import checking
from nvfp4_gemm.checking.placement import POISON, Placed, poisoned_output
from nvfp4_gemm.execution import first_use
from nvfp4_gemm.runtime.arrays import Array, row_major_strides

WEIGHTS, INPUTS = random_weights(), random_inputs(17)
RANDOM = np.random.default_rng(0)
BIASES = {
    f"{name}_bias": RANDOM.standard_normal((3, n), np.float32)
    for name, n in (("gate", 32), ("up", 32), ("down", 48))
}


def poisoned_bytes(device, nbytes, layout="dense"):
    return poisoned_output(device, (nbytes,), "uint8", layout)


@each_device
@each_mode
def test_a_call_stays_within_the_callers_scratch_and_borrows_none(mode, place, monkeypatch):
    device = device_at(place, "hopper")
    layer = nv.MoE(*WEIGHTS, device=device, **mode)
    scratch = poisoned_bytes(device, layer.scratch_bytes(17, 2))
    monkeypatch.setattr(device, "borrow", lambda *_, **__: pytest.fail("it borrowed memory"))
    for tokens in (17, 3):
        inputs = [array[:tokens] for array in INPUTS]
        out = poisoned_output(device, (tokens, 48), "float16", "dense")
        layer(*[Placed(device, array).array for array in inputs], out=out.array, scratch=scratch.array)
        assert_right(out.read(), inputs, WEIGHTS, **mode)
    memory = scratch.read_memory()
    assert (scratch.elements(memory) != POISON).any()
    scratch.elements(memory)[...] = POISON
    assert (memory == POISON).all()


@pytest.mark.parametrize(
    "scratch, message",
    [
        (lambda device, x: poisoned_bytes(device, 1000).array, "scratch has 1000 bytes, and this call needs"),
        (lambda device, x: poisoned_bytes(device, 10**5, "alternate").array, "scratch .* must be contiguous"),
        (lambda device, x: poisoned_bytes(device, 10**5, "misaligned").array, "multiple of 16 bytes"),
        (lambda device, x: np.empty(10**5, np.uint8), "scratch is on the host"),
        (lambda device, x: Array(x.address, "uint8", 1, (10**5,), (1,), device, x), "scratch overlaps"),
    ],
    ids=["small", "strided", "misaligned", "on the host", "on an operand"],
)
def test_scratch_that_will_not_do_is_refused_every_time(scratch, message):
    device = device_at("simulator")
    layer = nv.MoE(*WEIGHTS, device=device)
    x, *routing = (Placed(device, array).array for array in INPUTS)
    out, launches = poisoned_output(device, x.shape, "float16", "dense"), len(device.launches)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            layer(x, *routing, out=out.array, scratch=scratch(device, x))
    assert len(device.launches) == launches


@each_mode
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_100a"])
def test_scratch_for_more_tokens_serves_fewer(architecture, mode):
    up, down = filled(128, 16, 64), filled(128, 64, 16)
    layer = nv.MoE(up, up, down, device=Idle(architecture), **mode)
    sizes = [layer.scratch_bytes(tokens, 8) for tokens in (*range(70), *range(70, 70_000, 997))]
    assert sizes == sorted(sizes)


@each_device
@pytest.mark.parametrize("kernel", ["portable", "blackwell_1cta"])
@pytest.mark.parametrize("is_gated", [True, False], ids=["gated", "no gate"])
def test_unpacking_gives_back_every_argument(is_gated, kernel, place):
    device = device_at(place, kernel)
    given = dict(zip(("gate", "up", "down"), WEIGHTS, strict=True)) | BIASES
    given |= {"input_scale": np.float32([1, 2, 3]), "hidden_scale": np.float32([4, 5, 6])}
    if not is_gated:
        del given["gate"], given["gate_bias"]
    layer = nv.MoE(**{"gate": None} | given, quantize_activations=True, device=device)
    packed = layer.copy_weights(poisoned_bytes(device, layer.functional.weight_bytes).array)
    found = layer.functional.unpack(packed)
    assert set(layer.functional.weight_names) == set(given) == {k for k, v in found.items() if v is not None}
    for name, value in given.items():
        for part in ("data", "scales", "global_scale") if isinstance(value, nv.NVFP4Tensor) else ("real",):
            np.testing.assert_array_equal(getattr(found[name], part), getattr(value, part), strict=True)


@pytest.mark.slow
@each_device
def test_packing_replaces_the_weights_in_place(place):
    device, others = device_at(place), random_weights(seed=1)
    layer = nv.MoE(*WEIGHTS, device=device, down_bias=BIASES["down_bias"])
    functional = layer.functional
    packed = layer.copy_weights(poisoned_bytes(device, functional.weight_bytes).array)
    assert_same_bits(functional(packed, *INPUTS), layer(*INPUTS))
    functional.pack(*others, down_bias=-BIASES["down_bias"], out=packed)
    assert_right(functional(packed, *INPUTS), INPUTS, others, down_bias=-BIASES["down_bias"])
    assert_right(layer(*INPUTS), INPUTS, WEIGHTS, down_bias=BIASES["down_bias"])


@pytest.mark.parametrize(
    "weights, more, message",
    [
        (random_weights(experts=2), {}, "These weights have E=2, .* but the layer has E=3"),
        ((None, *WEIGHTS[1:]), {}, "with up, down, but the layer has .* with gate, up, "),
        (WEIGHTS, {"down_bias": BIASES["down_bias"]}, "down_bias, hidden_scale, but the layer has"),
        (random_weights(seed=1), {"hidden_scale": 0.0}, "hidden_scale is 0.0"),
    ],
    ids=["shape", "no gate", "a bias", "a bad scale"],
)
def test_weights_that_do_not_fit_leave_the_buffer_as_it_was(weights, more, message):
    device = device_at("simulator")
    layer = nv.MoE(*WEIGHTS, device=device, **W4A4_GIVEN)
    packed = poisoned_bytes(device, layer.functional.weight_bytes)
    scales = {"input_scale": 1.0, "hidden_scale": 1.0} if weights[0] else {}
    with pytest.raises(ValueError, match=message):
        layer.functional.pack(*weights, out=packed.array, **scales | more)
    assert (packed.read_memory() == POISON).all()


def test_a_buffer_of_another_size_or_device_is_refused():
    device = device_at("simulator")
    functional = nv.MoE(*WEIGHTS, device=device).functional
    with pytest.raises(ValueError, match=f"packed has 16 bytes; .* take {functional.weight_bytes}"):
        functional(np.zeros(4, np.float32), *INPUTS)
    with pytest.raises(ValueError, match="packed is on a simulated sm_90a, but the layer is on"):
        functional(poisoned_bytes(nv.Simulator("sm_90a"), functional.weight_bytes).array, *INPUTS)


def test_layers_that_compute_alike_have_equal_functionals():
    device = Idle("sm_80")
    first, same, *others = (
        nv.MoE(*random_weights(seed=seed), **{"device": device} | options).functional
        for seed, options in enumerate(
            [{}, {}, W4A4, {"activation": "relu2"}, {"total_experts": 9}, {"device": Idle("sm_80")}]
        )
    )
    assert first == same and hash(first) == hash(same) and first not in others


class Untested(Idle):
    untested = "Example GPU"

    def __init__(self, architecture):
        super().__init__(architecture)
        self.loaded = set()

    def load(self, variant):
        self.loaded.add(variant.name)
        return super().load(variant)


@pytest.mark.parametrize("mode", [W4A16, W4A4, W4A4_GIVEN])
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_100a"])
def test_after_warming_up_no_count_loads_or_checks_anything(architecture, mode, monkeypatch, tmp_path):
    checks = []
    monkeypatch.setattr(checking, "prove_layer", lambda kernel, _, **build: checks.append((kernel, build)))
    monkeypatch.setattr(first_use, "_record_path", lambda check, *_: tmp_path / str(hash(check)))
    monkeypatch.setattr(first_use, "_proved", set())
    device, up, down = Untested(architecture), filled(64, 256, 1024), filled(64, 1024, 256)
    layer = nv.MoE(up, up, down, device=device, **mode)
    layer.warm_up("bfloat16")
    warmed, device.loaded, checked = device.loaded, set(), len(checks)

    def new(dtype, item_bytes, *shape):
        address = device.allocate(0).address
        return Array(address, dtype, item_bytes, shape, row_major_strides(shape, item_bytes), device, None)

    for tokens in (1, 9, 100, 200, 400, 1000, 10**4, 10**5):
        x, out = (new("bfloat16", 2, tokens, 1024) for _ in range(2))
        layer(x, new("int64", 8, tokens, 4), new("float32", 4, tokens, 4), out=out)
    # In W4A16, the only count with few enough tiles for the relay build goes to the kernels for a few pairs.
    needless = {name for name in warmed if name == "rearrange" or ("relay" in name and mode is W4A16)}
    assert device.loaded == warmed - needless and len(checks) == checked > 0


def test_warming_up_takes_only_the_dtypes_of_x():
    with pytest.raises(TypeError, match="Use float16 or bfloat16"):
        nv.MoE(*WEIGHTS, device=Idle("sm_80")).warm_up(np.float32)
