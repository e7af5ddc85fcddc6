"""Breaking one line of the kernels' PTX is caught, by the check that should catch it."""

import functools
import re
from collections import Counter
from typing import NamedTuple

import pytest
from blackwell.editing import Edit, EditedSimulator
from blackwell.running import CTAS, run, run_after_router

from nvfp4_gemm.checking import Case, MismatchError
from nvfp4_gemm.planning.problem import Form
from nvfp4_gemm.simulator import SimulationError
from nvfp4_gemm.simulator.machine.warp import Warp

pytestmark = pytest.mark.slow

SEEDS = range(3)

WORKLOADS = {
    # On one worker: overlapping accumulators, a side used twice, a pipeline that wraps, and NaN past k.
    "pipeline": functools.partial(run, Case("pipeline", (250, 240, 70), 136, (784, 272, 80))),
    "one tile": functools.partial(run, Case("one tile", (70,), 136, 336)),
    # Two tiles that use each of their four scale sets, and the first more than once.
    "narrow tiles": functools.partial(run, Case("narrow", (128, 120), 8, (2384, 1104))),
    "staged scales": functools.partial(run, Case("staged", (3,), 8, 64, scale_layout="rows")),
    "mid-atom": functools.partial(run, Case("mid-atom", (321,), 8, 256), form=Form.COUNTS),
    "large table": functools.partial(run, Case("large table", (321,) + (1,) * 11, 8, 32)),
    "no k, twice": functools.partial(run, Case("no k", (3,), 8, 0, runs=2)),
    "offsets": functools.partial(run, Case("offsets", (3, 9), 8, 64), form=Form.OFFSETS),
    "new counts": functools.partial(run_after_router, Case("counts", (3, 9), 8, 64), form=Form.COUNTS),
    "new offsets": functools.partial(run_after_router, Case("offsets", (3, 9), 8, 64), form=Form.OFFSETS),
}


COPY_IN, COPY_SCALES, READ_SUMS = r"cp\.async\.bulk\.tensor", r"tcgen05\.cp", r"tcgen05\.ld"
COMMIT = r"tcgen05\.commit"
POLL = r"mbarrier\.try_wait\S+ p, (\S+), (\S+);"


def dropped(instruction, **place):
    return Edit(re.escape(instruction) + r"[^;]*;", **place)


def skipped_wait(landmark, waits_back):
    """A wait polls on two lines: once, and then in its slow loop. This makes the first always pass."""
    return Edit(POLL, "setp.eq.u32 p, 0, 0;", -2 * waits_back, before=landmark)


def skipped_next_wait(landmark, waits_on=0):
    return Edit(POLL, "setp.eq.u32 p, 0, 0;", 2 * waits_on, after=landmark)


def with_added(instruction, operand, amount, **place):
    """Add to the register that `operand` captures."""
    replacement = rf"{{ .reg .b32 wrong; add.u32 wrong, \2, {amount}; \1wrong\3; }}"
    return Edit(rf"({re.escape(instruction)}{operand[0]})(%r\d+)({operand[1]});", replacement, **place)


class Mutation(NamedTuple):
    edit: Edit
    checks: str  # any of these may be the first to notice
    workload: str = "one tile"
    needs_pair: bool = False


BYTE_COUNT = with_added("mbarrier.arrive.expect_tx", (r".*, ", ""), 16)

