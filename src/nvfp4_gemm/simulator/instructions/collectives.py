"""Instructions that exchange registers within a warp. The lanes that they name have already been gathered."""

import operator
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import TYPE_CHECKING

import numpy as np

from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.instructions.operands import width
from nvfp4_gemm.simulator.machine.lanes import (
    ALL_LANES,
    LANE_IDS,
    Array,
    Value,
    agreeing,
    blend,
    lane_flags,
    mask_of,
    settle,
    spread,
)
from nvfp4_gemm.simulator.ptx.emitter import Emitter
from nvfp4_gemm.simulator.ptx.registry import Trait, instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp


def _teams(warp: "Warp", lanes: int, members: Value) -> list[int]:
    """Return the groups of lanes that act together, each of which must be exactly its mask's live lanes."""
    if type(members) is int and members & warp.live == lanes:
        return [lanes]
    teams = []
    for team, (mask,) in agreeing(lanes, members):
        if mask & warp.live != team:
            raise SimulationError(
                "divergence", f"lanes {team:#x} execute this with the member mask {mask:#x}"
            )
        teams.append(team)
    return teams


def _by_team(warp: "Warp", lanes: int, members: Value, bits: int, result: Callable[[int], Value]) -> Value:
    first, *others = _teams(warp, lanes, members)
    return reduce(lambda value, team: blend(team, result(team), value, bits), others, result(first))


def _shuffle_sources(mode: str, b: Value, c: Value) -> tuple[Array, int]:
    lane, b, clamp, segment = LANE_IDS.astype(np.int64), b & 31, c & 31, c >> 8 & 31
    limit = lane & segment | clamp & (segment ^ 31)
    source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & (segment ^ 31)}[
        mode
    ]
    is_valid = source >= limit if mode == "up" else source <= limit
    return np.where(is_valid, source, lane), mask_of(is_valid)


_uniform_shuffle_sources = lru_cache(maxsize=1024)(_shuffle_sources)


def _shuffle(
    warp: "Warp", lanes: int, mode: str, a: Value, b: Value, c: Value, members: Value
) -> tuple[Value, int]:
    teams = _teams(warp, lanes, members)
    sources, valid = (_uniform_shuffle_sources if type(b) is type(c) is int else _shuffle_sources)(mode, b, c)
    if teams != [ALL_LANES]:
        # Reading a lane that takes no part is undefined, but harmless if the result is dropped.
        present = reduce(operator.or_, [team & mask_of(lane_flags(team).take(sources)) for team in teams])
        return settle(blend(present, a if type(a) is int else a.take(sources), ALL_LANES, 32), lanes), valid
    return a if type(a) is int else settle(a.take(sources)), valid


@instruction("shfl.sync", traits=Trait.MEMBER_MASK)
def _translate_shuffle(e: Emitter) -> None:
    mode = e.need("up", "down", "bfly", "idx")
    e.need("b32")
    destinations, *sources = e.arguments(5)
    result = e.call(_shuffle, repr(mode), *[e.value(source, 32) for source in sources])
    e.assign([*destinations.split("|"), "_"][:2], result)


@instruction("vote.sync", traits=Trait.MEMBER_MASK)
def _vote(e: Emitter) -> None:
    tallies: dict[str, Callable[[int, int], int]] = {
        "ballot": lambda ayes, team: ayes,
        "all": lambda ayes, team: ALL_LANES * (ayes == team),
        "any": lambda ayes, team: ALL_LANES * (ayes != 0),
        "uni": lambda ayes, team: ALL_LANES * (ayes in (0, team)),
    }
    mode = e.need(*tallies)
    bits, tally = width(e.need("b32" if mode == "ballot" else "pred")), tallies[mode]
    destination, predicate, members = e.arguments(3)

    def vote(warp: "Warp", lanes: int, ayes: int, members: Value) -> Value:
        return _by_team(warp, lanes, members, bits, lambda team: tally(ayes & team, team))

    e.assign(destination, e.call(vote, e.value(predicate, 1), e.value(members, 32)))


@instruction("redux.sync", traits=Trait.MEMBER_MASK)
def _reduce(e: Emitter) -> None:
    combiners: dict[str, Callable[[int, int], int]] = {
        "add": operator.add,
        "min": min,
        "max": max,
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
    }
    name = e.need(*combiners)
    sign = 1 << 31 if e.need("u32", "s32", "b32") == "s32" and name != "add" else 0
    destination, source, members = e.arguments(3)

    def combine(warp: "Warp", lanes: int, a: Value, members: Value) -> Value:
        def total(team: int) -> int:
            values = (spread(a, 32) ^ sign)[lane_flags(team)].tolist()
            return (reduce(combiners[name], values) ^ sign) % 2**32

        return _by_team(warp, lanes, members, 32, total)

    e.assign(destination, e.call(combine, e.value(source, 32), e.value(members, 32)))


def _match_any(warp: "Warp", lanes: int, a: Value, members: Value) -> Value:
    result: Value = 0
    for team in _teams(warp, lanes, members):
        for group, _ in agreeing(team, a):
            result = blend(group, group, result, 32)
    return result


def _match_all(warp: "Warp", lanes: int, a: Value, members: Value) -> tuple[Value, int]:
    matched = sum(team for team in _teams(warp, lanes, members) if type(settle(a, team)) is int)
    return _by_team(warp, lanes, members, 32, lambda team: team & matched), matched


@instruction("match", traits=Trait.MEMBER_MASK)
def _match(e: Emitter) -> None:
    e.need("sync")
    destinations, source, members = e.arguments(3)
    operands = e.value(source, width(e.need("b32", "b64"))), e.value(members, 32)
    if e.need("any", "all") == "any":
        e.assign(destinations, e.call(_match_any, *operands))
    else:
        e.assign([*destinations.split("|"), "_"][:2], e.call(_match_all, *operands))


def _elect(warp: "Warp", lanes: int, members: Value) -> tuple[Value, int]:
    leaders = sum(team & -team for team in _teams(warp, lanes, members))
    return _by_team(warp, lanes, members, 32, lambda team: (team & -team).bit_length() - 1), leaders


@instruction("elect.sync", traits=Trait.MEMBER_MASK)
def _translate_elect(e: Emitter) -> None:
    destinations, members = e.arguments(2)
    e.assign(destinations.split("|"), e.call(_elect, e.value(members, 32)))


@instruction("bar.warp.sync", traits=Trait.MEMBER_MASK)
def _synchronize_warp(e: Emitter) -> None:
    e.perform(_teams, e.value(e.arguments(1)[0], 32))


@instruction("activemask")
def _active_mask(e: Emitter) -> None:
    e.need("b32")
    e.assign(e.arguments(1)[0], e.lanes)
