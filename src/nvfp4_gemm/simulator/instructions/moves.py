"""Copies between registers, and conversions between address spaces."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.instructions.operands import REGISTER_TYPES, compute, expression, width
from nvfp4_gemm.simulator.machine.addressing import PARAMETER_SPACES
from nvfp4_gemm.simulator.machine.global_memory import LOCAL_WINDOW, SHARED_WINDOW, SLOT_BITS
from nvfp4_gemm.simulator.machine.lanes import ALL_LANES, UNSIGNED, Array, Value, agreeing, lanewise, mask_of
from nvfp4_gemm.simulator.machine.shared_memory import MAPPED, RANK_SHIFT, SHARED_SPACES
from nvfp4_gemm.simulator.ptx.emitter import Emitter, elements
from nvfp4_gemm.simulator.ptx.registry import instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp

_WINDOWS = {
    "local": LOCAL_WINDOW,
    **dict.fromkeys(SHARED_SPACES, SHARED_WINDOW),
    **dict.fromkeys(PARAMETER_SPACES, "warp.launch.parameters.address"),
}
_RANK_FIELD = 15 << RANK_SHIFT


def _unpack(bits: int, count: int, value: Value) -> Value:
    if type(value) is int:
        return [value >> bits * index & 2**bits - 1 for index in range(count)]
    return value.view(UNSIGNED[bits]).reshape(-1, count).T.copy()


@instruction("mov")
def _move(e: Emitter) -> None:
    bits = width(e.need(*REGISTER_TYPES, "pred"))
    destination, source = e.arguments(2)
    destinations, sources = elements(destination), elements(source)
    if len(destinations) > 1:
        unpack = partial(_unpack, bits // len(destinations), len(destinations))
        e.assign(destinations, e.apply(unpack, e.value(source, bits)))
    elif len(sources) > 1:
        part_bits = bits // len(sources)

        def pack_ints(*parts: int) -> int:
            return sum(part << part_bits * index for index, part in enumerate(parts))

        def pack_arrays(*parts: Array) -> Array:
            return np.array(parts).T.ravel().view(UNSIGNED[bits])

        e.assign(
            destinations[0], expression(e, sources, [part_bits] * len(sources), bits, pack_ints, pack_arrays)
        )
    else:
        e.copy(destinations[0], sources[0], bits)


@instruction("cvta")
def _convert_address(e: Emitter) -> None:
    to_space = e.take("to")
    # Constants are kept in global memory, whose addresses are already generic.
    window = _WINDOWS.get(e.need("global", "const", *_WINDOWS), 0)
    e.need("u64")
    destination, source = e.arguments(2)
    address = e.value(source, 64)
    e.assign(
        destination, f"{address} {'-' if to_space else '+'} {window} & {2**64 - 1}" if window else address
    )


@instruction("isspacep")
def _is_in_space(e: Emitter) -> None:
    space = e.need("global", "local", "shared::cluster")
    slots = (LOCAL_WINDOW >> SLOT_BITS, SHARED_WINDOW >> SLOT_BITS)

    def is_inside(address: Array) -> int:
        is_local, is_shared = (mask_of(address >> SLOT_BITS == slot) for slot in slots)
        return {"local": is_local, "global": ALL_LANES ^ (is_local | is_shared)}.get(space, is_shared)

    compute(e, (64,), 1, vector=is_inside)


def _require_ranks(warp: "Warp", lanes: int, ranks: Value) -> None:
    for _, (rank,) in agreeing(lanes, ranks):
        if rank >= len(warp.cluster.ctas):
            raise SimulationError(
                "out-of-bounds", f"a cluster of {len(warp.cluster.ctas)} has no CTA of rank {rank}"
            )


@instruction("mapa")
def _map_address(e: Emitter) -> None:
    e.take("shared::cluster")
    bits = width(e.need("u32", "u64"))
    destination, address, rank = e.arguments(3)
    kept = 2**bits - 1 ^ _RANK_FIELD

    def remap(address: Value, rank: Value) -> Value:
        return address & kept | rank << RANK_SHIFT & _RANK_FIELD | MAPPED

    e.perform(_require_ranks, e.value(rank, 32))
    e.assign(
        destination,
        e.apply(lanewise((bits, 32), bits, remap, remap), e.value(address, bits), e.value(rank, 32)),
    )


@instruction("createpolicy.fractional")
def _create_cache_policy(e: Emitter) -> None:
    e.need("L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged")
    e.take("L2::evict_first", "L2::evict_unchanged")
    e.need("b64")
    e.assign(e.arguments(1, 2)[0], "0")  # opaque, and there is no cache for it to act on