MUTATIONS = {
    "no wait for a free stage": Mutation(skipped_next_wait(COPY_IN), "shared-race", "narrow tiles"),
    "no wait for a new tile's stage": Mutation(skipped_next_wait(COPY_IN, 1), "shared-race", "narrow tiles"),
    "no wait for the loads": Mutation(skipped_wait(COPY_SCALES, 1), "shared-race wrong-result"),
    "no wait for the last loads": Mutation(skipped_next_wait(COMMIT), "shared-race wrong-result"),
    "no wait for a wide scale set": Mutation(skipped_wait(COPY_SCALES, 3), "mma-then-copy", "pipeline"),
    "no wait for a narrow scale set": Mutation(skipped_wait(COPY_SCALES, 3), "mma-then-copy", "narrow tiles"),
    "no wait for the last scale set": Mutation(skipped_wait(COPY_SCALES, 2), "mma-then-copy", "narrow tiles"),
    "no wait between wide and narrow sets": Mutation(
        skipped_wait(COPY_SCALES, 4), "mma-then-copy", "pipeline"
    ),
    "no wait for shared columns": Mutation(skipped_wait(COPY_SCALES, 5), "tensor-race", "pipeline"),
    "no wait for the accumulator": Mutation(
        skipped_wait(COPY_SCALES, 6), "tensor-race mbarrier-phase", "pipeline"
    ),
    "the fourth scale set in the accumulator": Mutation(
        Edit(r"(selp\.b32\s+%r\d+, )(128, 256|256, 128)", r"\g<1>112, 112"),
        "tensor-memory mma-then-copy",
        "narrow tiles",
    ),
    "a mid-atom tile that is not split": Mutation(
        Edit(r"(setp\.ne\.s32\s+%p\d+, )%r\d+, 192", r"\g<1>192, 192", -1, before=COPY_SCALES),
        "misaligned",
        "mid-atom",
    ),
    "a tail with its head's scales": Mutation(
        with_added("tcgen05.mma", (r".*\[", r"\], adds"), -4, index=5), "wrong-result", "mid-atom"
    ),
    "a tile looked up in the wrong group": Mutation(
        Edit(r"(ld\.param\.u32\s+%r\d+, \[%rd\d+\+)16\]", r"\g<1>20]", after=COPY_IN),
        "shared-race out-of-bounds",
        "narrow tiles",
    ),
    "half of the rows transposed twice": Mutation(
        Edit("@p ld.shared.v4", "ld.shared.v4", -1), "wrong-result"
    ),
    "no wait for the sums": Mutation(skipped_wait(READ_SUMS, 1), "tensor-race wrong-result"),
    "no wait for tcgen05.ld": Mutation(dropped("tcgen05.wait::ld"), "tensor-race"),
    "no fence before reading sums": Mutation(
        dropped("tcgen05.fence::after", index=-1, before=READ_SUMS), "tcgen05-fence-after"
    ),
    "no fence before the MMAs": Mutation(
        dropped("tcgen05.fence::after", index=-1, before=COPY_SCALES), "tcgen05-fence-after", "pipeline"
    ),
    "no fence before handing back columns": Mutation(
        dropped("tcgen05.fence::before", after=READ_SUMS), "tcgen05-fence-before", "pipeline"
    ),
    "no proxy fence after clearing atoms": Mutation(dropped("fence.proxy.async"), "proxy-fence"),
    "no tensor-map fence": Mutation(dropped("fence.proxy.tensormap"), "tensormap-fence", "large table"),
    "no fence for a tail's map": Mutation(
        dropped("fence.proxy.tensormap", index=-1), "tensormap-fence", "large table", needs_pair=True
    ),
    "no fence after barrier init": Mutation(dropped("fence.mbarrier_init"), "mbarrier-init-fence", "offsets"),
    "sizes read early": Mutation(dropped("griddepcontrol.wait"), "grid-dependency", "new counts"),
    "sizes read from a stale L1": Mutation(dropped("fence.acquire.gpu"), "grid-dependency", "new offsets"),
    "scales read early": Mutation(dropped("griddepcontrol.wait", index=1), "grid-dependency", "offsets"),
    "first loads issued early": Mutation(dropped("griddepcontrol.wait"), "grid-dependency", "staged scales"),
    "results written early": Mutation(
        dropped("griddepcontrol.wait", index=1), "grid-dependency", "no k, twice"
    ),
    "wrong parity": Mutation(
        Edit(
            POLL,
            r".reg .b32 q; xor.b32 q, \2, 1; mbarrier.try_wait.parity.shared::cta.b64 p, \1, q;",
            -2,
            before=READ_SUMS,
        ),
        "tensor-race wrong-result",
    ),
    "too many bytes expected": Mutation(BYTE_COUNT, "deadlock"),
    "too few bytes expected": Mutation(
        with_added("mbarrier.arrive.expect_tx", (r".*, ", ""), -1024), "deadlock shared-race"
    ),
    "wrong swizzle bit": Mutation(
        Edit(r"(mov\.b64 a, \{%r\d+, )1073758272", rf"\g<1>{0x80004040}"), "wrong-result"
    ),
    "wrong scale column": Mutation(
        with_added("tcgen05.mma", (r".*\[", r"\], adds"), -4, index=1), "wrong-result"
    ),
    "scales from mid-atom at N = 80": Mutation(
        with_added("tcgen05.mma", (r".*\[", r"\], adds"), 2), "misaligned"
    ),
    "odd scale column": Mutation(with_added("tcgen05.mma", (r".*\[", r"\], adds"), 1), "misaligned"),
    "fresh columns accumulated": Mutation(
        Edit(r"setp\.ne\.u32 adds, \S+, 0", "setp.ne.u32 adds, 1, 0"), "wrong-result"
    ),
    "scale padding kept": Mutation(
        Edit(r"and\.b32(\s+%r\d+, )(%r\d+), %r\d+", r"mov.b32\1\2", -1, before=r"fence\.proxy\.async"),
        "wrong-result",
        "pipeline",
    ),
    "tensor memory kept": Mutation(dropped("tcgen05.dealloc"), "tensor-memory-leak"),
    "loads signal the wrong CTA": Mutation(
        with_added("mapa.shared", (r".*, ", ""), 1, index=-1, before=COPY_IN), "deadlock", needs_pair=True
    ),
    "both CTAs store as the leader": Mutation(
        Edit("%cluster_ctarank", "0", -1, before=READ_SUMS), "global-race wrong-result", needs_pair=True
    ),
    "first loads before the leader's barriers": Mutation(
        dropped("barrier.cluster.wait"), "peer-not-started mbarrier mbarrier-init-fence", needs_pair=True
    ),
    "scales not multicast": Mutation(
        Edit(r"(multicast::cluster\.cta_group::2 .*), %rs\d+;", r"\1, 1;"), "deadlock", needs_pair=True
    ),
    "no wait for the peer to finish": Mutation(
        dropped("barrier.cluster.wait", index=-1), "tensor-race", needs_pair=True
    ),
}


