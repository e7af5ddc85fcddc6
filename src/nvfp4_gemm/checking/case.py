"""What a case says about a GEMM, and the ways in which it can be run."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from nvfp4_gemm.checking.placement import Layout
from nvfp4_gemm.planning.problem import Form

# Sums of all but the last kind are exact, even in FP8, so those results are compared bit for bit.
Values = Literal[
    "task",  # the GPU MODE task's: magnitudes up to 1.5, under scales of 1 and 2
    "codes",  # all 16 codes, under scales of 1 and 2; in FP8, only on as many sides as its sums hold
    "every activation",  # each code under each finite scale, or each exponent, times the identity
    "every weight",  # the identity, times each code under each finite scale
    "full range",  # all codes and all finite scales at random, on both sides
]


class Way(NamedTuple):
    """A form of the call, and a state of the weights."""

    form: Form
    is_prepared: bool

    def __str__(self) -> str:
        return f"{self.form.name.lower()}, {'prepared' if self.is_prepared else 'raw'}"


@dataclass(frozen=True)
class Case:
    """Groups of `m[i]` tokens. The stacked forms give every expert the last group's N and K."""

    name: str
    m: tuple[int, ...]
    n: int | tuple[int, ...]
    k: int | tuple[int, ...]
    values: Values = "codes"
    activation_type: str = "nvfp4"
    out_type: str = "float16"
    scale_layout: str = "blocked"
    input_layout: Layout = "dense"
    out_layout: Layout = "padded"
    factors: Literal["host", "device"] | None = None  # where alpha and both global scales are
    bias_type: str | None = None  # the bias is on the host only if the factors are
    shares_factors: bool = False  # one alpha, global scale and bias for all groups
    has_nan_scales: bool = False
    has_special_rows: bool = False  # every other one: zeros, NaN, infinities and the ends of a 16-bit range
    precision: str = "exact"
    spare_rows: int = 3  # of NaN, past the last offset or the largest count
    # What the device is told, instead of the truth. Clamped, they give `m`.
    offsets: tuple[int, ...] | None = None
    counts: tuple[int, ...] | None = None
    experts_collide: bool = False  # several write the same rows, so all are given the same weights
    runs: int = 1  # of one plan; a second shows that the first left its scratch fit for use
    is_quick: bool = False
    telling_way: Way | None = None  # the way to prefer, where there is time for only one

    @property
    def shapes(self) -> list[tuple[int, int, int]]:
        """M, N and K of each group."""
        n, k = ((size,) * len(self.m) if isinstance(size, int) else size for size in (self.n, self.k))
        return list(zip(self.m, n, k, strict=True))

    @property
    def expert_shape(self) -> tuple[int, int]:
        """N and K in the stacked forms."""
        n, k = (size if isinstance(size, int) else size[-1] for size in (self.n, self.k))
        return n, k

    @property
    def ways(self) -> list[Way]:
        lies = {Form.OFFSETS: self.offsets, Form.COUNTS: self.counts}
        forms = [form for form, sizes in lies.items() if sizes is not None] or list(Form)
        return [Way(form, is_prepared) for form in forms for is_prepared in (False, True)]

    def in_form(self, form: Form) -> "Case":
        n, k = self.expert_shape
        stacked = replace(self, n=n, k=k)
        return self if form == Form.LISTED or stacked.shapes == self.shapes else stacked
