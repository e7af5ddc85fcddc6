"""Runs compute-sanitizer, and has the fewest and smallest checks that reach every build and barrier."""

import os
import re
import shutil
import struct
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from subprocess import CompletedProcess
from unittest import mock

import cupy
import numpy as np
from stress.problems import check_quantizer, described_as, with_absent_sms
from stress.processes import open_device, recorded_builds

from nvfp4_gemm.checking import Case, LayerCase, MismatchError, Way, run_case, run_linear_case
from nvfp4_gemm.checking.layer_case import LayerWay
from nvfp4_gemm.checking.layer_runner import run_layer_case
from nvfp4_gemm.checking.placement import poisoned_output
from nvfp4_gemm.compiler.variant import TABLE_BYTES
from nvfp4_gemm.execution import plan_cache
from nvfp4_gemm.kernels.dispatch import KERNELS, runnable_kernels
from nvfp4_gemm.kernels.hopper import wide as hopper
from nvfp4_gemm.kernels.linear import SPLIT_K_BUILD
from nvfp4_gemm.kernels.moe.variants import ROUTE_BIASED
from nvfp4_gemm.planning.problem import FLOAT_TYPES, Form
from nvfp4_gemm.runtime.cuda import WRITE_BYTES
from nvfp4_gemm.runtime.device import Device, LaunchShape

# Two clusters, which is enough for every way of sharing tiles.
SM_COUNT = 4

ONE_TILE = Case("one tile", (40,), 136, 80, factors="device", bias_type="float32")
FEW_TOKENS = Case("few tokens", (3, 0, 9), 136, 80, spare_rows=0)
# Its K wraps every pipeline.
CUT = Case("a tile is split by stream-K", (17, 20, 24), 136, 1296)
ON_DEMAND = Case("tiles on demand", (40,) * 36, 8, 32)
FEW_TOKENS_LONG_K = Case("few tokens and a long K", (1, 17, 2, 1, 5), 136, 1296)
RELAYED = Case("a K that comes round to the first warpgroup again", (3, 9), 24, 3600)
SPLIT = Case("splits of K that wrap their pipeline", (3, 60), (136, 8), (80, 4624), bias_type="float32")
WIDE = Case("the widest tiles", (250, 256, 244), 8, 80)
WIDE_LONG_K = Case("the widest tiles and a long K", (250,) * 5, 40, 512, scale_layout="rows")

_FEW_TOKEN_LAYER = LayerCase("layer of few tokens", 5, 2, 3, 32, 16, has_biases=True)
_PAIRS_LAYER = LayerCase("layer of one token and a long K", 1, 2, 3, 1104, 16)
_ROUTED_LAYER = LayerCase("routed layer", 60, 2, 2, 32, 16, scoring="softmax")
_FINISHED = "Every check passed, on these builds:"
_PREFIX = "========="
_ROUTINE = re.compile(
    rf"{_PREFIX} (COMPUTE-SANITIZER|ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards.*)"
)


def command(tool: str) -> list[str]:
    """Return what goes before a program's command line."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if sanitizer is None:
        raise FileNotFoundError(
            f"compute-sanitizer is neither on PATH nor in {toolkit}. Install the CUDA toolkit."
        )
    # The library checks every status itself, and cuda-python probes for functions that a driver may lack.
    options = ["--error-exitcode", "1", "--report-api-errors", "no", "--print-limit", "10"]
    return [sanitizer, "--tool", tool, *options, "--show-backtrace", "device"]


def run_share(tool: str, share: int, shares: int, simulate: str | None) -> None:
    """This is what runs under the sanitizer."""
    device = open_device(simulate)
    if device.gpu is not None:
        cupy.cuda.set_allocator(None)  # a pool would hide a stray access among its other blocks
    builds = recorded_builds(device)
    for name, check in list(checks(device, tool).items())[share::shares]:
        print(name)
        check()
    # One write, so that the sanitizer's output cannot land inside the line.
    print(f"{_FINISHED} {' '.join(builds)}\n", end="")


def require_clean(processes: list[CompletedProcess[str]], required_builds: set[str]) -> None:
    """The exit status is not enough, as racecheck's warnings may leave it at 0."""
    reached, faults = set(), []
    for process in processes:
        lines = [line.strip() for line in process.stdout.splitlines()]
        reports = [line for line in lines if line.startswith(_PREFIX) and not _ROUTINE.fullmatch(line)]
        finished = [line.removeprefix(_FINISHED).split() for line in lines if line.startswith(_FINISHED)]
        if process.returncode or reports or not finished:
            faults.append(f"a process ended with status {process.returncode}:\n{process.stdout}")
        reached.update(*finished)
    if faults:
        raise MismatchError("\n".join(faults))
    if missed := required_builds - reached:
        raise MismatchError(f"no check reaches {', '.join(sorted(missed))}")


