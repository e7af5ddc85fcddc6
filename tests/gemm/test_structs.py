"""The host's picture of the kernels' structs and constants, as assertions that NVRTC must accept."""

import dataclasses
import struct

import pytest

from nvfp4_gemm.compiler import CompileError
from nvfp4_gemm.compiler.nvrtc import compile_with_nvrtc
from nvfp4_gemm.compiler.unit import read_unit
from nvfp4_gemm.compiler.variant import TABLE_BYTES
from nvfp4_gemm.kernels.blackwell import plan as blackwell
from nvfp4_gemm.kernels.blackwell_rtx import plan as blackwell_rtx
from nvfp4_gemm.kernels.builds import VARIANTS
from nvfp4_gemm.kernels.hopper import schedule
from nvfp4_gemm.kernels.hopper import wide as hopper
from nvfp4_gemm.kernels.hopper.fp8 import plan as fp8
from nvfp4_gemm.kernels.hopper.medium import plan as medium
from nvfp4_gemm.kernels.hopper.narrow import plan as narrow
from nvfp4_gemm.kernels.hopper.pairs import plan as pairs
from nvfp4_gemm.kernels.hopper.variants import PAIRS, WIDE
from nvfp4_gemm.kernels.layout import rearrange
from nvfp4_gemm.kernels.layout.variants import REARRANGE
from nvfp4_gemm.kernels.moe.route import ROUTER
from nvfp4_gemm.kernels.moe.variants import ROUTE
from nvfp4_gemm.kernels.portable import plan as portable
from nvfp4_gemm.kernels.split_k import plan as split_k
from nvfp4_gemm.kernels.split_k.variants import SPLIT_K
from nvfp4_gemm.planning import problem, records
from nvfp4_gemm.runtime.device import TENSOR_MAP_BYTES


def compile_assertions(variant, source, conditions):
    unit = read_unit(variant, "sm_90a")
    assertions = "".join(f'static_assert({condition}, "{condition}");\n' for condition in conditions)
    entry = f'extern "C" __global__ void {variant.entry}() {{}}\n' if source else ""
    return compile_with_nvrtc(
        dataclasses.replace(unit, source=f"{source or unit.source}\n{entry}{assertions}")
    )


def offset_of(name, field):
    """NVRTC has no offsetof."""
    return f"u64(__INTADDR__(&(({name}*)0)->{field}))"


def layout_of(record):
    for field, offset in record.offsets.items():
        yield f"{offset_of(record.name, field)} == {offset}"
        code = record._codes[field]
        member = f"static_cast<{record.name}*>(nullptr)->{field}"
        yield f"sizeof({member}) == {struct.calcsize(code)}"
        if len(code) == 1:
            is_float = f"(decltype({member})(0.5) == 0.5)"
            yield is_float if code == "f" else f"!{is_float}"


@pytest.mark.parametrize(
    ("folder", "record"),
    [
        ("blackwell", blackwell.PROBLEM),
        ("blackwell_rtx", blackwell_rtx.PROBLEM),
        ("hopper", hopper.PROBLEM),
        ("hopper/fp8", fp8.PROBLEM),
        ("hopper/medium", medium.PROBLEM),
        ("hopper/narrow", narrow.PROBLEM),
        ("portable", portable.PROBLEM),
    ],
)
def test_each_kernels_problem(folder, record):
    variant = next(variant for variant in VARIANTS if variant.source.rpartition("/")[0] == folder)
    variant = dataclasses.replace(variant, architectures=("sm_90a",))
    conditions = [
        *layout_of(record),
        f"sizeof(Problem) == {record.nbytes}",
        f"sizeof(Arguments<Problem, {TABLE_BYTES}>) == {record.nbytes + TABLE_BYTES}",
    ]
    assert compile_assertions(variant, f'#include "{folder}/params.cuh"', conditions).cubin


