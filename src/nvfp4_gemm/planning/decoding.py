"""Plans the decoding of NVFP4 activations to float16, which kernels/activation_run.cuh describes."""

import math
from typing import NamedTuple

from nvfp4_gemm.formats import blocked_size
from nvfp4_gemm.planning.problem import SLAB_K, Quantized
from nvfp4_gemm.planning.records import BLOCKED_SCALES, Fields
from nvfp4_gemm.planning.staging import Stager
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.planning.views import View, ceil_div, dense_view

_WORD_BYTES = 4


class DecodeUnit(NamedTuple):
    tokens: int
    slabs: int

    def count(self, shape: tuple[int, ...]) -> int:
        """Return how many units activations of this shape make."""
        *leading, tokens, k = shape
        return math.prod(leading) * ceil_div(tokens, self.tokens) * ceil_div(k, self.slabs * SLAB_K)


class ActivationDecoder:
    """Gives each group its units of decoding, and its part of the output."""

    def __init__(self, stager: Stager, unit: DecodeUnit) -> None:
        self._unit = unit
        self.units = 0
        self.problem_fields: Fields = {}  # of the last group added: in a stacked form, the only one
        self._stager = stager
        self._rows = 0

    def add(self, name: str, a: Quantized) -> Fields:
        """Return the group's fields."""
        *leading, tokens, k = a.shape
        data = self._stager.in_rows(f"{name}.data", a.data, _WORD_BYTES).as_stack()
        if a.layout == "blocked":
            scales = self._stager.blocked_scales(f"{name}.scales", a, alignment=1)
            scale_strides = blocked_size(tokens, k) if leading else 0, BLOCKED_SCALES
        else:
            rows = self._stager.in_rows(f"{name}.scales", a.scales, 1).as_stack()
            scales, scale_strides = rows.address, (rows.strides[0], rows.strides[1])
        fields = {
            "first_unit": self.units,
            "first_decoded_row": self._rows,
            "activations": data.address,
            "activation_stride": data.strides[1],
            "activation_scales": scales,
            "activation_scale_stride": scale_strides[1],
        }
        self.problem_fields = {
            "expert_strides.activations": data.strides[0],
            "expert_strides.activation_scales": scale_strides[0],
        }
        self.units += self._unit.count(a.shape)
        self._rows += math.prod(leading) * tokens * ceil_div(k, SLAB_K)
        if self._rows > LARGEST_SIZE:
            raise ValueError(f"{name} takes the call's activations past 2^37 values. Split the call.")
        return fields

    def reserve_output(self) -> View:
        """Return the decoded activations of all groups: rows of 64 k."""
        address = self._stager.builder.scratch(self._rows * SLAB_K * 2)
        return dense_view(address, "float16", 2, (self._rows, SLAB_K))
