"""`ld`, `st` and `prefetch`, in every state space."""

from typing import TYPE_CHECKING

import numpy as np

from nvfp4_gemm.simulator.errors import unsupported
from nvfp4_gemm.simulator.instructions.conversion import integer_converter
from nvfp4_gemm.simulator.instructions.operands import BYTE_TYPES, REGISTER_TYPES, width
from nvfp4_gemm.simulator.machine.addressing import PARAMETER_SPACES, Form, Target, location, reach
from nvfp4_gemm.simulator.machine.flags import Flag, Semantics
from nvfp4_gemm.simulator.machine.global_memory import LOCAL_WINDOW, SLOT_BITS
from nvfp4_gemm.simulator.machine.history import Kind
from nvfp4_gemm.simulator.machine.knowledge import SCOPES
from nvfp4_gemm.simulator.machine.lanes import Array, Value, agreeing, lane_flags, lanewise, settle, stack
from nvfp4_gemm.simulator.machine.shared_memory import SHARED_SPACES
from nvfp4_gemm.simulator.ptx.emitter import Emitter, elements
from nvfp4_gemm.simulator.ptx.registry import instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp

_SPACES = ("global", "local", "const", *PARAMETER_SPACES, *SHARED_SPACES)
_EVICTIONS = ("evict_normal", "evict_first", "evict_last")
_CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::evict_unchanged", "L1::no_allocate"),
    *(f"{level}::{eviction}" for level in ("L1", "L2") for eviction in _EVICTIONS),
    *("L2::64B", "L2::128B", "L2::256B"),
)


def drop_cache_policy(e: Emitter) -> None:
    """There are no caches to model, so a policy only has to be there."""
    if e.take("L2::cache_hint"):
        e.value(e.operands.pop(), 64)


def gather(targets: list[Target]) -> Array:
    data = targets[0].read()
    for target in targets[1:]:
        data = np.where(lane_flags(target.lanes), target.read(), data)
    return data


def flag_at(warp: "Warp", lanes: int, space: str | None, base: Value, offset: int) -> Flag:
    key, description = location(warp, lanes.bit_length() - 1, space, base, offset)
    return warp.launch.flags.get(key) or warp.launch.flags.setdefault(key, Flag(description))


def _load(warp: "Warp", lanes: int, form: Form, kind: Kind, base: Value, offset: int) -> Value:
    data = gather(reach(warp, lanes, form, base, offset, warp.access(kind)))
    if type(base) is not int:
        return data
    if form.space == "local" or base >> SLOT_BITS == LOCAL_WINDOW >> SLOT_BITS:
        return [settle(row, lanes) for row in data]
    return data[:, 0].tolist()


def _load_strongly(
    warp: "Warp", lanes: int, form: Form, semantics: Semantics, base: Value, offset: int
) -> Value:
    flags = [(group, flag_at(warp, group, form.space, base, offset)) for group, _ in agreeing(lanes, base)]
    for _, flag in flags:
        flag.read(warp, semantics)
    values = _load(warp, lanes, form, Kind.ATOMIC, settle(base, lanes), offset)
    seen = values if type(values) is list else values.tobytes()
    for _, flag in flags:
        flag.watch(warp, seen)
    return values


def _store(warp: "Warp", lanes: int, form: Form, kind: Kind, base: Value, offset: int, values: Value) -> None:
    data = stack(values, 8 * form.element_bytes)
    for target in reach(warp, lanes, form, base, offset, warp.access(kind)):
        target.write(data)


def _store_strongly(
    warp: "Warp", lanes: int, form: Form, semantics: Semantics, base: Value, offset: int, values: Value
) -> None:
    _store(warp, lanes, form, Kind.ATOMIC, base, offset, values)
    warp.launch.progress += 1
    if form.length > 2 and not semantics.releases:
        return  # wide relaxed stores carry data, and a flag for each would be slow
    for group, _ in agreeing(lanes, base):
        flag_at(warp, group, form.space, base, offset).write(
            warp, semantics, is_update=False, changes_value=True
        )


def _describe(e: Emitter, registers: list[str]) -> tuple[Form, str, Semantics | None]:
    order = e.take("weak", "volatile", "relaxed", "acquire" if e.name == "ld" else "release")
    semantics = None
    if order not in (None, "weak"):
        scope = SCOPES["sys" if order == "volatile" else e.need(*SCOPES)]
        semantics = Semantics(order == "acquire", order == "release", scope)
    while e.take(*_CACHE_HINTS):
        pass
    count, type_name = int((e.take("v2", "v4", "v8") or "v1")[1:]), e.need(*REGISTER_TYPES, *BYTE_TYPES)
    if count != len(registers):
        raise unsupported(f"a vector of {count} with {len(registers)} registers")
    return Form(e.take(*_SPACES), width(type_name) // 8, count, e.name == "st"), type_name, semantics


def _resized(e: Emitter, value: str, source: str, result_bits: int) -> str:
    convert = lanewise([width(source)], result_bits, *integer_converter(source, source, result_bits))
    return value if width(source) == result_bits else e.apply(convert, value)


@instruction("ld")
def _translate_load(e: Emitter) -> None:
    drop_cache_policy(e)
    destination, address = e.arguments(2)
    registers = elements(destination)
    kind = Kind.READ_ONLY if e.take("nc") else Kind.ORDINARY
    form, type_name, semantics = _describe(e, registers)
    load = _load_strongly if semantics else _load
    loaded = e.call(load, e.constant(form), e.constant(semantics or kind), *e.address_parts(address))
    widths = [width(type_name) if name == "_" else e.bits(name) for name in registers]
    if set(widths) != {width(type_name)}:
        e.emit(f"loaded = {loaded}")
        loaded = "".join(_resized(e, f"loaded[{i}]", type_name, bits) + ", " for i, bits in enumerate(widths))
    e.assign(registers, loaded)


@instruction("st")
def _translate_store(e: Emitter) -> None:
    drop_cache_policy(e)
    address, source = e.arguments(2)
    registers = elements(source)
    form, type_name, semantics = _describe(e, registers)
    values = ""
    for name in registers:
        bits = e.entry.bits(name) or width(type_name)
        values += _resized(e, e.value(name, bits), f"u{bits}", width(type_name)) + ", "
    store = _store_strongly if semantics else _store
    e.perform(
        store,
        e.constant(form),
        e.constant(semantics or Kind.ORDINARY),
        *e.address_parts(address),
        f"({values})",
    )


@instruction("prefetch")
def _prefetch(e: Emitter) -> None:
    """A prefetch cannot fault, and there is no cache for it to fill."""
    e.take("global", "local", "const", "param")
    e.need("L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap")
    e.address_parts(e.arguments(1)[0])