def test_the_schedule_of_listed_groups():
    variant = dataclasses.replace(blackwell.LISTED[2, 2], architectures=("sm_90a",))
    structs = blackwell.TILING, blackwell.SCHEDULE
    conditions = [condition for each in structs for condition in layout_of(each)]
    conditions += [f"sizeof({each.name}) == {each.nbytes}" for each in structs]
    assert compile_assertions(variant, '#include "blackwell/listed_tiles.cuh"', conditions).cubin


def test_the_parameters_for_a_few_pairs():
    conditions = [*layout_of(pairs.HEADER), f"{offset_of('Problem', 'group')} == {pairs.HEADER.nbytes}"]
    assert compile_assertions(PAIRS[True, "float16"], '#include "hopper/pairs/params.cuh"', conditions).cubin


def test_hoppers_schedule_of_listed_groups():
    conditions = [
        f"sizeof(MBlock) == {schedule.M_BLOCK.size} && sizeof(WorkerTiles) == {schedule.WORKER_TILES.size}"
    ]
    assert compile_assertions(
        WIDE[True, "float16"], '#include "hopper/listed_schedule.cuh"', conditions
    ).cubin


def test_the_split_k_kernels_problem():
    conditions = [
        *layout_of(split_k.HEADER),
        f"{offset_of('Problem', 'activations')} == {split_k.HEADER.nbytes}",
        f"{offset_of('Problem', 'group')} == {split_k.HEADER.nbytes + TENSOR_MAP_BYTES}",
        f"sizeof(Problem) == {split_k.PROBLEM_BYTES}",
    ]
    assert compile_assertions(SPLIT_K["float16"], '#include "split_k/params.cuh"', conditions).cubin


def test_groups_and_shared_constants():
    conditions = [
        *layout_of(records.GROUP),
        f"sizeof(Group) == {records.GROUP.nbytes}",
        f"sizeof(TensorMap) == {TENSOR_MAP_BYTES}",
        f"kBlockedScales == {records.BLOCKED_SCALES}ll",
        *(f"k{form.name.title()} == {form.value}" for form in problem.Form),
        *(f"k{name.title()} == {code}" for code, name in enumerate(problem.FLOAT_TYPES)),
        f"kSigmoidWeighted == {records.SIGMOID_WEIGHTED} && kSquaredRelu == {records.SQUARED_RELU}",
        f"kGelu == {records.GELU} && kSoftcapped == {records.SOFTCAPPED}",
        f"kLimitsAfter == {records.LIMITS_AFTER}",
        f"kGateRows == {problem.GATE_ROWS}",
        f"kScaleK == {problem.SCALE_K} && kTileK == {problem.TILE_K}",
        f"kAtomRows == {problem.ATOM_ROWS} && kAtomBytes == {problem.ATOM_BYTES}",
        f"kRepackedTileBytes == {rearrange.repacked_bytes(1, 16)}",
    ]
    assert compile_assertions(REARRANGE, '#include "problem.cuh"', conditions).cubin


def test_rearranging_jobs():
    conditions = [
        *layout_of(rearrange.JOB),
        *layout_of(rearrange.JOBS),
        f"sizeof(Job) == {rearrange.JOB.nbytes}",
        f"{offset_of('Jobs', 'inline_table')} == {rearrange.JOBS.nbytes}",
        f"kCopy == {rearrange._COPY} && kBlockScales == {rearrange._BLOCK_SCALES}",
        f"kRepack == {rearrange._REPACK}",
    ]
    assert compile_assertions(REARRANGE, None, conditions).cubin


def test_the_routers_parameters():
    conditions = [*layout_of(ROUTER), f"sizeof(Router) == {ROUTER.nbytes}"]
    assert compile_assertions(ROUTE, '#include "moe/router.cuh"', conditions).cubin


def test_a_false_assertion_is_refused():
    with pytest.raises(CompileError, match="static assertion failed"):
        compile_assertions(REARRANGE, '#include "problem.cuh"', ["sizeof(Group) == 1"])
