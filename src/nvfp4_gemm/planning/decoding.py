"""Plans kernels/decode_activations.cu, which turns NVFP4 activations into float16 ahead of a GEMM."""

import math

from nvfp4_gemm.compiler.variants.copying import DECODE_ACTIVATIONS
from nvfp4_gemm.formats import blocked_size
from nvfp4_gemm.planning.problem import SLAB_K, Quantized
from nvfp4_gemm.planning.records import BLOCKED_SCALES, Fields
from nvfp4_gemm.planning.staging import Stager
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.planning.views import View, ceil_div, dense_view
from nvfp4_gemm.runtime.device import LaunchShape

_UNIT_TOKENS = DECODE_ACTIVATIONS.constant("UNIT_TOKENS")
_UNIT_K = DECODE_ACTIVATIONS.constant("UNIT_SLABS") * SLAB_K
_WORD_BYTES = 4


class ActivationDecoder:
    """Gives each group its part of the decoder's grid and of its output."""

    def __init__(self, stager: Stager) -> None:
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
            "first_decode_unit": self.units,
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
        self.units += math.prod(leading) * ceil_div(tokens, _UNIT_TOKENS) * ceil_div(k, _UNIT_K)
        self._rows += math.prod(leading) * tokens * ceil_div(k, SLAB_K)
        if self._rows > LARGEST_SIZE:
            raise ValueError(f"{name} takes the call's activations past 2^37 values. Split the call.")
        return fields

    def reserve_output(self) -> View:
        """Return the decoded activations of all groups: rows of 64 k."""
        address = self._stager.builder.scratch(self._rows * SLAB_K * 2)
        return dense_view(address, "float16", 2, (self._rows, SLAB_K))

    def launch_shape(self, starts_early: bool) -> LaunchShape:
        return LaunchShape((self.units, 1, 1), _UNIT_TOKENS * SLAB_K // 8, starts_early=starts_early)
