"""Schedules a short list of groups on the host, as kernels/scheduler.cuh would on the device.

hopper/listed_schedule.cuh reads the result. The costs are those of `HopperPolicy`, in hopper/storage.cuh.
"""

import bisect
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.planning.problem import ATOM_ROWS, BLOCK_K, TILE_K, Group
from nvfp4_gemm.planning.views import ceil_div, round_up

M_BLOCK = struct.Struct("<BBH")
WORKER_TILES = struct.Struct("<4s5H2x")

_LARGEST_FIELD = 0xFFFF
_START_COST = 120
_K_TILES = BLOCK_K // TILE_K


def padded_block_m(tokens: int) -> int:
    """Return the smallest `wgmma` of ptx/wgmma.cuh that holds so many tokens."""
    is_fine = 32 < tokens <= 128 or 160 < tokens <= 224
    return round_up(tokens, 16 if is_fine else 32)


class Costs:
    """The unit is the time in which the tensor cores multiply one token by 128 rows and 256 k."""

    def __init__(self, variant: Variant) -> None:
        self.step, self.narrowest, self.widest = map(
            variant.constant, ("BLOCK_M_STEP", "MIN_BLOCK_M", "MAX_BLOCK_M")
        )
        self.block_n = variant.constant("CTAS") * ATOM_ROWS
        self._is_bfloat16 = variant.constant("BFLOAT16")
        self._is_fp8 = variant.constant("FP8")
        self._unrolls = variant.constant("PREPARED") or variant.constant("NVFP4")

    def k_block(self, tokens: int) -> int:
        block_m = padded_block_m(tokens)
        if self._is_fp8:
            return 66 + block_m * 10 // 32
        dequantizing = 56 + block_m * 21 // 32 if self._is_bfloat16 else 50 + block_m * 20 // 32
        return max(dequantizing, 8 + block_m * 31 // 32, block_m * 35 // 32 - 21)

    def ends(self, block_m: int) -> int:
        """Return the cost of a tile's prologue and epilogue."""
        return _START_COST + block_m * 11 // 16

    def tile(self, block_m: int, k: int) -> int:
        return ceil_div(k, BLOCK_K) * self.k_block(block_m) + self.ends(block_m)

    def block_m_for(self, cost: float, k: int) -> float:
        """Return about how many tokens a tile of this cost has."""
        k_blocks = ceil_div(k, BLOCK_K)
        if self._is_fp8:
            return (cost - _START_COST) / (k_blocks * 0.55 + 11 / 16)
        return (cost - _START_COST) / (k_blocks + 11 / 16) - 4

    def k_split_step(self, tokens: int) -> int:
        return _K_TILES if self._is_fp8 or (self._unrolls and tokens <= 112) else _K_TILES // 2


class MBlock(NamedTuple):
    group: int
    first_token: int
    tokens: int
    n_blocks: int
    k: int
    cost: int  # of each of its tiles


def listed_schedule(
    groups: Sequence[Group], costs: Costs, workers: int, cached_bytes: int, room: int
) -> bytes | None:
    """Return the packed schedule, or None if it needs more than `room` bytes or should be dynamic."""
    if any(
        type(group.tokens) is not int or max(group.tokens, group.n // 16, group.k // 16) > _LARGEST_FIELD
        for group in groups
    ):
        return None
    most_m_blocks = (room - workers * WORKER_TILES.size) // M_BLOCK.size
    if sum(ceil_div(group.tokens, costs.widest) for group in groups) > most_m_blocks:
        return None
    m_blocks = _cut_along_m(groups, costs, workers)
    first_tiles = [0, *itertools.accumulate(block.n_blocks for block in m_blocks)]
    first_costs = [0, *itertools.accumulate(block.n_blocks * block.cost for block in m_blocks)]
    largest = max(block.cost for block in m_blocks)
    has_many_waves = first_costs[-1] > 3 * workers * largest
    is_dynamic = has_many_waves and sum(2 * group.tokens * group.k for group in groups) > cached_bytes
    if is_dynamic or len(m_blocks) > most_m_blocks or first_tiles[-1] > _LARGEST_FIELD:
        return None

    if first_tiles[-1] <= workers:
        splits = [(min(worker, first_tiles[-1]), 0) for worker in range(workers + 1)]
    else:
        # A share is longer than any tile, so no tile is split twice and partials are ready in time.
        share = max(ceil_div(first_costs[-1], workers), largest + costs.ends(costs.widest))
        # A split costs each worker another prologue and epilogue, so whole tiles may be faster.
        with_split = share + costs.ends(max(block.tokens for block in m_blocks))
        splits = _whole_tiles(with_split, m_blocks, workers) or [
            _split_at(worker * share, m_blocks, first_tiles, first_costs, costs)
            for worker in range(workers + 1)
        ]
    return _packed(m_blocks, first_tiles, splits)


def _cut_along_m(groups: Sequence[Group], costs: Costs, workers: int) -> list[MBlock]:
    """When there is little work, a smaller block_m keeps more workers busy."""
    total = 0
    for group in groups:
        count = ceil_div(group.tokens, costs.widest)
        total += count * ceil_div(group.n, costs.block_n) * costs.tile(group.tokens // count, group.k)
    # A tile may cost somewhat more than an even share, because that is faster than a smaller one and a fixup.
    budget = 1.2 * total / workers
    m_blocks = []
    for index, group in enumerate(groups):
        affordable = costs.block_m_for(budget, group.k)
        most_steps = ceil_div(int(min(max(affordable, costs.narrowest), costs.widest)), costs.step)
        steps = ceil_div(group.tokens, costs.step)
        block_m = ceil_div(steps, ceil_div(steps, most_steps)) * costs.step
        for first in range(0, group.tokens, block_m):
            tokens = min(block_m, group.tokens - first)
            n_blocks = ceil_div(group.n, costs.block_n)
            m_blocks.append(MBlock(index, first, tokens, n_blocks, group.k, costs.tile(tokens, group.k)))
    return m_blocks


def _whole_tiles(most_cost: int, m_blocks: Sequence[MBlock], workers: int) -> list[tuple[int, int]] | None:
    """Return the most even splits between tiles, or None if they give a worker more than this cost."""
    first_costs = [0, *itertools.accumulate(block.cost for block in m_blocks for _ in range(block.n_blocks))]

    def filled_to(cost: int) -> list[tuple[int, int]] | None:
        tiles = [0]
        for _ in range(workers):
            tiles.append(bisect.bisect_right(first_costs, first_costs[tiles[-1]] + cost) - 1)
        return [(tile, 0) for tile in tiles] if tiles[-1] == len(first_costs) - 1 else None

    if not filled_to(most_cost):
        return None
    return filled_to(bisect.bisect_left(range(most_cost), True, key=lambda cost: bool(filled_to(cost))))


def _split_at(
    position: int,
    m_blocks: Sequence[MBlock],
    first_tiles: Sequence[int],
    first_costs: Sequence[int],
    costs: Costs,
) -> tuple[int, int]:
    """Return the tile and the k-tile of the split nearest to a point on the axis of cost."""
    index = bisect.bisect_right(first_costs, position) - 1
    if index == len(m_blocks):
        return first_tiles[-1], 0
    block = m_blocks[index]
    whole_tiles, rest = divmod(position - first_costs[index], block.cost)
    step = costs.k_split_step(block.tokens)
    work = max(rest - costs.ends(block.tokens) / 2, 0)
    k_tile = step * round(work * _K_TILES / (step * costs.k_block(block.tokens)))
    # A split may not fall inside a last k-block that K does not fill.
    is_inside = k_tile * TILE_K < block.k and k_tile <= block.k // BLOCK_K * _K_TILES
    tile = first_tiles[index] + whole_tiles
    return (tile, k_tile) if k_tile == 0 or is_inside else (tile + 1, 0)


def _packed(
    m_blocks: Sequence[MBlock], first_tiles: Sequence[int], splits: Sequence[tuple[int, int]]
) -> bytes:
    """A worker runs its tiles backwards, so the m-blocks and their tiles are numbered from the end."""
    records = [M_BLOCK.pack(block.group, block.tokens - 1, block.first_token) for block in m_blocks]
    workers = []
    for (first_tile, first_k_tile), (last_tile, end_k_tile) in itertools.pairwise(splits):
        end_tile = last_tile + (end_k_tile > 0)
        index = max(bisect.bisect_left(first_tiles, end_tile) - 1, 0)
        place = len(m_blocks) - index, first_tiles[index + 1] - end_tile
        k_range = end_k_tile or _LARGEST_FIELD, first_k_tile
        workers.append(WORKER_TILES.pack(records[index], *place, end_tile - first_tile, *k_range))
    return b"".join([*workers, *reversed(records)])
