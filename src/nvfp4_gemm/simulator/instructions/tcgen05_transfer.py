"""Moving data between tensor memory and registers, and the tcgen05 fences."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from nvfp4_gemm.simulator.errors import SimulationError, unsupported
from nvfp4_gemm.simulator.instructions.warp_matrix import require_whole_warp
from nvfp4_gemm.simulator.machine.history import Access, Kind
from nvfp4_gemm.simulator.machine.lanes import WARP_SIZE, Array, Value, stack, uniform
from nvfp4_gemm.simulator.machine.tensor_memory import LANES
from nvfp4_gemm.simulator.ptx.emitter import Emitter, elements
from nvfp4_gemm.simulator.ptx.registry import Trait, instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp

# Each shape's lanes, and its columns and registers for one repeat.
_SHAPES = {"32x32b": (32, 1, 1), "16x256b": (16, 8, 4)}
_REPEATS = {f"x{2**power}": 2**power for power in range(8)}


@cache
def _places(shape: str, registers: int) -> Array:
    """Return where each [register, thread] is among the cells, counted from the address."""
    register, thread = np.ogrid[:registers, :WARP_SIZE]
    if shape == "32x32b":
        return register * LANES + thread
    column = register // 4 * 8 + thread % 4 * 2 + register % 2
    return column * LANES + thread // 4 + register // 2 % 2 * 8


def _reach(warp: "Warp", lanes: int, shape: str, repeats: int, address: Value, direction: str) -> Array:
    """Check an access, and return the cells from its address on."""
    require_whole_warp(lanes)
    address = uniform(address, lanes, "a tensor-memory address")
    (lane, column), (height, width, _) = divmod(address, 1 << 16), _SHAPES[shape]
    quarter = warp.index % 4 * WARP_SIZE
    if lane % height:
        raise SimulationError("misaligned", f"a {shape} access at lane {lane}")
    if not quarter <= lane < quarter + WARP_SIZE:
        warp.report("tensor-memory-lane", f"this warp reaches lanes {quarter} to {quarter + 31}, not {lane}")
        lane = quarter + lane % WARP_SIZE
    unwaited, memory = warp.tensor.unwaited, warp.cta.tensor
    unwaited[direction] = unwaited[direction] or warp.cluster.new_event()
    access = Access(unwaited[direction], Kind.TENSOR_MOVE, warp, warp.instruction)
    memory.touch(access, direction == "st", column, width * repeats, lane, height)
    return memory.cells.reshape(-1)[column * LANES + lane :]


@instruction("tcgen05.ld", "tcgen05.st", traits=Trait.WHOLE_WARP)
def _translate_transfer(e: Emitter) -> None:
    e.need_all("sync", "aligned", "b32")
    shape, repeats, direction = e.need(*_SHAPES), _REPEATS[e.need(*_REPEATS)], e.name[-2:]
    vector, address = e.arguments(2)[:: 1 if direction == "ld" else -1]
    registers = elements(vector)
    if len(registers) != _SHAPES[shape][2] * repeats:
        raise unsupported(f"{shape}.x{repeats} with {len(registers)} registers")
    cells = e.call(_reach, repr(shape), repeats, e.address(address, 32), repr(direction))
    places = e.constant(_places(shape, len(registers)))
    if direction == "ld":
        e.assign(registers, f"{cells}.take({places})")
    else:
        e.emit(f"{cells}[{places}] = {e.apply(stack, e.values(registers, 32), 32)}")


def _wait(warp: "Warp", lanes: int, direction: str) -> None:
    event, warp.tensor.unwaited[direction] = warp.tensor.unwaited[direction], 0
    warp.tensor.finished |= event
    warp.known.finished |= event


@instruction("tcgen05.wait::ld", "tcgen05.wait::st", traits=Trait.WHOLE_WARP)
def _translate_wait(e: Emitter) -> None:
    e.need_all("sync", "aligned")
    e.perform(_wait, repr(e.name[-2:]))


@instruction("tcgen05.fence::before_thread_sync")
def _fence_before(e: Emitter) -> None:
    e.perform(lambda warp, lanes: warp.tensor.fence_before_sync(warp, lanes))


@instruction("tcgen05.fence::after_thread_sync")
def _fence_after(e: Emitter) -> None:
    e.perform(lambda warp, lanes: warp.tensor.fence_after_sync(warp))
