"""Random problems. A seed and the kind of device settle everything about one."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from random import Random
from typing import get_args

import numpy as np

import nvfp4_gemm as nv
from nvfp4_gemm.checking import Case, LayerCase, MismatchError, Way, run_case, run_linear_case
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.layer_case import FP8_LAYER_WAYS, LAYER_WAYS
from nvfp4_gemm.checking.layer_runner import run_layer_case
from nvfp4_gemm.checking.placement import Layout, Placed, poisoned_output
from nvfp4_gemm.checking.verdict import verify
from nvfp4_gemm.kernels.dispatch import runnable_kernels
from nvfp4_gemm.kernels.linear import SPLIT_K_BUILD, SPLITTING_KERNEL
from nvfp4_gemm.planning.problem import ATOM_ROWS, FLOAT_TYPES, SCALE_K, Form
from nvfp4_gemm.runtime.arrays import numpy_dtype
from nvfp4_gemm.runtime.device import Device

LAYOUTS = ("dense", "padded", *get_args(Layout))  # those that need no staging come twice as often

# Values in a problem's operands and results, which set the time of the reference or of the simulator.
_MOST_VALUES, _MOST_SIMULATED_VALUES = 1_500_000, 40_000
_SHARE_OF_TENFOLD_PROBLEMS = 0.15
_SHARE_OF_FP8 = 0.3  # of the problems with 16-bit activations
_SMALL_L2_BYTES = 192 * 1024
_ABSENT_SMS = 16

SEEDS_TO_REACH_EVERY_BUILD = 2000


def check_problem(seed: int, device: Device) -> None:
    """Run it on every kernel that takes it. They share the reference."""
    random, name = Random(seed), f"seed {seed}"
    kind = random.choices(("gemm", "linear", "cut", "layer", "quantizer"), (62, 10, 15, 10, 3))[0]
    # Few SMs give a small problem several waves of tiles, and cuts.
    draw, whole_device = random.random(), device
    if draw < 0.45:
        sm_count = min(random.choice((2, 4, 6, 10, 14)), device.facts.sm_count)
        device = described_as(device, sm_count, has_small_l2=random.random() < 0.3)
    elif draw < 0.6 and device.gpu is not None:
        device = with_absent_sms(device)
    most_values = _MOST_SIMULATED_VALUES
    if device.gpu is not None:
        most_values = _MOST_VALUES * (10 if random.random() < _SHARE_OF_TENFOLD_PROBLEMS else 1)
    has_fp8 = bool(runnable_kernels(device.facts, "float16", "fp8"))
    if kind == "quantizer":
        shape = _up_to(random, 3), _up_to(random, 200), SCALE_K * _up_to(random, most_values // 10_000)
        dtype, layout = random.choice(list(FLOAT_TYPES)), random.choice(LAYOUTS)
        check_quantizer(seed, shape, dtype, layout, random.choice(("rows", "blocked")), device)
    elif kind == "linear":
        case = _with_options(Case(name, *_linear_sizes(random, most_values)), random, has_fp8)
        for kernel in runnable_kernels(device.facts, case.activation_type, case.precision):
            if kernel == SPLITTING_KERNEL and case.precision == "exact":
                run_linear_case(case, SPLIT_K_BUILD, device)
            if device is whole_device:  # the grouped kernels' one-shot calls share counters
                run_linear_case(case, kernel, device)
    elif kind == "layer":
        layer = _layer_case(name, random, most_values)
        layer_way = random.choice(LAYER_WAYS + FP8_LAYER_WAYS * has_fp8)
        for kernel in runnable_kernels(device.facts, layer_way.activation_type, layer_way.precision):
            run_layer_case(layer, layer_way, kernel, device)
    else:
        way = Way(random.choice(list(Form)), random.random() < 0.6)
        sizes = _cut_sizes(random, device) if kind == "cut" else _sizes(random, way.form, most_values)
        case = _with_options(Case(name, *sizes), random, has_fp8)
        # One-shot calls share counters, whose size follows the device's description.
        run = _call_once if device is whole_device and random.random() < 0.6 else run_case
        for kernel in runnable_kernels(device.facts, case.activation_type, case.precision):
            run(case, way, kernel, device)


def _call_once(case: Case, way: Way, kernel: str, device: Device) -> None:
    call = PlacedCall(case, way, device)
    call.run(kernel=kernel)
    try:
        verify(call)
    except MismatchError as error:
        raise MismatchError(f"{kernel} fails {case.name!r} ({way}, without a plan): {error}.") from None


def with_absent_sms(gpu: Device) -> Device:
    """The last CTAs of a full grid then start only when others end, and those must do their work for them."""
    return described_as(gpu, gpu.facts.sm_count + _ABSENT_SMS, has_small_l2=False)


def described_as(device: Device, sm_count: int, has_small_l2: bool) -> Device:
    """Return the same device, with other facts for planning."""
    other = copy.copy(device)
    l2_bytes = _SMALL_L2_BYTES if has_small_l2 else device.facts.l2_bytes
    other.facts = dataclasses.replace(device.facts, sm_count=sm_count, l2_bytes=l2_bytes)
    return other


def check_quantizer(
    seed: int, shape: tuple[int, ...], dtype: str, layout: Layout, scale_layout: str, device: Device
) -> None:
    """The device must give the host's bytes, in both directions."""
    random = np.random.default_rng(seed)
    x = random.standard_normal(shape) * 2.0 ** random.integers(-8, 8, (*shape[:-1], 1))
    x = x.astype(numpy_dtype(dtype))
    expected = nv.quantize(x, scale_layout=scale_layout)
    truths = expected.data, expected.scales, expected.global_scale, nv.dequantize(expected, dtype=dtype)
    parts = [Placed(device, (~truth.view(f"u{truth.itemsize}")).view(truth.dtype)) for truth in truths[:3]]
    packed = nv.NVFP4Tensor(*(part.array for part in parts), scale_layout=scale_layout)
    nv.quantize(Placed(device, x, layout).array, out=packed, device=device)
    parts.append(poisoned_output(device, shape, dtype, layout))
    nv.dequantize(packed, out=parts[-1].array, device=device)
    for name, part, truth in zip(("data", "scales", "global scale", "floats"), parts, truths, strict=True):
        if part.read().tobytes() != truth.tobytes():
            raise MismatchError(f"the {name} of {layout} {dtype} {shape} differ from the host's")


