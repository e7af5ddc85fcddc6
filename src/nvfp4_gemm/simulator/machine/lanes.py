"""Register values.

A value is a Python int when all lanes hold the same, and otherwise a contiguous array of 32 unsigned
integers as wide as the register. Arrays are never changed in place. A predicate is a bit mask of lanes.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from nvfp4_gemm.simulator.errors import SimulationError

Value = Any
Array = np.ndarray[Any, Any]

WARP_SIZE = 32
ALL_LANES = 0xFFFFFFFF
LANE_IDS = np.arange(WARP_SIZE, dtype=np.uint32)
UNSIGNED: dict[int, Any] = {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}
SIGNED: dict[int, Any] = {bits: np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)}


@lru_cache(maxsize=4096)
def lane_flags(mask: int) -> Array:
    return (mask >> LANE_IDS) & 1 == 1


@lru_cache(maxsize=4096)
def lane_numbers(mask: int) -> tuple[int, ...]:
    return tuple(lane for lane in range(WARP_SIZE) if mask >> lane & 1)


@lru_cache(maxsize=4096)
def _pack_flags(flags: bytes) -> int:
    return int.from_bytes(np.packbits(np.frombuffer(flags, np.uint8), bitorder="little").tobytes(), "little")


def mask_of(flags: Array) -> int:
    return _pack_flags(flags.tobytes())


@lru_cache(maxsize=16384)
def broadcast(value: int, bits: int) -> Array:
    return np.full(WARP_SIZE, value, UNSIGNED[bits])


def spread(value: Value, bits: int) -> Array:
    return broadcast(value, bits) if type(value) is int else value


def stack(values: Sequence[Value], bits: int) -> Array:
    """Return one row for each register."""
    return np.array([broadcast(value, bits) if type(value) is int else value for value in values])


def blend(mask: int, inside: Value, outside: Value, bits: int) -> Value:
    if bits == 1:
        return inside & mask | outside & ~mask
    if type(inside) is int and type(outside) is int and inside == outside:
        return inside
    return np.where(lane_flags(mask), spread(inside, bits), spread(outside, bits))


def settle(value: Value, lanes: int = ALL_LANES) -> Value:
    """Return an int if `lanes` agree, which makes everything computed from it cheap."""
    if type(value) is int:
        return value
    if lanes & (lanes - 1) == 0:
        return value.item(lanes.bit_length() - 1)
    active = value if lanes == ALL_LANES else value[lane_flags(lanes)]
    raw, size = active.tobytes(), active.itemsize
    return active.item(0) if raw[size:] == raw[:-size] else value


def uniform(value: Value, lanes: int, what: str) -> int:
    value = settle(value, lanes)
    if type(value) is not int:
        raise SimulationError("divergence", f"{what} must be the same in every lane")
    return value


def in_lane(value: Value, lane: int) -> int:
    return value if type(value) is int else value.item(lane)


def agreeing(lanes: int, *values: Value) -> list[tuple[int, Sequence[int]]]:
    """Split `lanes` into groups whose `values` are equal, and return each group with its values."""
    if np.ndarray not in map(type, values):
        return [(lanes, values)]
    settled = [settle(value, lanes) for value in values]
    if np.ndarray not in map(type, settled):
        return [(lanes, settled)]
    groups: dict[tuple[int, ...], int] = {}
    for lane in lane_numbers(lanes):
        key = tuple(in_lane(value, lane) for value in settled)
        groups[key] = groups.get(key, 0) | 1 << lane
    return [(group, key) for key, group in groups.items()]


def per_thread(action: Callable[..., None]) -> Callable[..., None]:
    """Turn `action(warp, lane, *ints)` into an instruction that each active lane performs by itself."""

    def perform(warp: object, lanes: int, *values: Any) -> None:
        for lane in lane_numbers(lanes):
            action(warp, lane, *[v.item(lane) if type(v) is np.ndarray else v for v in values])

    return perform


def signed(value: int, bits: int) -> int:
    return value - (value >> (bits - 1) << bits)


def lanewise(
    widths: Sequence[int],
    result_bits: int,
    scalar: Callable[..., int] | None = None,
    vector: Callable[..., Value] | None = None,
) -> Callable[..., Value]:
    """Build an operation on values from its form for ints, its form for arrays, or both."""

    @lru_cache(maxsize=64)  # the warps of a grid tend to repeat one another's scalar arithmetic
    def through_vector(*values: int) -> int:
        return in_lane(on_arrays(*map(broadcast, values, widths)), 0)

    def through_scalar(*arrays: Array) -> Array:
        return np.array(list(map(on_ints, *[array.tolist() for array in arrays])), UNSIGNED[result_bits])

    on_ints: Callable[..., int] = scalar or through_vector
    on_arrays: Callable[..., Value] = vector or through_scalar

    def unary(a: Value) -> Value:
        return on_ints(a) if type(a) is int else on_arrays(a)

    def binary(a: Value, b: Value) -> Value:
        if type(a) is int:
            return on_ints(a, b) if type(b) is int else on_arrays(broadcast(a, widths[0]), b)
        return on_arrays(a, broadcast(b, widths[1]) if type(b) is int else b)

    def general(*values: Value) -> Value:
        for value in values:
            if type(value) is not int:
                return on_arrays(*map(spread, values, widths))
        return on_ints(*values)

    return unary if len(widths) == 1 else binary if len(widths) == 2 else general
