"""The one path on which every operation reaches its device.

It finds the call's plan, chooses the stream, runs any first-use check that is due, allocates new results,
borrows scratch, binds the addresses and launches.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from nvfp4_gemm.execution import plan_cache
from nvfp4_gemm.execution.binding import BoundPlan
from nvfp4_gemm.execution.first_use import check_on_first_use
from nvfp4_gemm.execution.operands import Arrays, Result, refuse_capture
from nvfp4_gemm.execution.plan_cache import CachedPlan, Call
from nvfp4_gemm.execution.signature import Signature, signature_of
from nvfp4_gemm.planning.buckets import TokenBound
from nvfp4_gemm.planning.overlap import are_clearly_apart, relative_placement
from nvfp4_gemm.planning.views import COUNTER_SLOT, SCRATCH_SLOT, round_up
from nvfp4_gemm.runtime.arrays import Array, as_array, numpy_dtype
from nvfp4_gemm.runtime.device import Buffer, Device, Stream

# Memory that an operation's graphs use at every replay, by its address.
GraphMemory = dict[int, Buffer]

_LARGEST_SIZE_STEP = 256 << 20
_NEW_OUTPUTS_REMEDY = "Pass out=, for which the result of a call before the capture will do."


def read_and_launch(
    read: Callable[..., Call],
    arguments: tuple[Any, ...],
    stream: Any,
    token_arguments: int = 0,
    graph_memory: GraphMemory | None = None,
) -> list[Any]:
    """Do `launch(read(*arguments), stream)`, without the reading if an earlier call had the same signature.

    The first `token_arguments` arguments, and any new results, have a row for each token.
    """
    signature = signature_of(read, arguments, token_arguments)
    if signature is None or (cached := plan_cache.find(signature)) is None:
        return launch(read(*arguments), stream, signature, graph_memory)
    bases, tokens = [*cached.in_slot_order(signature.bases)], signature.tokens
    if cached.spans and not are_clearly_apart(cached.spans, bases, tokens):
        placement = relative_placement(cached.span_table, bases, tokens)
        if placement and placement != cached.checked_placement:
            read(*arguments).arrays.check_overlap()
            cached.checked_placement = placement
    if stream is None and (sole := cached.device.sole_stream(cached.libraries)) is not None:
        return _run(cached, bases, tokens, None, sole, graph_memory)  # as below, with nothing to order
    with cached.device.queue(stream, cached.libraries, signature.owners) as queued:
        return _run(cached, bases, tokens, None, queued, graph_memory)


def launch(
    call: Call, stream: Any, signature: Signature | None = None, graph_memory: GraphMemory | None = None
) -> list[Any]:
    """Queue a call, and return its new results.

    With `graph_memory`, a captured call puts its scratch and new results there. Without it, the graph owns
    the scratch, and new results are refused.
    """
    cached, arrays = plan_cache.plan_for(call, signature), call.arrays
    tokens = signature.tokens if signature else 0
    with cached.device.queue(stream, arrays.libraries, arrays.owners) as queued:
        return _run(cached, arrays.bases, tokens, arrays, queued, graph_memory)


def _run(
    cached: CachedPlan,
    bases: list[int],
    tokens: int,
    arrays: Arrays | None,
    stream: Stream,
    graph_memory: GraphMemory | None,
) -> list[Any]:
    device, wanted = cached.device, (cached if arrays is None else arrays).results
    if not cached.is_checked:
        cached.is_checked = check_on_first_use(cached.plan, device, stream)
    if graph_memory is not None:
        graph_memory = graph_memory if device.is_capturing(stream) else None
    elif wanted:
        refuse_capture(device, stream, "new outputs", _NEW_OUTPUTS_REMEDY)
    results = new_results(wanted, bases, tokens, arrays, device, stream, graph_memory) if wanted else []
    if arrays is None:
        _enqueue(cached, bases, tokens, stream, graph_memory)
    else:
        with arrays.ready_on(device, stream):
            _enqueue(cached, bases, tokens, stream, graph_memory)
    return results


def new_results(
    wanted: Sequence[Result],
    bases: list[int],
    tokens: int,
    arrays: Arrays | None,
    device: Device,
    stream: Stream,
    graph_memory: GraphMemory | None = None,
) -> list[Any]:
    """Allocate a call's results, and put them in their slots."""
    results: list[Any] = []
    for (slot, _, dtype, item_bytes, shape, strides), is_on_host, is_short_lived in wanted:
        if shape and type(shape[0]) is TokenBound:
            shape = (tokens, *shape[1:])
        if is_on_host:
            assert arrays is not None
            results.append(np.zeros(shape, numpy_dtype(dtype)))
            arrays.put(slot, as_array(results[-1], "out"), "out", is_output=True)
            continue
        nbytes = shape[0] * strides[0] if shape else item_bytes
        if graph_memory is not None:
            buffer = _kept(device.allocate_lasting(nbytes), graph_memory)
        else:
            buffer = device.allocate(_size_class(nbytes) if is_short_lived else nbytes, stream)
        bases[slot] = buffer.address
        if device.gpu is None:
            results.append(Array(buffer.address, dtype, item_bytes, shape, strides, device, buffer.owner))
        else:
            results.append(cupy.ndarray(shape, numpy_dtype(dtype), buffer.owner))
    return results


def _size_class(nbytes: int) -> int:
    """CuPy's pool keeps a block of each size that was the largest so far, so results come in few sizes."""
    if nbytes > _LARGEST_SIZE_STEP:
        return round_up(nbytes, _LARGEST_SIZE_STEP)
    return nbytes and 1 << (nbytes - 1).bit_length()


def _enqueue(
    cached: CachedPlan, bases: list[int], tokens: int, stream: Stream, graph_memory: GraphMemory | None
) -> None:
    plan, device = cached.plan, cached.device
    try:
        bound = cached.idle.pop()
    except IndexError:
        bound = BoundPlan(plan, device)
    loans = []
    try:
        if plan.scratch_bytes and not bases[SCRATCH_SLOT]:
            if graph_memory is None:
                loans.append(scratch := device.borrow(plan.scratch_bytes, stream, recurs=True))
            else:
                scratch = _kept(device.graph_scratch(plan.scratch_bytes, stream), graph_memory)
            bases[SCRATCH_SLOT] = scratch.address
        if plan.uses_counters:
            loans.append(device.borrow_counters(stream))
            bases[COUNTER_SLOT] = loans[-1].address
        bound.bind(bases, tokens)
        if plan.uploads or plan.zeroed:
            bound.set_up_scratch(stream)
        bound.launch(stream)
    finally:
        for loan in loans:
            device.give_back(loan, stream)
    cached.idle.append(bound)


def _kept(buffer: Buffer, graph_memory: GraphMemory) -> Buffer:
    return graph_memory.setdefault(buffer.address, buffer)
