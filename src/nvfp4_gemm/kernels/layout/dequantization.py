"""Plans how NVFP4 activations become float16, as kernels/activation_dequantizer.cuh describes."""

import math
from typing import NamedTuple

from nvfp4_gemm.kernels.layout.operands import packed_activation_fields
from nvfp4_gemm.kernels.layout.staging import Stager
from nvfp4_gemm.planning.problem import TILE_K, Problem, Quantized
from nvfp4_gemm.planning.records import Fields
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.planning.views import View, ceil_div, dense_view, round_up

# The fields of `DequantParams` in a kernel's Problem.
DEQUANT = {"dequant.out": "P", "dequant.shift": "I", "dequant.batch_k_tiles": "I"}


class DequantUnit(NamedTuple):
    """A block of tokens has 2^shift units, which take batches of its k-tiles round-robin."""

    unit_tokens: int
    k_tile_step: int  # a batch has a multiple of so many k-tiles, and K is padded to one
    shift: int
    batch_k_tiles: int
    start_k_tiles: int  # the k-tiles of every unit's first batch, if a typical unit has more


def count_m_blocks(shape: tuple[int, ...], unit_tokens: int) -> int:
    return math.prod(shape[:-2]) * ceil_div(shape[-2], unit_tokens)


def choose_unit(
    problem: Problem,
    unit_tokens: int,
    batch_k_tiles: int,
    warps: int,
    max_k_tiles: int,
    k_tile_step: int = 1,
) -> DequantUnit:
    """Return units of about `max_k_tiles` at most, and small enough to give each of `warps` one."""
    m_blocks = tokens = steps = 0
    for group in problem.groups:
        count = math.prod(group.a.shape[:-1])
        m_blocks += count_m_blocks(group.a.shape, unit_tokens)
        tokens, steps = tokens + count, steps + count * ceil_div(group.k, k_tile_step * TILE_K)
    mean_steps = max(ceil_div(steps, tokens), 1)
    filling_shift = min(warps // m_blocks, 2 * mean_steps - 1).bit_length() - 1
    shift = max(filling_shift, (ceil_div(mean_steps * k_tile_step, max_k_tiles) - 1).bit_length())
    unit_steps = ceil_div(mean_steps, 1 << shift)
    batches = ceil_div(unit_steps * k_tile_step, batch_k_tiles)
    batch_k_tiles = ceil_div(unit_steps, batches) * k_tile_step
    start_k_tiles = min(batch_k_tiles << shift, 0xFFFF) if batches > 1 else 0
    return DequantUnit(unit_tokens, k_tile_step, shift, batch_k_tiles, start_k_tiles)


class ActivationDequantizer:
    """Gives each group its units of dequantizing, and its part of the output."""

    def __init__(self, stager: Stager, unit: DequantUnit) -> None:
        self._unit = unit
        self.units = 0
        self._stager = stager
        self._rows = 0

    def add(self, name: str, a: Quantized, shared_fields: Fields) -> Fields:
        """Return the group's fields."""
        *leading, tokens, k = a.shape
        fields, _ = packed_activation_fields(name, a, self._stager, shared_fields)
        fields |= {"first_unit": self.units, "first_dequantized_row": self._rows}
        self.units += count_m_blocks(a.shape, self._unit.unit_tokens) << self._unit.shift
        self._rows += math.prod(leading) * tokens * round_up(ceil_div(k, TILE_K), self._unit.k_tile_step)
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
