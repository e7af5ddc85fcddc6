"""`--scaling`: GPU and host time of pairs of problems that differ tenfold."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy

from nvfp4_gemm.benchmark import stacked, timing
from nvfp4_gemm.benchmark.contenders import (
    Call,
    Request,
    Setting,
    compiling,
    new_call,
    new_weights,
    stacked_gemm,
)
from nvfp4_gemm.benchmark.problems import (
    Shape,
    activation_pattern,
    check_some_groups,
    poisoned,
    release_memory,
)
from nvfp4_gemm.benchmark.results import Progress, ScalingTiming
from nvfp4_gemm.benchmark.timing import Replay, Work
from nvfp4_gemm.checking.models import MODELS
from nvfp4_gemm.execution import plan_cache
from nvfp4_gemm.runtime.device import Device, DeviceFacts

_HOST_CALLS = 9
_HOST_MICROSECONDS = 200_000

_METHOD = (
    f"Host time is the median of {_HOST_CALLS} one-shot calls, or of as many as pass "
    f"{_HOST_MICROSECONDS / 1e6:g} s, with no wait for the GPU. Before each first call, the plan cache "
    "is emptied."
)


class Growth(NamedTuple):
    what: str
    small: Shape
    large: Shape
    form: str = "expert"
    is_in_columns: bool = False  # the groups' results lie side by side in one matrix


class _Times(NamedTuple):
    gpu_us: float
    host_us: float
    first_call_us: float


def growths() -> list[Growth]:
    def shape(groups: int, tokens: int, n: int, k: int) -> Shape:
        return Shape(f"{groups} groups of {tokens}, N {n}, K {k}", (tokens,) * groups, n, k)

    def more_groups(groups: int, *size: int) -> tuple[Shape, Shape]:
        return shape(groups, *size), shape(10 * groups, *size)

    n, k = MODELS["Qwen3-30B"].gemms()["up"]
    # The last two have so little work in a group that the scheduler's share shows.
    experts = (32, 4, n, k), (32, 128, n, k), (200, 4, 256, 256), (819, 2, 512, 1024)
    tokens = (8, 16, n, k), (8, 512, n, k), (128, 64, n, k)
    return [
        *(Growth("groups", *more_groups(*each)) for each in experts),
        *(Growth("tokens", shape(g, m, *size), shape(g, 10 * m, *size)) for g, m, *size in tokens),
        Growth("listed groups", *more_groups(2560, 4, 256, 256), "grouped"),
        Growth("column slices", *more_groups(100, 4, 512, 4096), "grouped", is_in_columns=True),
    ]


def run(request: Request, device: Device, progress: Progress) -> None:
    rounds = request.rounds or stacked.ROUNDS
    progress.report.method["scaling"] = f"{stacked.describe_method(rounds)} {_METHOD}"
    forms = {growth.form for growth in growths()}
    with compiling([each._replace(form=form) for each in request.settings for form in forms], device):
        progress.say("scaling: compiling")
    for growth in growths():
        progress.say(f"scaling: {growth.what} of {growth.small.name}")
        settings = [setting._replace(form=growth.form) for setting in request.settings]
        measure(growth, settings, device.facts, rounds, progress)
        release_memory()


def measure(
    growth: Growth, settings: Sequence[Setting], facts: DeviceFacts, rounds: int, progress: Progress
) -> None:
    benches = {shape: stacked.StackedBench([], facts) for shape in (growth.small, growth.large)}

    @functools.cache
    def listed_weights(is_raw: bool) -> list[Any]:
        """The large shape's weights are also ten copies for the small one."""
        return list(new_weights(growth.large, "grouped", is_raw))

    def times(shape: Shape, setting: Setting) -> _Times:
        if growth.form == "grouped":
            replay, call = _listed(
                shape, setting, listed_weights(setting.is_raw), growth.is_in_columns, facts
            )
        else:
            gemm, bench = stacked_gemm(setting), benches[shape]
            replay, call = bench.replay(gemm, shape), new_call(shape, setting, bench.weights(gemm, shape, 0))
        gpu_us = timing.medians({"": replay}, rounds, stacked.REST_SECONDS)[""]
        first_call_us = _host_us(call.run, before=plan_cache.clear)
        return _Times(gpu_us, _host_us(call.run), first_call_us)

    for setting in settings:
        with progress.attempt(setting.name, f"{growth.what} of {growth.small.name}", is_ours=True):
            gpu, host, first = zip(times(growth.small, setting), times(growth.large, setting), strict=True)
            progress.report.scaling.append(
                ScalingTiming(setting.name, growth.what, growth.small.name, gpu[0], gpu[1], host, first)
            )


def _listed(
    shape: Shape, setting: Setting, weights: Sequence[Any], is_in_columns: bool, facts: DeviceFacts
) -> tuple[Replay, Call]:
    """Return a checked graph of `grouped_gemm`, and its first call. Each call takes the next weights."""
    groups = shape.groups
    copies = min(timing.rotated_sets(shape.input_bytes(), facts), len(weights) // groups)
    calls = [new_call(shape, setting, weights[copy * groups :][:groups]) for copy in range(copies)]
    if is_in_columns:
        calls = [_in_columns(call, shape) for call in calls]
    runs = [call.plan().run for call in calls]
    for run in runs:
        run()
    result = calls[0].out.get()
    if is_in_columns:
        result = result.reshape(-1, groups, shape.rows).swapaxes(0, 1).reshape(-1, shape.rows)
    check_some_groups(shape, result, activation_pattern())
    runs *= stacked.laps_for(len(runs), shape.moved_bytes())
    return Replay(timing.capture_with_cupy(runs), len(runs), runs), calls[0]


def _in_columns(call: Call, shape: Shape) -> Call:
    out = poisoned((shape.tokens[0], shape.groups * shape.rows), call.out.dtype.name)
    slices = [out[:, start : start + shape.rows] for start in range(0, out.shape[1], shape.rows)]
    return Call(functools.partial(call.run, out=slices), functools.partial(call.plan, out=slices), out)


def _host_us(call: Work, before: Callable[[], None] = lambda: None) -> float:
    samples: list[float] = []
    while len(samples) < _HOST_CALLS and sum(samples) < _HOST_MICROSECONDS:
        cupy.cuda.get_current_stream().synchronize()
        before()
        samples.append(timing.host_us(call))
    return statistics.median(samples)
