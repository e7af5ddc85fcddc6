"""`bar`, `barrier` and `barrier.cluster`."""

from typing import TYPE_CHECKING

from nvfp4_gemm.simulator.errors import SimulationError
from nvfp4_gemm.simulator.machine.barriers import NamedBarrier
from nvfp4_gemm.simulator.machine.lanes import ALL_LANES, WARP_SIZE, Value, uniform
from nvfp4_gemm.simulator.ptx.emitter import Emitter
from nvfp4_gemm.simulator.ptx.registry import Trait, instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp

_NAMED_BARRIERS = 16


def _named(warp: "Warp", lanes: int, number: Value, threads: Value = None) -> tuple[NamedBarrier, int | None]:
    number = uniform(number, lanes, "a barrier's number")
    threads = None if threads is None else uniform(threads, lanes, "a barrier's thread count")
    if number >= _NAMED_BARRIERS or (threads is not None and (threads == 0 or threads % WARP_SIZE)):
        raise SimulationError(
            "invalid-operand", f"there is no barrier {number} for {threads or 'all'} threads"
        )
    barriers = warp.cta.named_barriers
    return barriers.get(number) or barriers.setdefault(number, NamedBarrier(warp.cta, number)), threads


def _arrive(warp: "Warp", lanes: int, waits: bool, *operands: Value) -> None:
    barrier, threads = _named(warp, lanes, *operands)
    barrier.arrive(warp, threads, waits)


def _vote(warp: "Warp", lanes: int, mode: str, destination: str, ayes: int, *operands: Value) -> None:
    """The last warp to arrive writes every warp's result."""
    barrier, threads = _named(warp, lanes, *operands)
    registers = warp.strand.registers

    def receive(votes: int, voters: int) -> None:
        holds = votes == voters if mode == "and" else votes > 0
        registers[destination] = votes if mode == "popc" else ALL_LANES * holds

    barrier.arrive(warp, threads, True, ayes & lanes, receive)


@instruction("bar", "barrier", traits=Trait.WHOLE_WARP | Trait.BLOCKS)
def _cta_barrier(e: Emitter) -> None:
    e.take("cta")
    e.take("aligned")
    action = e.need("sync", "arrive", "red")
    if action != "red":
        operands = e.arguments(1, 2) if action == "sync" else e.arguments(2)
        e.perform(_arrive, action == "sync", *[e.value(operand, 32) for operand in operands])
        return
    mode = e.need("popc", "and", "or")
    e.need("u32" if mode == "popc" else "pred")
    destination, *operands, predicate = e.arguments(3, 4)
    values = [e.value(predicate, 1), *[e.value(operand, 32) for operand in operands]]
    # As part of the jump, this comes after the block's registers are written back.
    e.jump(f"{e.call(_vote, repr(mode), repr(destination), *values)} or {e.following_block}")


@instruction("barrier.cluster", traits=Trait.WHOLE_WARP | Trait.BLOCKS)
def _cluster_barrier(e: Emitter) -> None:
    e.take("aligned")
    if e.need("arrive", "wait") == "arrive":
        releases = e.take("release", "relaxed") != "relaxed"
        e.perform(lambda warp, lanes: warp.cluster.barrier.arrive(warp, releases))
    else:
        e.take("acquire")
        e.perform(lambda warp, lanes: warp.cluster.barrier.wait(warp))
