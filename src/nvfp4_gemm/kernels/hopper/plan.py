"""The `hopper` kernel: each call goes to one of its four builds, which all give the same bits."""

from collections.abc import Callable

from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.kernels.hopper import wide
from nvfp4_gemm.kernels.hopper.choice import fastest_build
from nvfp4_gemm.kernels.hopper.fp8.plan import has_early_pass, plan_pass, with_fp8_operands
from nvfp4_gemm.kernels.hopper.medium import plan as medium
from nvfp4_gemm.kernels.hopper.narrow import plan as narrow
from nvfp4_gemm.kernels.hopper.pairs import plan as pairs
from nvfp4_gemm.kernels.hopper.relay import plan as relay
from nvfp4_gemm.kernels.hopper.variants import (
    MEDIUM,
    NARROW,
    PAIRS,
    QUANTIZE_ROWS,
    RELAY,
    WIDE,
)
from nvfp4_gemm.kernels.layout.tiles import by_weight_layout, count_claimed_tiles
from nvfp4_gemm.planning.gemm_kernel import W4A4, W4A16, Fusion, GemmKernel
from nvfp4_gemm.planning.launch_plan import PlanBuilder
from nvfp4_gemm.planning.problem import ATOM_ROWS, PRECISIONS, Problem
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.runtime.device import DeviceFacts

_VARIANTS = {"wide": WIDE, "medium": MEDIUM, "narrow": NARROW, "relay": RELAY}
_PLANNERS: dict[str, Callable[[Problem, Variant, DeviceFacts, PlanBuilder], None]] = {
    "wide": wide.plan_launch,
    "medium": medium.plan_launch,
    "narrow": narrow.plan_launch,
    "relay": relay.plan_launch,
}
_FUSIONS = {"wide": Fusion.AMAX, "medium": Fusion.GATHER, "narrow": Fusion.SORT, "relay": Fusion.SORT}


def _key(problem: Problem) -> tuple[bool, str]:
    group = problem.groups[0]
    if problem.precision == "fp8":
        return True, "fp8"
    return group.b.layout == "repacked", group.activation_type


def _possible_builds(problem: Problem) -> list[str]:
    if problem.source_rows is not None:
        return ["medium"]
    # The round-robin builds count tiles in 32 bits.
    if count_claimed_tiles(problem, narrow.MAX_BLOCK_M, ATOM_ROWS) > LARGEST_SIZE:
        return ["wide"]
    builds = [build for build, variants in _VARIANTS.items() if _key(problem) in variants]
    if count_claimed_tiles(problem, relay.BLOCK_M, relay.BLOCK_N) > LARGEST_SIZE:
        return [build for build in builds if build != "relay"]
    return builds


def _kernel(name: str, choose: Callable[[Problem, list[str], DeviceFacts], str]) -> GemmKernel:
    def build_for(part: Problem, facts: DeviceFacts) -> str:
        return choose(part, _possible_builds(part), facts)

    def plan(problem: Problem, facts: DeviceFacts, builder: PlanBuilder) -> None:
        if problem.unsorted is not None:
            return pairs.plan_launch(problem, facts, builder)
        if problem.precision == "fp8":
            rounded, rounding = with_fp8_operands(problem, builder)
            is_wide = problem.source_rows is None and build_for(rounded, facts) == "wide"
            if is_wide and not has_early_pass(problem, facts) and wide.can_round(rounded, rounding, facts):
                return wide.plan_launch(rounded, WIDE[_key(rounded)], facts, builder, rounding)
            problem = rounded._replace(is_settled=plan_pass(problem, rounding, facts, builder))
        for part, _ in by_weight_layout(problem):
            build = build_for(part, facts)
            _PLANNERS[build](part, _VARIANTS[build][_key(part)], facts, builder)

    def fusions(problem: Problem, facts: DeviceFacts) -> Fusion:
        own = _FUSIONS[build_for(problem, facts)]
        if Fusion.SORT in own and not (problem.unsorted and pairs.is_faster(problem)):
            return Fusion.NONE
        return own | Fusion.GATHER if problem.precision == "fp8" else own

    return GemmKernel(
        name=name,
        architectures=("sm_90a",),
        gpus="H100 or H200",
        variants=(
            *(variant for build in _VARIANTS.values() for variant in build.values()),
            *PAIRS.values(),
            *QUANTIZE_ROWS.values(),
        ),
        formats=W4A4 + W4A16,
        prepared_layout="repacked",
        plan=plan,
        cluster=wide.CTAS,
        fusions=fusions,
        precisions=PRECISIONS,
    )


def _forced(build: str) -> GemmKernel:
    return _kernel(f"hopper ({build} build)", lambda _, possible, __: build if build in possible else "wide")


KERNELS = (_kernel("hopper", fastest_build)._replace(forced_builds=tuple(map(_forced, _VARIANTS))),)
