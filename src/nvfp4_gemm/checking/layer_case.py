"""What a case says about a MoE layer, and the ways in which it can be run."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from nvfp4_gemm.checking.placement import Layout
from nvfp4_gemm.moe import Activation

Scales = Literal["given", "computed"]


class LayerWay(NamedTuple):
    """The dtype of x, and where W4A4's global scales come from. W4A16 and FP8 have none."""

    dtype: str
    scales: Scales | None
    precision: str = "exact"

    @property
    def activation_type(self) -> str:
        return self.dtype if self.scales is None else "nvfp4"

    def __str__(self) -> str:
        if self.precision == "fp8":
            return f"{self.dtype}, FP8"
        return f"{self.dtype}, {f'W4A4 with {self.scales} scales' if self.scales else 'W4A16'}"


LAYER_WAYS = tuple(
    LayerWay(dtype, scales) for scales in (None, *get_args(Scales)) for dtype in ("float16", "bfloat16")
)
FP8_LAYER_WAYS = LayerWay("float16", None, "fp8"), LayerWay("bfloat16", None, "fp8")


class Known(NamedTuple):
    """x and the weights are all ones, under global scales that give these sums, so h is known."""

    gate: float | None
    up: float
    hidden: float
    sums_channels: bool = False  # into every column of the result; otherwise each column takes one


@dataclass(frozen=True)
class LayerCase:
    name: str
    tokens: int = 9
    top_k: int = 2
    experts: int = 3
    hidden_size: int = 80
    expert_width: int = 48
    activation: Activation = field(default_factory=Activation)
    has_gate: bool = True
    has_biases: bool = False
    weight_on_input: bool = False
    first_expert: int = 0  # the model has as many again after those held
    ids: tuple[tuple[int, ...], ...] | None = None  # by default at random, with repeats and some -1
    weight: float | None = None  # of every choice; by default at random
    scoring: str | None = None  # `route` makes the ids and the weights
    groups: int = 1  # with more, `route` has a bias, and keeps half of them
    id_type: str = "int32"
    weight_type: str = "float32"
    layout: Layout = "dense"  # of the call's inputs, and of its output unless that would be dense
    known: Known | None = None
    has_special_rows: bool = False  # in x, as in a GEMM's case; only FP8 promises what they give
    runs: int = 1  # all must give the same bits
    is_quick: bool = False

    @property
    def ways(self) -> tuple[LayerWay, ...]:
        return FP8_LAYER_WAYS if self.has_special_rows else LAYER_WAYS + FP8_LAYER_WAYS
