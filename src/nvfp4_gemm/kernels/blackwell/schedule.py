"""The host's schedule for listed groups, which listed_tiles.cuh looks up."""

from collections.abc import Sequence
from typing import NamedTuple

from nvfp4_gemm.kernels.blackwell.variants import BLACKWELL
from nvfp4_gemm.planning.problem import ATOM_ROWS, BLOCK_K, SCALE_K, Group
from nvfp4_gemm.planning.views import ceil_div, round_up
from nvfp4_gemm.runtime.device import DeviceFacts

BLOCK_M_STEP, TOKEN_STEP, MIN_BLOCK_M, MID_ATOM_BLOCK_M, MAX_BLOCK_M = map(
    BLACKWELL[1].constant, ("BLOCK_M_STEP", "TOKEN_STEP", "MIN_BLOCK_M", "MID_ATOM_BLOCK_M", "MAX_BLOCK_M")
)

# Prefetched data must outlast the previous kernel's traffic, and each half of L2 may keep its own copy.
_PREFETCHED_SHARE_OF_L2 = 1 / 4
_WEIGHT_BYTES_PER_K_BLOCK = ATOM_ROWS * (BLOCK_K // 2 + BLOCK_K // SCALE_K)


class Tiling(NamedTuple):
    position: int  # in the caller's list
    group: Group
    m_blocks: int
    n_blocks: int
    block_m: int  # the tokens of each tile but the last along M
    last_block_m: int
    box_tokens: int

    @property
    def boxes(self) -> list[int]:
        """The tokens in the box of each map. A second is for what the first leaves of the last tile."""
        return list(filter(None, (self.box_tokens, self.last_block_m % self.box_tokens)))

    @property
    def tiles(self) -> int:
        return self.m_blocks * self.n_blocks


class Schedule(NamedTuple):
    tilings: list[Tiling]  # in the order in which they run
    workers: int
    early_workers: int
    prefetched_k_blocks: int


def n_blocks(group: Group, ctas: int) -> int:
    return ceil_div(group.n, ctas * ATOM_ROWS)


def schedule(groups: Sequence[Group], ctas: int, facts: DeviceFacts) -> Schedule:
    """Cut the groups by the rule of `BlackwellPolicy` in stacked_tiles.cuh, and choose the grid."""
    # The longest tiles go first, so that the workers end close together.
    ordered = sorted(enumerate(groups), key=lambda entry: (-entry[1].k, -entry[1].tokens))
    available = facts.sm_count // ctas
    tilings = [_tiling(*entry, ctas, MIN_BLOCK_M) for entry in ordered]
    workers = sum(tiling.tiles for tiling in tilings)
    if workers > available:
        tilings = [_tiling(*entry, ctas, MAX_BLOCK_M) for entry in ordered]
        tiles = sum(tiling.tiles for tiling in tilings)
        # The fewest workers that need no extra wave, so that the last wave is as full as the others.
        workers = ceil_div(tiles, ceil_div(tiles, available))
        cost = sum(
            _k_blocks(each.group) * each.tiles * max(each.group.tokens // each.m_blocks, MIN_BLOCK_M)
            for each in tilings
        )
        # A group whose K is so long that even a narrow tile is a worker's whole share gets narrow tiles.
        # The rounding is the device's, so that a list is cut just as a stack of the same sizes is.
        tilings = [
            _tiling(each.position, each.group, ctas, MIN_BLOCK_M)
            if 1.2 * cost <= 1.2001 * workers * MIN_BLOCK_M * _k_blocks(each.group)
            else each
            for each in tilings
        ]
    room = int(facts.l2_bytes * _PREFETCHED_SHARE_OF_L2) // (workers * ctas * _WEIGHT_BYTES_PER_K_BLOCK)
    # The SMs that this grid leaves idle are the best guess at those that the previous one did.
    return Schedule(tilings, workers, available - workers, min(room, _k_blocks(tilings[0].group)))


def _k_blocks(group: Group) -> int:
    return ceil_div(group.k, BLOCK_K)


def _tiling(position: int, group: Group, ctas: int, most_tokens: int) -> Tiling:
    m_blocks = ceil_div(group.tokens, most_tokens)
    block_m = round_up(ceil_div(group.tokens, m_blocks), TOKEN_STEP if m_blocks > 1 else BLOCK_M_STEP)
    last_start = (m_blocks - 1) * block_m
    last = round_up(group.tokens - last_start, BLOCK_M_STEP)
    # In a pair, a box cannot run from a split tile's head into its tail: see `is_split` in tile.cuh. The
    # first tile then takes the head's box too, as a third map would make every build's parameters larger.
    is_split = last_start % ATOM_ROWS and last != MID_ATOM_BLOCK_M
    box_tokens = TOKEN_STEP if is_split and ctas > 1 else block_m
    return Tiling(position, group, m_blocks, n_blocks(group, ctas), block_m, last, box_tokens)


def reciprocal(divisor: int) -> tuple[int, int]:
    """Return a 32-bit factor and a shift that divide any number below 2^31 exactly."""
    shift = 31 + (divisor - 1).bit_length()
    return ceil_div(1 << shift, divisor), shift
