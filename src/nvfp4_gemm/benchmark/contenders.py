"""The calls that are timed: this library's, and the loading of other libraries' (its peers)."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, cast

import cupy
import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.benchmark.problems import (
    Expected,
    Shape,
    ValuePattern,
    activation_pattern,
    poisoned,
    weight_pattern,
)
from nvfp4_gemm.benchmark.results import Progress
from nvfp4_gemm.benchmark.timing import Capture, Work, capture_with_cupy
from nvfp4_gemm.gemm import (
    expert_gemm,
    grouped_gemm,
    masked_gemm,
    plan_expert_gemm,
    plan_grouped_gemm,
    plan_masked_gemm,
)
from nvfp4_gemm.gemm.plan import Plan
from nvfp4_gemm.runtime.device import Device, DeviceFacts
from nvfp4_gemm.tensor import NVFP4Tensor

_FUNCTIONS: dict[str, list[Callable[..., Any]]] = {
    "grouped": [grouped_gemm, plan_grouped_gemm],
    "expert": [expert_gemm, plan_expert_gemm],
    "masked": [masked_gemm, plan_masked_gemm],
}
FORMS = ("grouped", "expert")  # a shape with a capacity turns the expert form into the masked one

# The distribution of each peer's package. Only the modules peer_<package> import it, and only when asked.
PEERS = {"humming": "humming-kernels", "torch": "torch"}


class Contender(NamedTuple):
    """One way to compute one shape, ready to be checked and timed."""

    calls: Sequence[Work]  # one for each set of arrays
    read_result: Callable[[], NDArray[Any]]  # the last call's, with all groups in one [T, N]
    moved_bytes: int
    capture: Capture = capture_with_cupy
    kernel: str | None = None
    staged: tuple[str, ...] = ()
    sums_in_bfloat16: bool = False  # it may round partial sums to bfloat16 before it adds them up
    expected: Expected | None = None  # if not the exact product of the usual values


class Entry(NamedTuple):
    """A contender that has yet to be set up, which may fail."""

    name: str
    is_ours: bool
    set_up: Callable[[], Contender]


class StackedGemm(NamedTuple):
    """A library's GEMM over a stack of experts, whose weights can serve many problems."""

    name: str
    is_ours: bool
    new_weights: Callable[[Shape], Any]
    new_call: Callable[[Shape, Any], tuple[Work, cupy.ndarray]]  # on new activations; its poisoned output
    capture: Capture = capture_with_cupy
    values: ValuePattern | None = None  # of 16-bit activations, if not the usual ones
    precision: str = "exact"


class LayerContender(NamedTuple):
    """A library's whole MoE layer, for one model and one type of activations."""

    new_layer: Callable[[], Any]
    # Takes a layer, x, the experts' ids and weights on the host, and the output.
    new_call: Callable[[Any, cupy.ndarray, NDArray[np.int32], NDArray[np.float32], cupy.ndarray], Work]
    capture: Capture = capture_with_cupy


class Setting(NamedTuple):
    """One way to call the library. A `kernel` of None is the library's own choice."""

    kernel: str | None
    activations: str
    form: str
    is_raw: bool
    precision: str = "exact"

    @property
    def name(self) -> str:
        details = [self.activations, *["FP8"] * (self.precision == "fp8"), self.form, *["raw"] * self.is_raw]
        return f"{self.kernel or 'nvfp4-gemm'} ({', '.join(details)})"


class Request(NamedTuple):
    """What the command line asks of one section."""

    settings: Sequence[Setting]
    shapes: Sequence[Shape]
    rounds: int | None  # or the section's own
    with_peers: bool
    layers: Sequence[str] | None  # of the sweep
    token_counts: Sequence[int] | None
    computes_scales: bool

    def has_precision(self, precision: str) -> bool:
        return any(setting.precision == precision for setting in self.settings)


class Call(NamedTuple):
    run: Callable[..., object]  # keywords replace the call's own
    plan: Callable[..., Plan]
    out: cupy.ndarray  # all groups, as [T, N]


def new_weights(shape: Shape, form: str, is_raw: bool) -> Any:
    def laid_out(data: cupy.ndarray, scales: cupy.ndarray) -> Any:
        tensor = NVFP4Tensor(data, scales, scale_layout="rows")
        return tensor.with_scale_layout("blocked") if is_raw else tensor.prepared()

    data, scales = weight_pattern().packed(shape.groups, shape.rows, shape.k)
    if form == "expert":
        return laid_out(data, scales)
    return [laid_out(data[group], scales[group]) for group in range(shape.groups)]


