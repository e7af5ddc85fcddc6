"""The plan cache, which serves every operation and every kind of array.

A call on device arrays is known by its signature. Any other is known by what it asks of its planner.
"""

import contextlib
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.execution.binding import BoundPlan
from nvfp4_gemm.execution.operands import Arrays, Result
from nvfp4_gemm.execution.signature import Signature
from nvfp4_gemm.planning.buckets import MOST_BUCKETED_TOKENS, TokenBound, bucket_of, with_token_bound
from nvfp4_gemm.planning.launch_plan import LaunchPlan
from nvfp4_gemm.planning.overlap import Span
from nvfp4_gemm.planning.views import View
from nvfp4_gemm.runtime.device import Device

_MOST_PLANS = 1024


class Call(NamedTuple):
    """A call whose arguments have been read. `planner(*request)` checks their layouts and plans it."""

    arrays: Arrays
    device: Device
    planner: Callable[..., LaunchPlan]
    request: tuple[Any, ...]


class CachedPlan:
    def __init__(self, plan: LaunchPlan, device: Device) -> None:
        self.plan = plan
        self.device = device
        self.is_checked = not plan.checks
        self.idle: list[BoundPlan] = []  # a call takes one out, so threads never share one
        # For a plan that is known by a signature: what reading the arguments would tell again.
        self.in_slot_order: Callable[[list[int]], Sequence[int]] = tuple  # for the signature's bases
        self.libraries = 0
        self.results: Sequence[Result] = ()
        self.spans: Sequence[Span] = ()
        self.checked_placement = b""  # of the last interleaved arrays that did not overlap

    @functools.cached_property
    def span_table(self) -> NDArray[np.int64]:
        return np.array(self.spans, np.int64)


_plans: OrderedDict[object, CachedPlan] = OrderedDict()


def clear() -> None:
    _plans.clear()


def find(signature: Signature) -> CachedPlan | None:
    """Return the plan of the call's bucket, or else one for its exact token count."""
    return _plans.get(signature.key) or _plans.get((signature.key, signature.tokens))


def plan_for(call: Call, signature: Signature | None = None) -> CachedPlan:
    """Return a call's plan, once the call has passed every check of its arrays' layouts."""
    positions = None if signature is None else _positions_in(signature, call.arrays)
    if signature is None or positions is None:
        key = call.planner, call.request, call.device
        cached = _plans.get(key) or _stored(key, CachedPlan(call.planner(*call.request), call.device))
    elif (known := find(signature)) is not None:
        cached = known
    else:
        return _plan_signature(call, signature, positions)
    _check(call.arrays, cached.plan)
    return cached


def _check(arrays: Arrays, plan: LaunchPlan) -> None:
    if arrays.scratch is not None and arrays.scratch.size < plan.scratch_bytes:
        copies = f", with its copies of {', '.join(plan.staged)}" if plan.staged else ""
        raise ValueError(
            f"scratch has {arrays.scratch.size} bytes, and this call needs {plan.scratch_bytes}{copies}. "
            "Pass a buffer of that size, or omit it."
        )
    arrays.check_overlap()


def _positions_in(signature: Signature, arrays: Arrays) -> list[int] | None:
    """Find each slot's base among the signature's, unless two arrays have the same one."""
    if arrays.on_host or any(result.is_on_host for result in arrays.results):
        return None
    positions = {base: position for position, base in enumerate(signature.bases)}
    positions[0] = 0  # for slots that are filled later, and for empty arrays that have no address
    given = [base for base in signature.bases if base]
    if len(given) != len(positions) - 1 or sorted(given) != sorted(base for base in arrays.bases if base):
        return None
    return [positions[base] for base in arrays.bases]


def _plan_signature(call: Call, signature: Signature, positions: list[int]) -> CachedPlan:
    arrays, tokens = call.arrays, signature.tokens
    by_token = {slot for slot, position in enumerate(positions) if position in signature.by_token}
    plan = None
    in_order = [
        view for _, _, view, _ in arrays.on_device if view.slot in by_token and _has_rows_in_order(view)
    ]
    if 0 < tokens <= MOST_BUCKETED_TOKENS and len(in_order) == len(signature.by_token):
        by_token.update(result.view.slot for result in arrays.results)
        bound = TokenBound(bucket_of(tokens))
        # If the bound will not do, the exact count decides, and any error then names the real sizes.
        with contextlib.suppress(ValueError):
            plan = call.planner(*with_token_bound(call.request, by_token, bound))
    if plan is None:
        key: object = (signature.key, tokens) if tokens else signature.key
        cached, by_token = CachedPlan(call.planner(*call.request), call.device), set()
        cached.results = arrays.results
    else:
        key, cached = signature.key, CachedPlan(plan, call.device)
        cached.results = with_token_bound(tuple(arrays.results), by_token, bound)
    _check(arrays, cached.plan)  # before the plan is stored, as a known signature skips this
    cached.in_slot_order, cached.libraries = operator.itemgetter(*positions), arrays.libraries
    if any(operand.is_output for operand in arrays.on_device):
        operands = sorted(arrays.on_device, key=lambda operand: not operand.is_output)
        cached.spans = [_span(view, out, view.slot in by_token) for _, _, view, out in operands if view.size]
    return _stored(key, cached)


def _has_rows_in_order(view: View) -> bool:
    """Whether each row lies wholly after the one before, so that adding rows breaks no rule on layouts."""
    return view.strides[0] >= view.shape[1] * view.strides[1] > 0


def _span(view: View, is_output: bool, is_by_token: bool) -> Span:
    low, high = view.byte_range
    if not is_by_token:
        return view.slot, low, high, 0, is_output
    return view.slot, low, high - view.shape[0] * view.strides[0], view.strides[0], is_output


def _stored(key: object, cached: CachedPlan) -> CachedPlan:
    _plans[key] = cached
    if len(_plans) > _MOST_PLANS:
        _plans.popitem(last=False)
    return cached
