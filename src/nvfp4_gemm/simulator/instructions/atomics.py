"""`atom` and `red`. The lanes of a warp take their turns in a random order."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nvfp4_gemm.simulator.instructions.load_store import drop_cache_policy, flag_at
from nvfp4_gemm.simulator.instructions.operands import width
from nvfp4_gemm.simulator.machine.addressing import Form, reach
from nvfp4_gemm.simulator.machine.flags import Semantics
from nvfp4_gemm.simulator.machine.floats import FORMATS, flush_subnormals, to_bits
from nvfp4_gemm.simulator.machine.history import Kind
from nvfp4_gemm.simulator.machine.knowledge import SCOPES, Scope
from nvfp4_gemm.simulator.machine.lanes import (
    UNSIGNED,
    WARP_SIZE,
    Value,
    agreeing,
    broadcast,
    in_lane,
    lane_numbers,
    settle,
)
from nvfp4_gemm.simulator.machine.shared_memory import SHARED_SPACES
from nvfp4_gemm.simulator.ptx.emitter import Emitter
from nvfp4_gemm.simulator.ptx.registry import instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp

Update = Callable[..., int]


def _integer_updates(type_name: str) -> dict[str, Update]:
    bits = width(type_name)
    sign = 1 << bits - 1 if type_name[0] == "s" else 0
    return {
        "add": lambda old, b: (old + b) % 2**bits,
        "and": lambda old, b: old & b,
        "or": lambda old, b: old | b,
        "xor": lambda old, b: old ^ b,
        "min": lambda old, b: min(old ^ sign, b ^ sign) ^ sign,
        "max": lambda old, b: max(old ^ sign, b ^ sign) ^ sign,
        "inc": lambda old, b: 0 if old >= b else old + 1,
        "dec": lambda old, b: b if old == 0 or old > b else old - 1,
        "exch": lambda old, b: b,
        "cas": lambda old, b, c: c if old == b else old,
    }


def _float_add(flushes: bool) -> Update:
    form = FORMATS["f32"]

    def add(old: int, b: int) -> int:
        values = np.array([old, b], np.uint32).view(np.float32)
        values = flush_subnormals(values, form) if flushes else values
        total = values[:1] + values[1:]
        return to_bits(flush_subnormals(total, form) if flushes else total, form).item()

    return add


def _atomic(
    warp: "Warp",
    lanes: int,
    form: Form,
    semantics: Semantics,
    update: Update,
    returns: bool,
    base: Value,
    offset: int,
    operands: tuple[Value, ...],
) -> Value:
    bits = 8 * form.element_bytes
    results = np.zeros(WARP_SIZE, UNSIGNED[bits])
    for group, (address,) in agreeing(lanes, base):
        flag = flag_at(warp, group, form.space, address, offset)
        if returns:  # a reduction does not acquire, not even with a fence after it
            flag.read(warp, semantics)
        (target,) = reach(warp, group, form, address, offset, warp.access(Kind.ATOMIC))
        first = value = target.read().item(0)
        for lane in warp.launch.random.sample(lane_numbers(group), group.bit_count()):
            results[lane] = value
            value = update(value, *[in_lane(operand, lane) for operand in operands])
        target.write(broadcast(value, bits)[None])
        flag.write(warp, semantics, is_update=True, changes_value=value != first)
        if returns and value == first:
            flag.watch(warp, value)
    return settle(results, lanes)


@instruction("atom", "red")
def _translate_atomic(e: Emitter) -> None:
    drop_cache_policy(e)
    order = e.take("relaxed", "acquire", "release", "acq_rel")
    scope = SCOPES.get(e.take(*SCOPES) or "", Scope.GPU)
    semantics = Semantics(order in ("acquire", "acq_rel"), order in ("release", "acq_rel"), scope)
    space, type_name = (
        e.take("global", *SHARED_SPACES),
        e.need("b32", "b64", "u32", "u64", "s32", "s64", "f32"),
    )
    updates = (
        {"add": _float_add(space not in SHARED_SPACES)} if type_name == "f32" else _integer_updates(type_name)
    )
    name, returns, bits = e.need(*updates), e.name == "atom", width(type_name)
    operands = e.arguments(2 + returns + (name == "cas"))
    address, *sources = operands[returns:]
    constants = map(e.constant, (Form(space, bits // 8, 1, True), semantics, updates[name]))
    result = e.call(_atomic, *constants, returns, *e.address_parts(address), e.values(sources, bits))
    e.assign(operands[0] if returns else "_", result)