def new_call(shape: Shape, setting: Setting, weights: Any, pattern: ValuePattern | None = None) -> Call:
    """Return a call on new activations and a new, poisoned output."""
    tokens = (shape.groups, shape.capacity) if shape.capacity else (shape.buffer_rows,)
    spans = [slice(*bounds) for bounds in itertools.pairwise(shape.offsets)]
    is_grouped = setting.form == "grouped"
    a: Any
    if setting.activations == "nvfp4":
        data, scales = activation_pattern().packed(*tokens, shape.k)
        if is_grouped:
            parts = [NVFP4Tensor(data[span], scales[span], scale_layout="rows") for span in spans]
            a = [part.with_scale_layout("blocked") for part in parts]
        else:
            a = NVFP4Tensor(data, scales, scale_layout="rows")
    else:
        values = (pattern or activation_pattern()).decoded(setting.activations, *tokens, shape.k)
        a = [values[span] for span in spans] if is_grouped else values

    out = poisoned((*tokens, shape.rows), "bfloat16" if setting.activations == "bfloat16" else "float16")
    operands = (a, weights) if is_grouped else (a, weights, cupy.asarray(np.array(shape.layout, np.int32)))
    keywords = {"out": [out[span] for span in spans] if is_grouped else out, "kernel": setting.kernel}
    functions = _FUNCTIONS["masked" if shape.capacity else setting.form]
    run, plan = (
        functools.partial(function, *operands, **keywords, precision=setting.precision)
        for function in functions
    )
    return Call(run, plan, out.reshape(-1, shape.rows))


@functools.cache
def _weights_maker(form: str, is_raw: bool) -> Callable[[Shape], Any]:
    """Settings that can share their weights get the very same function."""
    return functools.partial(new_weights, form=form, is_raw=is_raw)


def stacked_gemm(setting: Setting, values: ValuePattern | None = None) -> StackedGemm:
    def planned_call(shape: Shape, weights: Any) -> tuple[Work, cupy.ndarray]:
        call = new_call(shape, setting, weights, values)
        return call.plan().run, call.out

    weights = _weights_maker(setting.form, setting.is_raw)
    return StackedGemm(setting.name, True, weights, planned_call, values=values, precision=setting.precision)


@contextlib.contextmanager
def compiling(settings: Sequence[Setting], device: Device) -> Iterator[ThreadPoolExecutor]:
    """Compile our kernels while the block runs. What fails here fails again, and is reported, later."""

    def plan(setting: Setting, shape: Shape) -> None:
        gemm = stacked_gemm(setting)
        with device.activated():
            gemm.new_call(shape, gemm.new_weights(shape))

    with ThreadPoolExecutor() as pool:
        # A kernel may have one build for few tokens and another for many.
        for setting, tokens in itertools.product(settings, (1, 4096)):
            pool.submit(plan, setting, Shape("", (tokens, tokens), 256, 256))
        yield pool


def expected_of(shape: Shape, setting: Setting) -> Expected | None:
    return None if setting.precision == "exact" else Expected.from_patterns(shape, setting.precision)


def our_entries(shape: Shape, sets: int, settings: Sequence[Setting]) -> list[Entry]:
    @functools.cache
    def shared_weights(form: str, is_raw: bool) -> list[Any]:
        return [new_weights(shape, form, is_raw) for _ in range(sets)]

    def set_up(setting: Setting) -> Contender:
        calls = [new_call(shape, setting, each) for each in shared_weights(setting.form, setting.is_raw)]
        plans = [call.plan() for call in calls]
        return Contender(
            [plan.run for plan in plans],
            calls[-1].out.get,
            shape.moved_bytes(setting.activations),
            kernel=plans[0].kernel,
            staged=plans[0].staged,
            expected=expected_of(shape, setting),
        )

    return [Entry(setting.name, True, functools.partial(set_up, setting)) for setting in settings]


DensePeer = Callable[[Shape, DeviceFacts], list[Entry]]


class Peer(Protocol):
    """What a peer's module has."""

    VERSION: str

    def warm_up(self, shapes: Sequence[Shape], facts: DeviceFacts) -> None:
        """Do what is quicker for all shapes at once than for one after another."""

    def entries(self, shape: Shape, sets: int, facts: DeviceFacts) -> list[Entry]: ...

    def dense_peer(self, shapes: Sequence[Shape], half_types: Sequence[str]) -> DensePeer:
        """Warm up for these shapes of one group, and return what gives the entries of each."""

    def stacked_gemm(self) -> StackedGemm:
        """Only Humming needs this, and the next."""

    def release_memory(self) -> None: ...


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def load_peer(
    package: str, shapes: Sequence[Shape], facts: DeviceFacts, progress: Progress, ending: str = ""
) -> Peer | None:
    """A module with an `ending` to its name serves only the comparison."""
    if not is_installed(package):
        note = f"{package} is not installed. To compare with it: pip install {PEERS[package]}"
        if note not in progress.report.notes:
            progress.report.notes.append(note)
        return None
    with progress.attempt(package, is_ours=False):
        progress.say(f"importing {package}")
        peer = cast(Peer, importlib.import_module(f"{__package__}.peer_{package}{ending}"))
        progress.report.versions[package] = peer.VERSION
        progress.say(f"warming up {package}")
        peer.warm_up(shapes, facts)
        return peer
    return None
