"""Calls that the reference has passed, each with the bits that it gave with the GPU to itself."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

import nvfp4_gemm as nv
from nvfp4_gemm import reference
from nvfp4_gemm.checking import Case, LayerCase, MismatchError, Way, edge_cases
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.layer_case import LayerWay
from nvfp4_gemm.checking.layer_numbers import numbers_of
from nvfp4_gemm.checking.layer_table import GPU_LAYER_PROOF
from nvfp4_gemm.checking.linear import LINEAR_WAY
from nvfp4_gemm.checking.placement import Placed, poisoned, poisoned_output
from nvfp4_gemm.checking.table import PROOF
from nvfp4_gemm.checking.verdict import fault_in, tensor_core_of, verify
from nvfp4_gemm.kernels.dispatch import runnable_kernels
from nvfp4_gemm.kernels.moe.variants import ROUTE_BIASED
from nvfp4_gemm.planning.problem import ATOM_ROWS, Form
from nvfp4_gemm.runtime.arrays import numpy_dtype
from nvfp4_gemm.runtime.device import Device

# One for each build of a kernel.
_WAYS = (
    ("nvfp4", "exact", Way(Form.OFFSETS, is_prepared=True)),
    ("bfloat16", "exact", Way(Form.COUNTS, is_prepared=False)),
    ("nvfp4", "exact", Way(Form.COUNTS, is_prepared=False)),
    ("bfloat16", "exact", Way(Form.OFFSETS, is_prepared=True)),
    ("float16", "exact", Way(Form.OFFSETS, is_prepared=False)),
    ("float16", "exact", Way(Form.COUNTS, is_prepared=True)),
    ("bfloat16", "fp8", Way(Form.OFFSETS, is_prepared=True)),
)
# A short list has a schedule from the host, and in FP8 a pass that overlaps the kernels on both sides.
_SHORT_LIST = Case("a short list", (70, 9, 33), 520, 784)
_LISTED_WAYS = (
    ("nvfp4", "exact", Way(Form.LISTED, is_prepared=True)),
    ("float16", "fp8", Way(Form.LISTED, is_prepared=True)),
)
_LAYER_WAYS = LayerWay("bfloat16", None), LayerWay("float16", "computed"), LayerWay("bfloat16", None, "fp8")
_ONE_TOKEN = LayerCase("layer: one token", 1, 4, 8, hidden_size=1104, expert_width=96)


class Subject:
    """`call` is the one-shot call. `replay` runs its plan, if it has one."""

    def __init__(
        self, name: str, output: Placed, call: Callable[[], object], replay: Callable[[], object]
    ) -> None:
        self.name, self.call, self.replay = name, call, replay
        self._output, self._alone = output, output.read_memory()

    def poison(self) -> None:
        self._output.write(poisoned(self._output.array.shape, numpy_dtype(self._output.array.dtype)))

    def compare(self) -> None:
        if wrong := np.count_nonzero(self._output.read_memory() != self._alone):
            raise MismatchError(f"{self.name} gives {wrong} other bytes than it did alone")


def subjects_for(device: Device) -> list[Subject]:
    facts = device.facts
    if device.gpu is None:
        cases, ways = [Case("small", (9, 2), 24, 48)], _WAYS[:2]
        layers, layer_ways = [LayerCase("small layer", 2, 1, 2, 16, 16)], _LAYER_WAYS[:1]
    else:
        ways, layer_ways = _WAYS, _LAYER_WAYS
        cases = [
            Case("tiles cut", (70, 9, 33), ATOM_ROWS * facts.sm_count * 3 // 8 + 40, 784),
            *(case for case in edge_cases(facts) if case.name == "tiles on demand"),
            Case("few tokens", (1, 0, 5, 12, 2, 1, 3, 9), 2056, 528, spare_rows=0),
            PROOF,
        ]
        layers = [GPU_LAYER_PROOF, LayerCase("layer: few tokens", 9, 2, 8, hidden_size=272, expert_width=96)]
    problems = list(itertools.product(cases, ways))
    if device.gpu is not None:
        problems += [(_SHORT_LIST, way) for way in _LISTED_WAYS]
    # Sums that round, kept in float32, show any change in the order of additions.
    gemms = [
        subject
        for case, (dtype, precision, way) in problems
        for kernel in runnable_kernels(facts, dtype, precision)
        for subject in _gemms(
            replace(
                case, values="full range", activation_type=dtype, out_type="float32", precision=precision
            ),
            way,
            kernel,
            device,
        )
    ]
    # These split K two ways. A larger cluster would wait for a GPC with room while most SMs are held.
    linears = [
        _linear(Case("linear", (tokens,), 8000, 2064, "full range", dtype, "float32"), device)
        for tokens, dtype in ((3, "bfloat16"), (50, "float16"))
        if device.gpu is not None
    ]
    routers = [_router(32 * held, device) for held in ROUTE_BIASED if device.gpu is not None]
    layer_runs = list(itertools.product(layers, layer_ways))
    if device.gpu is not None:
        layer_runs += [(_ONE_TOKEN, LayerWay(dtype, None)) for dtype in ("float16", "bfloat16")]
    return gemms + linears + routers + [subject for run in layer_runs for subject in _layers(*run, device)]


def _gemms(case: Case, way: Way, kernel: str, device: Device) -> list[Subject]:
    name, subjects = f"{case.name!r} ({case.activation_type}, {case.precision}, {way})", []
    for build in PlacedCall(case, way, device).plans_by_build(kernel):
        call = PlacedCall(case, way, device)  # each subject needs an output of its own
        replay = call.plan(kernel=build).run
        subjects.append(_verified(f"{name} on {build}", call, partial(call.run, kernel=build), replay))
    return subjects


def _linear(case: Case, device: Device) -> Subject:
    call = PlacedCall(case, LINEAR_WAY, device)
    (run,) = call.linear_calls()
    return _verified(f"{case.name!r} ({case.activation_type})", call, run, run)


def _verified(
    name: str, call: PlacedCall, run: Callable[[], object], replay: Callable[[], object]
) -> Subject:
    replay()
    try:
        verify(call)
    except MismatchError as error:
        raise MismatchError(f"{name} is wrong even alone: {error}") from None
    return Subject(name, call.outputs[0], run, replay)


def _router(experts: int, device: Device) -> Subject:
    random = np.random.default_rng(experts)
    logits, bias = random.standard_normal((9, experts), np.float32), random.random(experts, np.float32) / 8
    options = {"scoring": "sigmoid", "groups": 4, "top_groups": 2}
    ids, weights = (poisoned_output(device, (9, 8), dtype, "padded") for dtype in ("int32", "float32"))
    on_device = [Placed(device, values).array for values in (logits, bias)]

    def run() -> None:
        nv.route(on_device[0], 8, bias=on_device[1], out=(ids.array, weights.array), **options)

    run()
    if not np.array_equal(ids.read(), reference.route(logits, 8, bias=bias, **options)[0]):
        raise MismatchError(f"the router of {experts} experts is wrong even alone")
    return Subject(f"the router of {experts} experts", ids, run, run)


def _layers(case: LayerCase, way: LayerWay, device: Device) -> list[Subject]:
    numbers = numbers_of(case, way)
    inputs = numbers.x, numbers.expert_ids, numbers.expert_weights
    truth, bound = reference.moe(*inputs, **numbers.layer, **tensor_core_of(device))
    arrays = [Placed(device, values).array for values in inputs]

    def on(kernel: str) -> Subject:
        name = f"{case.name!r} ({way}) on {kernel}"
        layer = nv.MoE(**numbers.layer, kernel=kernel, device=device)
        output = poisoned_output(device, numbers.x.shape, way.dtype, "padded")

        def run() -> None:
            layer(*arrays, out=output.array)

        run()
        found = output.read()
        if fault := fault_in(found, truth, reference.within_bound(found, truth, bound)):
            raise MismatchError(f"{name} is wrong even alone: it has {fault}")
        return Subject(name, output, run, run)

    return [on(kernel) for kernel in runnable_kernels(device.facts, way.activation_type, way.precision)]
