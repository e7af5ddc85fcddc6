"""Branches, exits, and instructions that control a thread's resources."""

from typing import TYPE_CHECKING

from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.machine.knowledge import PREVIOUS_GRID_DONE
from nvfp4_gemm.simulator.machine.lanes import Value, agreeing, in_lane
from nvfp4_gemm.simulator.ptx.emitter import Emitter
from nvfp4_gemm.simulator.ptx.registry import Trait, instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp

_LONGEST_SLEEP_NANOSECONDS = 1_000_000


def _jump(
    warp: "Warp", lanes: int, index: Value, targets: list[int], otherwise: int, is_uniform: bool
) -> int:
    """Send `lanes` to their targets, and return the block for the lanes that stay in the strand."""
    groups = [(group, choice) for group, (choice,) in agreeing(lanes, index)]
    if max(choice for _, choice in groups) >= len(targets):
        raise SimulationError(
            "invalid-operand", f"an index past the end of a table of {len(targets)} targets"
        )
    everyone_jumps = lanes == warp.strand.lanes
    if is_uniform and not (everyone_jumps and len(groups) == 1):
        raise SimulationError("divergence", "lanes disagree at a branch that is marked .uni")
    if everyone_jumps:
        otherwise = targets[groups.pop()[1]]
    for group, choice in groups:
        warp.branch_off(group, targets[choice])
    return otherwise


@instruction("bra", traits=Trait.JUMPS)
def _branch(e: Emitter) -> None:
    is_uniform, target = bool(e.take("uni")), e.graph.number(e.arguments(1)[0])
    if e.is_guarded:
        divide = e.call(_jump, 0, [target], e.following_block, is_uniform)
        e.jump(f"{target} if guard == lanes else {divide}")
    else:
        e.jump(str(target))


@instruction("brx.idx", traits=Trait.JUMPS)
def _branch_by_index(e: Emitter) -> None:
    index, table = e.arguments(2)
    targets = e.constant([e.graph.number(label) for label in e.entry.branch_tables[table]])
    e.jump(
        e.call(
            _jump, e.value(index, 32), targets, e.following_block if e.is_guarded else 0, bool(e.take("uni"))
        )
    )


@instruction("ret", "exit", traits=Trait.JUMPS)
def _exit(e: Emitter) -> None:
    e.take("uni")
    e.perform(lambda warp, lanes: warp.retire(lanes))
    e.jump(str(e.following_block if e.is_guarded else 0))


def _trap(warp: "Warp", lanes: int) -> int:
    raise SimulationError("trap", "the kernel trapped")


@instruction("trap", traits=Trait.JUMPS)
def _translate_trap(e: Emitter) -> None:
    e.jump(e.call(_trap))


def _sleep(warp: "Warp", lanes: int, nanoseconds: Value) -> None:
    warp.slept_nanoseconds += min(in_lane(nanoseconds, lanes.bit_length() - 1), _LONGEST_SLEEP_NANOSECONDS)


@instruction("nanosleep")
def _nanosleep(e: Emitter) -> None:
    e.need("u32")
    e.perform(_sleep, e.value(e.arguments(1)[0], 32))


@instruction("pmevent")
def _monitor_event(e: Emitter) -> None:
    """Only a profiler sees it."""
    e.arguments(1)


@instruction("griddepcontrol")
def _grid_dependency(e: Emitter) -> None:
    if e.need("wait", "launch_dependents") == "wait":
        e.perform(lambda warp, lanes: warp.learn(PREVIOUS_GRID_DONE))
    else:
        e.perform(lambda warp, lanes: warp.cta.admit_dependents(warp.known.finished))


def _set_register_limit(warp: "Warp", lanes: int, limit: int, increases: bool) -> None:
    cta, change = warp.cta, limit - warp.register_limit
    if limit % 8 or not 24 <= limit <= 256 or (change < 0 if increases else change > 0):
        raise SimulationError(
            "invalid-operand", f"this cannot take {warp.register_limit} registers to {limit}"
        )
    warp.register_limit = limit
    cta.waiting_for_registers.append((warp.sleep(f"{change} more registers for each thread"), change))
    for request in sorted(cta.waiting_for_registers, key=lambda request: request[1]):
        strand, wanted = request
        if wanted <= cta.spare_registers:
            cta.spare_registers -= wanted
            cta.waiting_for_registers.remove(request)
            strand.wake()


@instruction("setmaxnreg", traits=Trait.WHOLE_WARP | Trait.BLOCKS)
def _setmaxnreg(e: Emitter) -> None:
    e.need_all("sync", "aligned", "u32")
    e.perform(_set_register_limit, e.literal(e.arguments(1)[0]), e.need("inc", "dec") == "inc")