def checks(device: Device, tool: str) -> dict[str, Callable[[], None]]:
    """The smallest come first. Neighbours take about as long, and go to different processes."""
    found = {}

    def small() -> Device:
        return described_as(device, SM_COUNT, has_small_l2=True)

    def run_small(case: Case, way: Way, kernel: str) -> None:
        run_case(case, way, kernel, small())

    def add(case: Case, dtype: str, form: Form, is_prepared: bool) -> None:
        way, typed = Way(form, is_prepared), replace(case, activation_type=dtype)
        for kernel in runnable_kernels(device.facts, dtype, case.precision):
            name = f"{case.name}, {dtype}, {case.precision}, {way}, {kernel}"
            found[name] = partial(run_small, typed, way, kernel)

    def add_layer(case: LayerCase, way: LayerWay, kernel: str | None = None) -> None:
        kernel = kernel or runnable_kernels(device.facts, way.activation_type)[0]
        found[f"{case.name}, {way}, {kernel}"] = lambda: run_layer_case(case, way, kernel, small())

    for dtype in ("nvfp4", "bfloat16"):
        add(ONE_TILE, dtype, Form.LISTED, False)
        add(ONE_TILE, dtype, Form.OFFSETS, True)
        add(FEW_TOKENS, dtype, Form.COUNTS, True)
    add(replace(FEW_TOKENS, scale_layout="rows", input_layout="misaligned"), "nvfp4", Form.OFFSETS, False)
    for dtype, scale_layout in zip(FLOAT_TYPES, ("rows", "blocked", "rows"), strict=True):
        found[f"quantizer, {dtype}"] = partial(
            check_quantizer, 0, (2, 5, 48), dtype, "dense", scale_layout, device
        )
    add_layer(_FEW_TOKEN_LAYER, LayerWay("bfloat16", None))
    add_layer(_FEW_TOKEN_LAYER, LayerWay("float16", "computed"))
    add_layer(_ROUTED_LAYER, LayerWay("float16", None))
    for held in ROUTE_BIASED:  # the experts that each lane holds
        case = LayerCase(
            f"{32 * held} experts in groups", 3, 2, 32 * held, 16, 16, scoring="sigmoid", groups=4
        )
        add_layer(case, LayerWay("float16", None))
    add_layer(_FEW_TOKEN_LAYER, LayerWay("bfloat16", "given"), "portable")
    add_layer(_FEW_TOKEN_LAYER, LayerWay("bfloat16", "computed"), "portable")
    found["bytes from the parameters"] = partial(_check_written_bytes, device)

    add(CUT, "nvfp4", Form.OFFSETS, True)
    add(CUT, "bfloat16", Form.LISTED, False)
    add(FEW_TOKENS_LONG_K, "nvfp4", Form.OFFSETS, True)
    add(FEW_TOKENS_LONG_K, "float16", Form.LISTED, True)
    add(WIDE, "float16", Form.COUNTS, True)
    add(ONE_TILE, "float16", Form.OFFSETS, False)
    for kernel in runnable_kernels(device.facts):
        if KERNELS[kernel].is_native("nvfp4"):
            add_layer(_FEW_TOKEN_LAYER, LayerWay("bfloat16", "computed"), kernel)
            for case, is_prepared in ((WIDE_LONG_K, True), (ON_DEMAND, False)):
                way = Way(Form.LISTED, is_prepared)
                found[f"{case.name}, {kernel}"] = partial(run_small, case, way, kernel)
    if "hopper" in runnable_kernels(device.facts):
        for dtype in ("nvfp4", "bfloat16"):
            split = replace(SPLIT, activation_type=dtype)
            found[f"{SPLIT.name}, {dtype}"] = lambda case=split: run_linear_case(case, SPLIT_K_BUILD, small())
        for dtype in ("float16", "bfloat16"):
            add_layer(_PAIRS_LAYER, LayerWay(dtype, None), "hopper (narrow build)")
        add(FEW_TOKENS, "nvfp4", Form.LISTED, True)
        add(replace(FEW_TOKENS, precision="fp8"), "bfloat16", Form.LISTED, True)
        for dtype, n in ("nvfp4", 24), ("bfloat16", 24), ("nvfp4", 72):
            relayed = replace(RELAYED, activation_type=dtype, n=n)
            found[f"{RELAYED.name}, {dtype}, N {n}"] = partial(
                run_small, relayed, Way(Form.OFFSETS, True), "hopper (relay build)"
            )
        add(replace(ONE_TILE, precision="fp8"), "float16", Form.LISTED, False)
        add(replace(CUT, precision="fp8"), "bfloat16", Form.OFFSETS, True)
        add(replace(FEW_TOKENS, k=2064, precision="fp8"), "bfloat16", Form.COUNTS, True)
        add_layer(_FEW_TOKEN_LAYER, LayerWay("bfloat16", None, "fp8"))
        found["hopper, waiting for no other CTA"] = lambda: _check_without_spinning(small())
        raw = Way(Form.OFFSETS, is_prepared=False)
        found[f"{ON_DEMAND.name}, hopper"] = lambda: run_case(ON_DEMAND, raw, "hopper", small())
        # A whole grid is too slow under racecheck.
        if device.gpu is not None and tool != "racecheck":
            larger = with_absent_sms(device)
            filling = Case("CTAs that are not resident", (8,) * (larger.facts.sm_count // 2), 8, 64)
            found[f"{filling.name}, hopper"] = lambda: run_case(filling, raw, "hopper", larger)
    return found


def _check_without_spinning(device: Device) -> None:
    """With a spin limit of 0, a CTA computes for itself what another was to give it."""
    plan_cache.clear()
    with mock.patch.object(hopper, "SPIN_LIMIT", 0):
        run_case(replace(CUT, k=528), Way(Form.OFFSETS, is_prepared=False), "hopper", device)
    plan_cache.clear()


def _check_written_bytes(device: Device) -> None:
    """The library launches this kernel only in a graph, to upload a table."""
    contents = np.arange(1001).astype(np.uint8)
    target = poisoned_output(device, contents.shape, "uint8", "dense")
    parameters = struct.pack(f"<QQ{TABLE_BYTES}s", target.array.address, contents.size, contents.tobytes())
    with device.activated():
        device.launch(device.load(WRITE_BYTES), LaunchShape((1, 1, 1), 256), parameters, device.stream(None))
    if not np.array_equal(target.read(), contents):
        raise MismatchError(f"{WRITE_BYTES.name} wrote other bytes than it was given")
