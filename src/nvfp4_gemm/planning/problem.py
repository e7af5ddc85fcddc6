"""A GEMM call, with every array replaced by its layout. It is hashable."""

from enum import IntEnum
from typing import NamedTuple

from nvfp4_gemm.formats import BLOCK_VALUES
from nvfp4_gemm.planning.views import Address, View

SCALE_K = BLOCK_VALUES  # values that share a scale
TILE_K = 64  # values under one atom of blocked scales
BLOCK_K = 256  # values in a 128-byte row of packed data
ATOM_ROWS = 128
GATE_ROWS = 8  # gated weights have so many gate rows, then as many up rows, and so on
ATOM_BYTES = ATOM_ROWS * TILE_K // SCALE_K

# In the order of the kernels' ElementType.
FLOAT_TYPES = {"float16": 2, "bfloat16": 2, "float32": 4}

PRECISIONS = ("exact", "fp8")

# A number that the host knows, or float32 in memory: one in all, or one for each expert.
Scalar = float | View


class Form(IntEnum):
    """How the groups are given. The kernels have the same enumeration."""

    LISTED = 0
    OFFSETS = 1
    COUNTS = 2


class Quantized(NamedTuple):
    """An NVFP4 matrix or stack of matrices.

    `layout` is that of the scales, "rows" or "blocked". It is "repacked" for weights prepared for kernels
    that dequantize them in registers: `data` is then `[..., bytes]` and holds the scales too.
    """

    shape: tuple[int, ...]
    layout: str
    data: View
    scales: View
    global_scale: Scalar


class Group(NamedTuple):
    """One product, or in the stacked forms all of them. `label` follows an argument's name in messages."""

    label: str
    a: Quantized | View
    b: Quantized
    out: View | None
    alpha: Scalar
    bias: View | None
    names: tuple[str, str] = ("a", "b")  # of the two operands' arguments
    row_scales: Address | None = None  # of activations rounded to FP8: a dense float32 for each row

    @property
    def a_name(self) -> str:
        return self.names[0] + self.label

    @property
    def b_name(self) -> str:
        return self.names[1] + self.label

    @property
    def activation_type(self) -> str:
        return "nvfp4" if isinstance(self.a, Quantized) else self.a.dtype

    @property
    def tokens(self) -> int:
        return self.a.shape[-2]

    @property
    def n(self) -> int:
        return self.b.shape[-2]

    @property
    def k(self) -> int:
        return self.b.shape[-1]

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.a.shape[:-1], self.n)


class FusedActivation(NamedTuple):
    """What a stacked GEMM applies to its results. Its output then has dense, aligned rows of 16-bit values.

    With `up_global_scales`, a dense float32 for each expert, weights and bias alternate between gate and up
    by `GATE_ROWS`, the weights' own global scale is the gate's, and the output has half as many columns.
    A kernel with `Fusion.AMAX` raises each expert's float32 in `amax` to its largest finite magnitude.
    """

    # These are the fields of `Activation`.
    function: str
    limit: float | None
    alpha: float
    up_offset: float
    limit_after: bool
    gate_softcap: float | None
    up_softcap: float | None

    up_global_scales: View | None
    amax: View | None = None


class Unsorted(NamedTuple):
    """A layer's choices of experts, in place of offsets.

    Without `weights`, the GEMM reads a row for each token, and writes one for each of its slots.
    With them it reads a row for each pair, and writes each token's weighted sum.
    """

    ids: View  # dense `[tokens, top_k]`, as `weights` is
    experts: range
    weights: View | None


class Problem(NamedTuple):
    form: Form
    groups: tuple[Group, ...]
    sizes: View | None  # offsets or counts
    out_type: str | None
    kernel: str | None
    activation: FusedActivation | None = None
    is_settled: bool = False  # the sizes and the weights are final before the launch ahead of this one begins
    source_rows: View | None = None  # for each token, its row of the 16-bit activations
    unsorted: Unsorted | None = None
    precision: str = "exact"

    @property
    def group_count(self) -> int:
        """The number of products."""
        return len(self.groups) if self.form == Form.LISTED else self.groups[0].b.shape[0]
