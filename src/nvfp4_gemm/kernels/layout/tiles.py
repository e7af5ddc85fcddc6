"""How a problem divides into launches and tiles, for the kernels that dequantize weights in registers."""

from collections.abc import Iterator

from nvfp4_gemm.planning.problem import Form, Problem
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.planning.views import ceil_div


def by_weight_layout(problem: Problem) -> Iterator[tuple[Problem, tuple[bool, str]]]:
    """Yield the part for each build, with its key: whether weights are prepared, and the 16-bit type.

    The two weight layouts have a build each, so a list that mixes them takes two launches.
    """
    half_type = "bfloat16" if problem.groups[0].activation_type == "bfloat16" else "float16"
    for is_prepared in (True, False):
        groups = tuple(group for group in problem.groups if (group.b.layout == "repacked") == is_prepared)
        if groups:
            yield problem._replace(groups=groups), (is_prepared, half_type)


def count_claimed_tiles(problem: Problem, block_m: int, block_n: int) -> int:
    """Return how many tiles any sizes can ask for. Offsets that rise and fall give experts all the tokens."""
    tiles = sum(ceil_div(group.tokens, block_m) * ceil_div(group.n, block_n) for group in problem.groups)
    return tiles * (1 if problem.form == Form.LISTED else problem.group_count)


def count_max_tiles(problem: Problem, min_block_m: int, block_n: int) -> int:
    """Return how many tiles the scheduler can make at most, provided that offsets never decrease."""
    tiles = 0
    for group in problem.groups:
        m_blocks = ceil_div(group.tokens, min_block_m)
        if problem.form == Form.OFFSETS:
            m_blocks += min(problem.group_count, group.tokens) - 1
        elif problem.form == Form.COUNTS:
            m_blocks *= problem.group_count
        tiles += m_blocks * ceil_div(group.n, block_n)
    if tiles > LARGEST_SIZE:
        raise ValueError(
            f"The outputs hold over 2^31 tiles of {min_block_m} x {block_n} elements. Split the call."
        )
    return tiles
