"""Plans how NVFP4 activations become float16, as kernels/activation_dequantizer.cuh describes."""

import math
from typing import NamedTuple

from nvfp4_gemm.kernels.layout.operands import packed_activation_fields
from nvfp4_gemm.kernels.layout.staging import Stager
from nvfp4_gemm.planning.problem import TILE_K, Problem, Quantized
from nvfp4_gemm.planning.records import Fields
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.planning.views import View, ceil_div, dense_view

# The fields of `DequantParams` in a kernel's Problem.
DEQUANT = {"dequant.out": "P", "dequant.shift": "I", "dequant.batch_k_tiles": "I"}


class DequantUnit(NamedTuple):
    """A block of tokens has 2^shift units, which take batches of its k-tiles round-robin."""

    unit_tokens: int
    shift: int
    batch_k_tiles: int


def count_m_blocks(shape: tuple[int, ...], unit_tokens: int) -> int:
    return math.prod(shape[:-2]) * ceil_div(shape[-2], unit_tokens)


def choose_unit(
    problem: Problem, unit_tokens: int, batch_k_tiles: int, warps: int, max_k_tiles: int
) -> DequantUnit:
    """Return units of about `max_k_tiles` at most, and small enough to give each of `warps` one."""
    m_blocks = tokens = k_tiles = 0
    for group in problem.groups:
        count = math.prod(group.a.shape[:-1])
        m_blocks += count_m_blocks(group.a.shape, unit_tokens)
        tokens, k_tiles = tokens + count, k_tiles + count * ceil_div(group.k, TILE_K)
    mean_k_tiles = max(ceil_div(k_tiles, tokens), 1)
    filling_shift = min(warps // m_blocks, mean_k_tiles // 2).bit_length() - 1
    shift = max(filling_shift, (ceil_div(mean_k_tiles, max_k_tiles) - 1).bit_length())
    unit_k_tiles = ceil_div(mean_k_tiles, 1 << shift)
    return DequantUnit(unit_tokens, shift, ceil_div(unit_k_tiles, ceil_div(unit_k_tiles, batch_k_tiles)))


class ActivationDequantizer:
    """Gives each group its units of dequantizing, and its part of the output."""

    def __init__(self, stager: Stager, unit: DequantUnit, permutes_k: bool = False) -> None:
        self._unit = unit
        self.units = 0
        self.is_aligned = True  # as `packed_activation_fields` means it
        self._loaded_words = 2 if permutes_k else 1
        self._stager = stager
        self._rows = 0

    def add(self, name: str, a: Quantized, shared_fields: Fields) -> Fields:
        """Return the group's fields."""
        *leading, tokens, k = a.shape
        fields, is_aligned = packed_activation_fields(
            name, a, self._stager, shared_fields, self._loaded_words
        )
        self.is_aligned &= is_aligned
        fields |= {"first_unit": self.units, "first_dequantized_row": self._rows}
        self.units += count_m_blocks(a.shape, self._unit.unit_tokens) << self._unit.shift
        self._rows += math.prod(leading) * tokens * ceil_div(k, TILE_K)
        if max(self._rows, self.units) > LARGEST_SIZE:
            raise ValueError(f"{name} takes the call's activations past 2^37 values. Split the call.")
        return fields

    def reserve_output(self, shared_fields: Fields) -> View:
        """Return the dequantized activations of all groups: rows of 64 k."""
        address = self._stager.builder.scratch(self._rows * TILE_K * 2)
        shared_fields |= {
            "dequant.out": address,
            "dequant.shift": self._unit.shift,
            "dequant.batch_k_tiles": self._unit.batch_k_tiles,
        }
        return dense_view(address, "float16", 2, (self._rows, TILE_K))
