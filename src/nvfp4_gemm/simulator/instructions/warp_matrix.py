"""A warp's own matrix instructions: `ldmatrix`, `stmatrix` and `mma.sync`.

In an 8x8 matrix of 16-bit elements, lane t holds columns 2(t % 4) and 2(t % 4) + 1 of row t / 4.
"""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from nvfp4_gemm.simulator.errors import SimulationError, unsupported
from nvfp4_gemm.simulator.instructions.load_store import gather
from nvfp4_gemm.simulator.machine.addressing import Form, reach
from nvfp4_gemm.simulator.machine.floats import FORMATS, truncate_sums, value_table
from nvfp4_gemm.simulator.machine.lanes import ALL_LANES, WARP_SIZE, Array, Value, stack
from nvfp4_gemm.simulator.ptx.emitter import Emitter, elements
from nvfp4_gemm.simulator.ptx.registry import Trait, instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp

# Where element [row, k] of a 16x16 A is among the halves of four registers, and [k, column] of B among two.
_A_PLACES = np.arange(256).reshape(2, 2, 8, 8).transpose(1, 2, 0, 3).reshape(16, 16)
_B_PLACES = np.arange(128).reshape(2, 8, 8).transpose(0, 2, 1).reshape(16, 8)


@cache
def operand_values(type_name: str) -> Array:
    return value_table(type_name, 8 * FORMATS[type_name].dtype.itemsize)


def decoded(halves: Array, values: Array) -> Array:
    """Return the values in rows of uint16. Each holds one element, or two of FP8 that are neighbours in k."""
    return values.take(halves.view(np.uint8) if len(values) == 256 else halves)


@cache
def accumulator_places(columns: int) -> Array:
    """Return where each [register, lane] of an accumulator is in its 16-row matrix."""
    return np.arange(16 * columns).reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, WARP_SIZE)


def a_matrix(fragments: tuple[Value, ...], values: Array) -> Array:
    return decoded(stack(fragments, 32).view(np.uint16).take(_A_PLACES), values)


def require_whole_warp(lanes: int) -> None:
    if lanes != ALL_LANES:
        raise SimulationError("divergence", f"this needs all 32 lanes, but only {lanes:#x} have not exited")


def _transposed(words: Array) -> Array:
    return words.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1).copy().view(np.uint32)


def _load(
    warp: "Warp", lanes: int, form: Form, count: int, transposes: bool, base: Value, offset: int
) -> Array:
    require_whole_warp(lanes)
    rows = gather(reach(warp, 2 ** (8 * count) - 1, form, base, offset, warp.access()))[
        :, : 8 * count
    ].T.copy()
    return (_transposed(rows) if transposes else rows).reshape(count, WARP_SIZE)


def _store(
    warp: "Warp",
    lanes: int,
    form: Form,
    transposes: bool,
    base: Value,
    offset: int,
    registers: tuple[Value, ...],
) -> None:
    require_whole_warp(lanes)
    words = stack(registers, 32)
    rows = (_transposed(words) if transposes else words).reshape(-1, 4)
    for target in reach(warp, 2 ** len(rows) - 1, form, base, offset, warp.access()):
        target.write(rows.T)


@instruction("ldmatrix", "stmatrix", traits=Trait.WHOLE_WARP)
def _move_matrices(e: Emitter) -> None:
    e.need_all("sync", "aligned", "m8n8", "b16")
    count, transposes, is_write = (
        int(e.need("x1", "x2", "x4")[1]),
        bool(e.take("trans")),
        e.name == "stmatrix",
    )
    form = e.constant(Form(e.take("shared", "shared::cta"), 4, 4, is_write))
    vector, address = e.arguments(2)[:: -1 if is_write else 1]
    registers = elements(vector)
    if len(registers) != count:
        raise unsupported(f"{count} matrices in {len(registers)} registers")
    if is_write:
        e.perform(_store, form, transposes, *e.address_parts(address), e.values(registers, 32))
    else:
        e.assign(registers, e.call(_load, form, count, transposes, *e.address_parts(address)))


def _multiply(warp: "Warp", lanes: int, values: Array, a: Value, b: Value, c: Value) -> Array:
    require_whole_warp(lanes)
    product = a_matrix(a, values).dot(values.take(stack(b, 32).view(np.uint16).take(_B_PLACES)))
    counts = warp.cta.sm.counts
    counts.mmas += 1
    counts.mma_volume += 16 * 8 * 16
    return truncate_sums(product.take(accumulator_places(8)) + stack(c, 32).view(np.float32)).view(np.uint32)


@instruction("mma.sync.aligned.m16n8k16.row.col.f32", traits=Trait.WHOLE_WARP)
def _translate_mma(e: Emitter) -> None:
    type_name = e.need("f16", "bf16")
    e.need_all(type_name, "f32")
    d, *sources = map(elements, e.arguments(4))
    if [len(d), *map(len, sources)] != [4, 4, 2, 4]:
        raise unsupported("these fragment sizes for m16n8k16")
    e.assign(d, e.call(_multiply, e.constant(operand_values(type_name)), *[e.values(s, 32) for s in sources]))