def outcome(kernel, edit, workload, seed):
    """Return the name of the check that fails, or None."""
    try:
        WORKLOADS[workload](kernel, EditedSimulator(kernel, edit, seed))
    except SimulationError as error:
        return error.check
    except MismatchError:
        return "wrong-result"
    return None


@pytest.mark.parametrize("kernel", CTAS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_sound_kernels_pass(kernel, workload):
    assert [outcome(kernel, None, workload, seed) for seed in SEEDS] == [None] * len(SEEDS)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (kernel, name)
        for kernel in CTAS
        for name, m in MUTATIONS.items()
        if CTAS[kernel] == 2 or not m.needs_pair
    ],
)
def test_a_mutation_is_caught(kernel, name):
    edit, checks, workload, _ = MUTATIONS[name]
    outcomes = (outcome(kernel, edit, workload, seed) for seed in SEEDS)
    assert next(filter(None, outcomes), None) in checks.split()


@pytest.mark.parametrize("poll_seconds", [0.1, 2.0])
def test_an_endless_wait_traps_after_30_seconds_of_running(monkeypatch, poll_seconds):
    """Two seconds between polls stand for a suspended kernel, and count as only a tenth."""
    polls = Counter()

    def read_clock(warp):
        polls[warp] += 1
        return int(polls[warp] * poll_seconds * 1e9)

    monkeypatch.setattr(Warp, "read_clock", read_clock)
    assert outcome("blackwell_1cta", BYTE_COUNT, "one tile", 0) == "trap"
    assert 300 <= max(polls.values()) <= 305
