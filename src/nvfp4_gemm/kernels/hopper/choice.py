"""The cost model that chooses among the builds of `hopper`.

It only has to rank them. Where the host knows just the mean or the capacity of the groups, the build still
fits its tiles to the true sizes on the device.
"""

import math
from collections import Counter
from typing import NamedTuple

from nvfp4_gemm.kernels.hopper.relay import plan as relay
from nvfp4_gemm.kernels.layout.tiles import count_max_tiles
from nvfp4_gemm.planning.problem import ATOM_ROWS, BLOCK_K, Form, Problem
from nvfp4_gemm.planning.views import ceil_div
from nvfp4_gemm.runtime.device import DeviceFacts


class Build(NamedTuple):
    """An SM's times in microseconds, fitted to measurements on an H200. A block is 128 x 256 weights."""

    block_m: int
    block_n: int  # the weight rows that one SM takes
    start: float
    block: float
    block_per_token: float
    ends: float  # of 128 rows: the prologue and the epilogue
    ends_per_token: float
    last_wave: float  # what an uneven end adds, in tiles


BUILDS = {
    "narrow": Build(16, 128, 4.7, 0.354, 0.0263, 0.33, 0.0025, 0.57),
    "medium": Build(96, 256, 6.3, 0.513, 0.0108, 0.34, 0.0097, 0.21),
    "wide": Build(256, 128, 5.0, 0.55, 0.0066, 1.14, 0.0053, 0.31),
}
# FP8 halves the tensor cores' share of a block.
_FP8_SHARE = 0.5
# The medium build dequantizes NVFP4 tokens again for each tile.
_MEDIUM_NVFP4_SHARE = 1.2
BYTES_PER_MICROSECOND = 3.1e6
# From here on, the relay build's shorter chain of MMAs makes up for its slower start.
_LONG_K = 1024


class Groups(NamedTuple):
    """Some groups of one shape, whose tokens may only be a mean."""

    number: float
    tokens: float
    n: int
    k: int


def fastest_build(problem: Problem, possible: list[str], facts: DeviceFacts) -> str:
    has_long_k = max(group.k for group in problem.groups) >= _LONG_K
    if "relay" in possible and has_long_k and relay.takes_one_wave(problem, facts):
        return "relay"
    narrow = BUILDS["narrow"]
    if "narrow" in possible and count_max_tiles(problem, narrow.block_m, narrow.block_n) <= facts.sm_count:
        return "narrow"
    guesses = _guesses(problem)
    return min(
        (name for name in possible if name in BUILDS),
        key=lambda name: math.prod(time_of(name, guess, problem, facts) for guess in guesses),
    )


def _guesses(problem: Problem) -> list[list[Groups]]:
    """Return equally likely sets of groups."""
    if problem.form == Form.LISTED:
        counts = Counter((int(group.tokens), group.n, group.k) for group in problem.groups)
        return [[Groups(count, *shape) for shape, count in counts.items()]]
    (group,), experts = problem.groups, problem.group_count
    # Counts may be anywhere up to the capacity.
    means = (
        [group.tokens / experts] if problem.form == Form.OFFSETS else [group.tokens / 16, group.tokens / 2]
    )
    shares_hit = [-math.expm1(-mean) for mean in means]
    return [
        [Groups(experts * hit, mean / hit, group.n, group.k)]
        for mean, hit in zip(means, shares_hit, strict=True)
    ]


def time_of(name: str, all_groups: list[Groups], problem: Problem, facts: DeviceFacts) -> float:
    build, is_nvfp4 = BUILDS[name], problem.groups[0].activation_type == "nvfp4"
    per_token = build.block_per_token * (_FP8_SHARE if problem.precision == "fp8" else 1)
    per_token *= _MEDIUM_NVFP4_SHARE if is_nvfp4 and name == "medium" else 1
    work = moved = values = longest = 0.0
    for count, tokens, n, k in all_groups:
        passes: float = math.ceil(tokens / build.block_m)
        if problem.form != Form.LISTED:
            # Sizes that scatter about their mean leave some last tiles nearly empty.
            passes = math.hypot(1, tokens / build.block_m)
        width = tokens / passes
        rows = k / BLOCK_K * (build.block + width * per_token) + build.ends + width * build.ends_per_token
        work += count * passes * ceil_div(n, ATOM_ROWS) * rows
        longest = max(longest, rows * build.block_n / ATOM_ROWS)
        values += count * tokens * k
        moved += count * n * (k * 9 / 16 + 2 * tokens)
    multiplying = work / facts.sm_count + build.last_wave * longest
    reading = (moved + values * (9 / 16 if is_nvfp4 else 2)) / BYTES_PER_MICROSECOND
    # The wide build first writes NVFP4 activations to scratch memory as float16.
    copied = values * (9 / 16 + 2) if is_nvfp4 and name == "wide" else 0
    # In a layer, only the medium build saves the pass that gathers the rows.
    if problem.unsorted is not None and name != "medium":
        copied += values * (2 + 2)
    overlapped = max(multiplying, reading) + 0.15 * min(multiplying, reading)
    return build.start + copied / BYTES_PER_MICROSECOND + overlapped