def _up_to(random: Random, most: int) -> int:
    """From 1 on, with small values as likely as large ones."""
    return int(math.exp(random.uniform(0, math.log(most + 1))))


def _tokens(random: Random, groups: int) -> tuple[int, ...]:
    """All of a few tokens, all of hundreds, or mostly few with some of hundreds. Some groups are empty."""
    share_of_large = random.choice((0, 0, 0.1, 0.5, 1))
    sizes = (
        random.randint(17, 700) if random.random() < share_of_large else _up_to(random, 16)
        for _ in range(groups)
    )
    return tuple(0 if groups > 1 and random.random() < 0.15 else size for size in sizes)


_Sizes = tuple[tuple[int, ...], int | tuple[int, ...], int | tuple[int, ...]]


def _sizes(random: Random, form: Form, most_values: int) -> _Sizes:
    is_ragged = form == Form.LISTED and random.random() < 0.7
    while True:
        m = _tokens(random, _up_to(random, 40 if form == Form.LISTED else 400))
        count = len(m) if is_ragged else 1
        n = [_up_to(random, 400) * random.choice((1, 1, 8, 16)) for _ in range(count)]
        k = [SCALE_K * (_up_to(random, 512) - (random.random() < 0.1)) for _ in range(count)]
        rows = (max(m),) * len(m) if form == Form.COUNTS else m
        if _values(rows, n * (len(m) // count), k * (len(m) // count)) <= most_values:
            return (m, tuple(n), tuple(k)) if is_ragged else (m, n[0], k[0])


def _linear_sizes(random: Random, most_values: int) -> _Sizes:
    while True:
        m, n, k = _up_to(random, 300), _up_to(random, 20_000), SCALE_K * _up_to(random, 1024)
        if _values([m], [n], [k]) <= most_values:
            return (m,), n, k


def _values(m: Sequence[int], n: Sequence[int], k: Sequence[int]) -> int:
    """Rows count as whole atoms, as they are stored and multiplied so."""
    return sum((m + max(n, ATOM_ROWS)) * max(k, 64) + 4 * m * n for m, n, k in zip(m, n, k, strict=True))


def _cut_sizes(random: Random, device: Device) -> _Sizes:
    """More tiles than workers, of several k-blocks, so that stream-K splits some."""
    is_small = device.facts.sm_count > 20 or device.gpu is None
    groups = random.randint(2, 6)
    m = tuple(random.randint(13, 48 if is_small else 300) for _ in range(groups))
    n_blocks = math.ceil(device.facts.sm_count / 2 * random.uniform(1.05, 1.4 if is_small else 3) / groups)
    n = 2 * ATOM_ROWS * n_blocks - random.randrange(2 * ATOM_ROWS)
    return m, n, SCALE_K * random.randint(17, 40 if is_small else 100)


def _with_options(case: Case, random: Random, has_fp8: bool) -> Case:
    values = random.choice(("codes", "codes", "full range"))
    has_nan_scales = values == "codes" and all(map(all, case.shapes)) and random.random() < 0.1
    case = dataclasses.replace(
        case,
        values=values,
        activation_type=random.choice(("nvfp4", "float16", "bfloat16")),
        out_type=random.choice(list(FLOAT_TYPES)),
        scale_layout=random.choice(("rows", "blocked")),
        input_layout=random.choice(LAYOUTS),
        out_layout=random.choice(LAYOUTS),
        factors=random.choice((None, "host", "device")),
        bias_type=random.choice((None, None, *FLOAT_TYPES)),
        shares_factors=isinstance(case.n, int) and random.random() < 0.3,
        has_nan_scales=has_nan_scales,
        spare_rows=random.choice((0, 0, 1, 3, 20)),
        runs=random.choice((1, 1, 1, 2)),
    )
    if not has_fp8 or case.activation_type == "nvfp4" or random.random() >= _SHARE_OF_FP8:
        return case
    return dataclasses.replace(case, precision="fp8", has_special_rows=values == "full range")


def _layer_case(name: str, random: Random, most_values: int) -> LayerCase:
    experts = random.choice((8, 256, 384, 512, 1024))  # between them, they take every build of the router
    if random.random() < 0.1 and 3 * experts * SCALE_K**2 <= most_values:
        scoring, groups = random.choice(("softmax", "sigmoid")), random.choice((2, 4))
        return LayerCase(name, _up_to(random, 40), 2, experts, 16, 16, scoring=scoring, groups=groups)
    while True:
        tokens, experts, top_k = _up_to(random, 500), _up_to(random, 64), _up_to(random, 8)
        hidden, width = (SCALE_K * _up_to(random, 40) for _ in range(2))
        if 3 * experts * hidden * width + 30 * tokens * top_k * (hidden + width) <= most_values:
            break
    function, has_gate = random.choice(("silu", "gelu", "gelu_tanh", "relu2")), random.random() < 0.75
    is_routed = top_k <= experts and random.random() < 0.3
    return LayerCase(
        name,
        tokens,
        top_k,
        experts,
        hidden,
        width,
        nv.Activation(function, limit=3 if has_gate and random.random() < 0.3 else None),
        has_gate=has_gate,
        has_biases=random.random() < 0.5,
        weight_on_input=random.random() < 0.25,
        first_expert=0 if is_routed else random.choice((0, 0, 3)),
        scoring=random.choice(("softmax", "sigmoid")) if is_routed else None,
        id_type=random.choice(("int32", "int64")),
        weight_type=random.choice(list(FLOAT_TYPES)),
        layout=random.choice(LAYOUTS),
        runs=random.choice((1, 2)),
    )
