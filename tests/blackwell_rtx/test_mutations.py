"""Breaking one line of the kernel's source is caught, by the check that should catch it."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
from blackwell.running import run_after_router
from simulator.harness import mutated

from nvfp4_gemm import Simulator
from nvfp4_gemm.checking import Case, LayerCase, MismatchError, Way, run_case
from nvfp4_gemm.checking.layer_case import LayerWay
from nvfp4_gemm.checking.layer_runner import run_layer_case
from nvfp4_gemm.compiler.nvrtc import compile_to_ptx
from nvfp4_gemm.compiler.unit import read_unit
from nvfp4_gemm.kernels.blackwell_rtx.variants import BLACKWELL_RTX
from nvfp4_gemm.planning.problem import Form
from nvfp4_gemm.simulator import SimulationError

pytestmark = pytest.mark.slow

SEEDS = range(3)
RAW, PREPARED = (Way(Form.LISTED, is_prepared) for is_prepared in (False, True))

WORKLOADS = {
    # Three stages, which wrap within a tile and between tiles, and NaN past K.
    "pipeline": partial(run_case, Case("pipeline", (250, 20), 40, (656, 144)), RAW),
    "one tile": partial(run_case, Case("one tile", (21,), 40, 80), RAW),
    "prepared": partial(
        run_case, Case("prepared", (5,), 40, 192, "full range", out_type="float32"), PREPARED
    ),
    "odd sizes": partial(run_case, Case("odd sizes", (5,), 7, 80, scale_layout="rows"), RAW),
    "staged": partial(run_case, Case("staged", (3,), 8, 64, scale_layout="rows"), RAW),
    "large table": partial(run_case, Case("large table", (1,) * 12, 8, 32), RAW),
    "new offsets": partial(run_after_router, Case("offsets", (3, 9), 8, 64), form=Form.OFFSETS),
    "layer": partial(run_layer_case, LayerCase("layer", 3, 2, 2, 32, 32), LayerWay("float16", "given")),
}


class Mutation(NamedTuple):
    file: str
    old: str
    new: str
    checks: str  # any of these may be the first to notice
    workload: str = "one tile"


producer, mainloop, reader, epilogue = (
    partial(Mutation, f"blackwell_rtx/{name}.cuh")
    for name in ("producer", "mainloop", "weight_reader", "epilogue")
)
entry, mma = partial(Mutation, "blackwell_rtx/gemm.cu"), partial(Mutation, "ptx/block_scaled_mma.cuh")
WRONG = "wrong-result"

MUTATIONS = {
    "no wait for a free stage": producer(
        "stage.wait_until_empty();\n      if (elect", "if (elect", "shared-race mbarrier-phase", "pipeline"
    ),
    "no wait before the last message": producer(
        "stage.wait_until_empty();\n    if (lane",
        "if (lane",
        "shared-race deadlock",
        "pipeline",
    ),
    "no wait for a tile's first stage": mainloop(
        "stage.wait_until_full();\n    const", "const", "shared-race"
    ),
    "no wait for a later stage": mainloop("stage.wait_until_full();\n    }", "}", "shared-race", "pipeline"),
    "no proxy fence": mainloop("fence_proxy_async();", "", "proxy-fence", "pipeline"),
    "the producer's stores not waited for": entry("1 + 32", "1", "shared-race mbarrier-phase"),
    "too many bytes expected": producer(
        "weight_bytes + token_bytes", "weight_bytes + token_bytes + 16", "deadlock"
    ),
    "no tensor-map fence": producer("loader.acquire_maps();", ";", "tensormap-fence", "large table"),
    "no fence after barrier init": entry("fence_mbarrier_init();", "", "mbarrier-init-fence"),
    "sizes read early": entry("wait_for_sizes(problem);", "", "grid-dependency", "new offsets"),
    "weights read early": producer("if (!problem.is_settled) pdl_wait();", "", "grid-dependency", "staged"),
    "tokens read early": producer("      pdl_wait();\n", "", "grid-dependency", "layer"),
    "registers never given up": entry("setmaxnreg_dec<kProducerRegisters>();", "", "deadlock"),
    "scales given to the other operand": mma("%10, {0, 0}, %11", "%11, {0, 0}, %10", WRONG),
    "weight registers out of order": mma("%4, %5, %6, %7", "%4, %6, %5, %7", WRONG),
    "another lane's scales selected": mma("%11, {0, 0}", "%11, {0, 1}", "unsupported"),
    "row g's scales for row g + 8": reader("lane / 4 + lane % 2 * 8", "lane / 4", WRONG),
    "weight scales past K kept": reader("fragment.scales &=", "const u32 unused =", WRONG),
    "token scales past K read": producer(
        "if (i < real_scales) word", "word", f"out-of-bounds {WRONG}", "odd sizes"
    ),
    "a sign left in place": reader("0x08880888u", "0x08800880u", WRONG, "prepared"),
    "prepared scales doubled": reader("0x20002000u", "0x24002400u", WRONG, "prepared"),
    "no swizzle": Mutation("blackwell_rtx/storage.cuh", "word ^ row / 2 % 4", "word", WRONG),
    "words stored past the last token": epilogue(
        "token < tokens_left_ && 8 * word", "8 * word", f"out-of-bounds {WRONG}"
    ),
    "elements stored past the last row": epilogue(
        " && 8 * octet + lane_index() / 4 < columns_", "", WRONG, "odd sizes"
    ),
    "gated results not moved together": epilogue(
        "if (!activation.is_gated()) return;", "return;", WRONG, "layer"
    ),
}


class EditedSimulator(Simulator):
    """One SM, whose GEMM kernel has other PTX."""

    def __init__(self, variant, ptx, seed):
        super().__init__("sm_120", seed=seed, sm_count=1)
        self._variant, self._ptx = variant, ptx

    def load(self, variant):
        return self.load_ptx(self._ptx, variant.entry) if variant == self._variant else super().load(variant)


def outcome(workload, device):
    """Return the name of the check that fails, or None."""
    try:
        WORKLOADS[workload]("blackwell_rtx", device)
    except SimulationError as error:
        return error.check
    except MismatchError:
        return WRONG
    return None


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_sound_kernel_passes(workload):
    assert {outcome(workload, Simulator("sm_120", seed=seed, sm_count=1)) for seed in SEEDS} == {None}


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_is_caught(name):
    file, old, new, checks, workload = MUTATIONS[name]
    variant = BLACKWELL_RTX[workload in ("prepared", "layer")]
    unit = read_unit(variant, "sm_120")
    if file == variant.source:
        unit = replace(unit, source=mutated(unit.source, old, new))
    else:
        unit = replace(unit, headers=unit.headers | {file: mutated(unit.headers[file], old, new)})
    ptx = compile_to_ptx(unit)
    outcomes = (outcome(workload, EditedSimulator(variant, ptx, seed)) for seed in SEEDS)
    assert next(filter(None, outcomes), None) in checks.split()
