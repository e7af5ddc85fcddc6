"""Token counts share launch plans in buckets, as planning takes far longer than launching.

A bucket's plan is made for its largest count. Grids and scratch keep that size, and each launch writes the
real count over the kernels' parameters and tensor maps, so no kernel touches a row that the call lacks.
"""

from collections.abc import Container
from typing import Any

from nvfp4_gemm.planning.problem import Quantized
from nvfp4_gemm.planning.views import View

# With more tokens, the kernels run for much longer than planning takes.
MOST_BUCKETED_TOKENS = 2**16


class TokenBound(int):
    """A bucket's largest count, in place of the real one.

    A struct field or tensor map that is given this very object receives the real count at launch.
    Arithmetic on it gives plain ints, so a planner may only compute upper bounds from it.
    """


class NeedsExactCountError(ValueError):
    """A planner cannot work from a `TokenBound`."""


def bucket_of(tokens: int) -> int:
    """Round up by under a quarter, to one of four counts in each doubling."""
    if tokens <= 8 or tokens > MOST_BUCKETED_TOKENS:
        return tokens
    step = 1 << tokens.bit_length() - 3
    return (tokens + step - 1) & -step


def bucket_before(bucket: int) -> int:
    """Return the largest count of the next smaller bucket."""
    if bucket > MOST_BUCKETED_TOKENS:
        return MOST_BUCKETED_TOKENS
    return bucket - (1 << max((bucket - 1).bit_length() - 3, 0))


def with_token_bound(request: Any, slots: Container[int], bound: TokenBound) -> Any:
    """Return a planner's arguments with `bound` as the first size of the arrays in `slots`."""
    if isinstance(request, View):
        return request._replace(shape=(bound, *request.shape[1:])) if request.slot in slots else request
    if not isinstance(request, tuple):
        return request
    if isinstance(request, Quantized) and request.data.slot in slots:
        request = request._replace(shape=(bound, *request.shape[1:]))
    return tuple.__new__(type(request), [with_token_bound(part, slots, bound) for part in request])
