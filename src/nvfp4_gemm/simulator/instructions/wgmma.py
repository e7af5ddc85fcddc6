"""Hopper's warpgroup MMA. Each warp computes its own 16 rows when it issues them.

That is safe because every way of seeing a result early, or of changing an operand late, is a reported hazard.
"""

import operator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nvfp4_gemm.simulator.errors import unsupported
from nvfp4_gemm.simulator.instructions.warp_matrix import (
    a_matrix,
    accumulator_places,
    decoded,
    operand_values,
    require_whole_warp,
)
from nvfp4_gemm.simulator.machine.floats import truncate_sums
from nvfp4_gemm.simulator.machine.history import Access, Kind
from nvfp4_gemm.simulator.machine.lanes import Array, Value, stack, uniform
from nvfp4_gemm.simulator.machine.short_sums import short_sums
from nvfp4_gemm.simulator.machine.tiles import operand_tile
from nvfp4_gemm.simulator.machine.warpgroup import WARPS_PER_GROUP
from nvfp4_gemm.simulator.ptx.emitter import Emitter, elements
from nvfp4_gemm.simulator.ptx.registry import Trait, instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp

_SHAPES = {f"m64n{columns}k{depth}": (columns, depth) for columns in range(8, 257, 8) for depth in (16, 32)}
_TYPES_BY_DEPTH = {16: ("f16", "bf16"), 32: ("e4m3",)}
_ROW_BYTES = 32
_RESULTS_KEPT = 4


class Wgmma(NamedTuple):
    columns: int
    type_name: str
    sign: int
    accumulators: tuple[str, ...]
    fragments: tuple[str, ...]  # none if A is in shared memory


def _shared_operand(access: Access, descriptor: int, rows: int, type_name: str) -> Array:
    """Return a tile's values. Every warp that uses the tile shares one decoding of it."""
    shared = access.warp.cta.shared
    tile = operand_tile(access.warp, descriptor, rows, _ROW_BYTES, is_tcgen05=False)
    shared.note_read(tile.footprint, access)
    known, key = shared.history.decoded.setdefault(tile.footprint, {}), (descriptor, type_name)
    if key not in known:
        known[key] = decoded(shared.chunks.take(tile.chunks).view(np.uint16), operand_values(type_name))
    return known[key]


def _accumulate(form: Wgmma, a: Array, b: Array, before: Array | None) -> Array:
    """Return `a @ b.T + before`. The result and `before` are float32, by register and lane."""
    places = accumulator_places(form.columns)
    if form.type_name == "e4m3":
        c = np.zeros((16, form.columns), np.float32)
        if before is not None:
            c.put(places, before)
        return short_sums(a, b, c).take(places)
    sums = a.dot(b.T).take(places)
    if before is not None:
        sums += before
    return truncate_sums(sums)


def _multiply(
    warp: "Warp", lanes: int, form: Wgmma, d: Value, a: Value, b: Value, accumulates: int
) -> list[Array]:
    require_whole_warp(lanes)
    state, quarter = warp.wgmma, warp.index % WARPS_PER_GROUP
    assert state is not None
    b = uniform(b, lanes, "a matrix descriptor")
    a_descriptor = 0 if form.fragments else uniform(a, lanes, "a matrix descriptor")
    batch = state.issue(warp, form.accumulators, form.fragments, (warp.instruction, a_descriptor, b))
    access = Access(batch.event, Kind.ASYNC, warp, warp.instruction)
    if form.fragments:
        rows = a_matrix(a, operand_values(form.type_name))
    else:
        rows = _shared_operand(access, a_descriptor, 64, form.type_name)[16 * quarter : 16 * quarter + 16]
    columns = _shared_operand(access, b, form.columns, form.type_name)

    registers, matrix = state.results.pop(id(d[0]), ((), None))
    if not accumulates & 1:
        matrix = None
    elif matrix is None or len(registers) != len(d) or not all(map(operator.is_, registers, d)):
        matrix = stack(d, 32).view(np.float32)
    matrix = _accumulate(form, rows if form.sign > 0 else -rows, columns, matrix)
    registers = list(matrix.view(np.uint32))
    if len(state.results) == _RESULTS_KEPT:
        del state.results[next(iter(state.results))]
    state.results[id(registers[0])] = registers, matrix

    counts = warp.cta.sm.counts
    counts.mmas += quarter == 0
    counts.mma_volume += rows.size * form.columns
    return registers


@instruction("wgmma.mma_async", traits=Trait.WHOLE_WARP)
def _translate_mma(e: Emitter) -> None:
    e.need_all("sync", "aligned", "f32")
    columns, depth = _SHAPES[e.need(*_SHAPES)]
    type_name = e.need(*_TYPES_BY_DEPTH[depth])
    e.need(type_name)
    # Only 16-bit operands can be transposed, so only they have operands that say whether.
    d, a, b, accumulates, scale_a, scale_b, *transposes = e.arguments(7, 8) if depth == 16 else e.arguments(6)
    if any(map(e.literal, transposes)):
        raise unsupported("a wgmma operand that is not K-major")
    accumulators, fragments = elements(d), elements(a) if a.startswith("{") else []
    sign = e.literal(scale_a) * e.literal(scale_b)
    if len(accumulators) != columns // 2 or len(fragments) not in (0, 4) or sign not in (1, -1):
        raise unsupported("these wgmma operands")
    form = e.constant(Wgmma(columns, type_name, sign, tuple(accumulators), tuple(fragments)))
    operands = (
        e.values(accumulators, 32),
        e.values(fragments, 32) if fragments else e.value(a, 64),
        e.value(b, 64),
    )
    e.assign(accumulators, e.call(_multiply, form, *operands, e.value(accumulates, 1)))


@instruction("wgmma.fence", "wgmma.commit_group", traits=Trait.WHOLE_WARP)
def _fence_or_commit(e: Emitter) -> None:
    e.need_all("sync", "aligned")
    if e.name == "wgmma.fence":
        e.perform(lambda warp, lanes: warp.wgmma.fence())
    else:
        e.perform(lambda warp, lanes: warp.wgmma.commit(warp))


@instruction("wgmma.wait_group", traits=Trait.WHOLE_WARP | Trait.BLOCKS)
def _wait(e: Emitter) -> None:
    e.need_all("sync", "aligned")
    batches_left = e.literal(e.arguments(1)[0])
    e.perform(lambda warp, lanes: warp.wgmma.wait(warp, batches_left))
