"""What a run found, and on which hardware and software. Times are microseconds for one call."""

import platform
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Any

import cupy
import ml_dtypes
import numpy as np

from nvfp4_gemm.benchmark.problems import HEADLINE, SHAPES, Shape
from nvfp4_gemm.compiler import CompileError, nvrtc_version
from nvfp4_gemm.runtime.device import DeviceFacts
from nvfp4_gemm.runtime.driver import driver_version, why_no_gpu


@dataclass(frozen=True)
class Timing:
    """GPU time of one contender on one shape."""

    shape: str
    contender: str
    is_ours: bool
    samples_us: tuple[float, ...]
    moved_bytes: int  # in the contender's own formats
    kernel: str | None = None
    staged: tuple[str, ...] = ()

    @property
    def microseconds(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, _, high = statistics.quantiles(self.samples_us, n=4)
        return (high - low) / self.microseconds

    @property
    def teraflops(self) -> float:
        return SHAPES[self.shape].flops / self.microseconds / 1e6

    @property
    def terabytes_per_second(self) -> float:
        return self.moved_bytes / self.microseconds / 1e6


@dataclass(frozen=True)
class LeaderboardTiming:
    shape: str
    contender: str
    tensors: str  # the library that made them
    mean_us: float
    standard_error_us: float
    samples: int
    host_us: float


@dataclass(frozen=True)
class HostTiming:
    shape: str
    contender: str
    plan_run_us: float
    one_shot_us: float


@dataclass(frozen=True)
class TorchHostTiming:
    call: str
    one_token_us: float
    many_tokens_us: float
    new_count_us: float
    new_count_mean_us: float


@dataclass(frozen=True, eq=False)
class SweepTiming:
    """One point of the sweep. The peer is Humming's default."""

    gemm: str
    tokens: int
    routing: str
    experts: int
    experts_hit: int
    total_m: int
    largest_m: int
    n: int
    k: int
    ours_us: dict[str, float]  # by contender
    peer_us: float | None
    peer_refusal: str | None


@dataclass(frozen=True)
class RoutingTiming:
    """A routing that is hard to schedule. The peer is Humming's default."""

    kind: str
    rows: str  # of each expert, in words
    experts: int
    n: int
    k: int
    floor_us: float | None
    ours_us: dict[str, float]  # by contender
    peer_us: float | None
    peer_refusal: str | None


@dataclass(frozen=True)
class ScalingTiming:
    """A shape, and the same with ten times the groups or the tokens."""

    contender: str
    what: str
    shape: str
    small_us: float
    large_us: float
    # The host's time for the small and the large shape, with and without a cached plan.
    host_us: tuple[float, float]
    first_call_us: tuple[float, float]


@dataclass(frozen=True)
class LayerTiming:
    """A MoE layer, and its two GEMMs alone. The peer is Humming's indexed form."""

    layer: str
    contender: str
    tokens: int
    layer_us: float
    up_us: float
    down_us: float
    least_bytes: int  # of the gather and the sum
    floor_us: float | None
    peer_us: float | None


@dataclass(frozen=True)
class LinearTiming:
    n: int
    k: int
    tokens: int
    contender: str
    is_ours: bool
    microseconds: float
    moved_bytes: int  # in the contender's own formats


@dataclass(frozen=True)
class QuantizerTiming:
    input: str
    call: str
    microseconds: float
    moved_bytes: int


@dataclass(frozen=True)
class ModelTiming:
    case: str
    contender: str
    is_ours: bool
    tokens_per_second: tuple[float, ...]  # in each round
    graph_breaks: int | None  # if it was compiled


@dataclass(frozen=True)
class ModelMemory:
    checkpoint_bytes: int
    gpu_bytes: int


@dataclass(frozen=True)
class Failure:
    contender: str
    shape: str | None
    is_ours: bool
    reason: str
    traceback: str


@dataclass
class Ceilings:
    """The GPU's measured limits. One that could not be measured is None."""

    terabytes_per_second: float | None = None
    teraflops: float | None = None
    copy_terabytes_per_second: float | None = None

    def other_passes_us(self, layer: LayerTiming) -> float:
        """Return the floor of what a layer does besides its GEMMs."""
        assert self.copy_terabytes_per_second is not None  # no layer is timed without it
        return layer.least_bytes / self.copy_terabytes_per_second / 1e6

    def floor_us(self, shape: Shape) -> float | None:
        """Return the least time that the known limits allow, with NVFP4 operands."""
        return self.least_us(shape.moved_bytes(), shape.flops)

    def least_us(self, nbytes: int, flops: int) -> float | None:
        limits = (nbytes, self.terabytes_per_second), (flops, self.teraflops)
        return max((work / rate / 1e6 for work, rate in limits if rate is not None), default=None)


@dataclass(frozen=True)
class Ratio:
    """A peer's time over ours, as the geometric mean of the headline shapes. Above 1, ours is faster."""

    ours: str
    peer: str
    geometric_mean: float


@dataclass
class Report:
    """Filled in as a run goes, so that what was measured survives whatever ends it."""

    hardware: dict[str, Any]
    versions: dict[str, str]
    method: dict[str, str] = field(default_factory=dict)
    ceilings: Ceilings = field(default_factory=Ceilings)
    timings: list[Timing] = field(default_factory=list)
    sweep: list[SweepTiming] = field(default_factory=list)
    routings: list[RoutingTiming] = field(default_factory=list)
    scaling: list[ScalingTiming] = field(default_factory=list)
    moe: list[LayerTiming] = field(default_factory=list)
    router_us: dict[str, float] = field(default_factory=dict)  # for one token, by the kind of router
    leaderboard: list[LeaderboardTiming] = field(default_factory=list)
    host: list[HostTiming] = field(default_factory=list)
    host_torch: list[TorchHostTiming] = field(default_factory=list)
    quantizer: list[QuantizerTiming] = field(default_factory=list)
    linear: list[LinearTiming] = field(default_factory=list)
    model: list[ModelTiming] = field(default_factory=list)
    model_memory: ModelMemory | None = None
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def timed_shapes(self) -> list[Shape]:
        return [SHAPES[name] for name in dict.fromkeys(timing.shape for timing in self.timings)]

    @property
    def contenders(self) -> dict[str, bool]:
        """Whether each is ours, with ours first."""
        ordered = sorted(self.timings, key=lambda timing: not timing.is_ours)
        return {timing.contender: timing.is_ours for timing in ordered}

    def ratios(self) -> list[Ratio]:
        """A contender that lacks one of the headline shapes has none: a mean of fewer is another figure."""
        times = {(timing.contender, timing.shape): timing.microseconds for timing in self.timings}
        contenders = self.contenders
        means = {
            name: statistics.geometric_mean(times[name, shape] for shape in HEADLINE)
            for name in contenders
            if all((name, shape) in times for shape in HEADLINE)
        }
        return [
            Ratio(ours, peer, means[peer] / means[ours])
            for ours in means
            for peer in means
            if contenders[ours] and not contenders[peer]
        ]

    def as_json(self) -> dict[str, Any]:
        derived = ("microseconds", "spread", "teraflops", "terabytes_per_second")
        return asdict(self) | {
            "shapes": {
                shape.name: {
                    "m": shape.tokens,
                    "n": shape.rows,
                    "k": shape.k,
                    "floor_us": self.ceilings.floor_us(shape),
                }
                for shape in self.timed_shapes
            },
            "timings": [
                asdict(timing) | {name: getattr(timing, name) for name in derived} for timing in self.timings
            ],
            "moe": [asdict(layer) | {"allowance_us": self._allowance_us(layer)} for layer in self.moe],
            "ratios": [asdict(ratio) for ratio in self.ratios()],
        }

    def _allowance_us(self, layer: LayerTiming) -> float:
        """The table does not show this figure. It is in the JSON for the programs that read it."""
        return layer.up_us + layer.down_us + 1.3 * self.ceilings.other_passes_us(layer) + 12


class Progress:
    """Tells the user what a run is doing, and keeps one failure from ending it."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self._start = time.monotonic()

    def say(self, message: str) -> None:
        print(f"[{time.monotonic() - self._start:5.1f} s] {message}", file=sys.stderr, flush=True)

    @contextmanager
    def attempt(self, contender: str, shape: str | None = None, *, is_ours: bool) -> Iterator[None]:
        """Record an exception in the report, and go on after the block."""
        try:
            yield
        except Exception as error:  # a peer may raise anything
            reason = reason_for(error)
            self.report.failures.append(Failure(contender, shape, is_ours, reason, traceback.format_exc()))
            self.say(f"{contender} failed: {reason}")


def reason_for(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if not first_line and isinstance(error, AssertionError) and error.__traceback__:
        first_line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(run from source, not installed)"


def versions() -> dict[str, str]:
    try:
        nvrtc = nvrtc_version()
    except CompileError as error:
        nvrtc = f"none. {error}"
    found = {
        "nvfp4-gemm": installed_version("nvfp4-gemm"),
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "ml_dtypes": ml_dtypes.__version__,
        "CuPy": cupy.__version__,
        "cuda-bindings": installed_version("cuda-bindings"),
        "NVRTC": nvrtc,
    }
    if why_no_gpu() is None:
        found["CUDA driver"] = ".".join(map(str, driver_version()))
    return found


def hardware(facts: DeviceFacts) -> dict[str, Any]:
    return asdict(facts) | {"host": platform.platform()}
