"""Quantize, multiply a ragged group of matrices, and compare every element with NumPy.

With no GPU, the Blackwell kernel's PTX runs on the CPU in the simulator. A mismatch gives exit status 1.
"""

import argparse
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm import NVFP4Tensor, Simulator, plan_grouped_gemm, quantize, reference
from nvfp4_gemm.benchmark.table import aligned
from nvfp4_gemm.benchmark.timing import replay_of
from nvfp4_gemm.compiler.architectures import ARCHITECTURES
from nvfp4_gemm.runtime.cuda import cuda_device
from nvfp4_gemm.runtime.driver import why_no_gpu

_DEFAULT_SIMULATED = "sm_100a"
# M, N and K of each group.
_GPU_SIZES = ((300, 2048, 2048), (7, 1024, 4096), (0, 512, 1024), (520, 3072, 1536), (129, 1000, 2064))
_SIMULATED_SIZES = ((40, 256, 512), (7, 128, 256), (0, 128, 256), (130, 200, 272))
# Ampere's and Ada's tensor cores keep the fewest bits, so their bound holds for every GPU.
_COARSEST_SUMS: dict[str, Any] = {"step": 8, "kept_bits": 24}
_BURSTS = 3


class _Group(NamedTuple):
    unquantized_product: NDArray[np.float32]
    a: NVFP4Tensor
    b: NVFP4Tensor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--simulate",
        nargs="?",
        const=_DEFAULT_SIMULATED,
        choices=ARCHITECTURES,
        metavar="ARCH",
        help=f"use the simulator even if there is a GPU: {', '.join(ARCHITECTURES)} "
        f"(default: {_DEFAULT_SIMULATED})",
    )


def run(args: argparse.Namespace) -> int:
    architecture = args.simulate
    if architecture is None and (reason := why_no_gpu()):
        print(f"There is no GPU: {reason}.")
        architecture = _DEFAULT_SIMULATED
    if architecture is None:
        print(f"Running on {cuda_device().facts.name}.")
    else:
        print(f"Running the {architecture} PTX on the CPU, in the simulator. That shows results, not speed.")

    sizes = _GPU_SIZES if architecture is None else _SIMULATED_SIZES
    print(f"Quantizing {len(sizes)} pairs of random matrices to NVFP4.", flush=True)
    groups = _quantized_groups(sizes)
    print("Multiplying them in one grouped GEMM. The first run compiles the kernels.", flush=True)
    if architecture is None:
        kernel, results, microseconds = _multiply_on_gpu(groups)
    else:
        kernel, results = _multiply_in_simulator(groups, architecture)

    print(f"\nKernel: {kernel}")
    if not _compare(groups, results):
        return 1
    if architecture is None:
        teraflops = sum(2 * m * n * k for m, n, k in sizes) / microseconds / 1e6
        print(
            f"Speed: {microseconds:.1f} us per call, {teraflops:.0f} TFLOP/s, with a warm L2. "
            "`nvfp4-gemm bench` times larger problems with a cold one."
        )
    return 0


def _quantized_groups(sizes: Sequence[tuple[int, int, int]]) -> list[_Group]:
    random = np.random.default_rng(0)
    groups = []
    for m, n, k in sizes:
        a, b = random.standard_normal((m, k), np.float32), random.standard_normal((n, k), np.float32)
        groups.append(_Group(a @ b.T, quantize(a), quantize(b)))
    return groups


def _poisoned_outputs(groups: Sequence[_Group]) -> list[NDArray[np.float16]]:
    return [np.full(group.unquantized_product.shape, np.nan, np.float16) for group in groups]


def _multiply_in_simulator(groups: Sequence[_Group], architecture: str) -> tuple[str, list[NDArray[Any]]]:
    plan = plan_grouped_gemm(
        [group.a.with_scale_layout("blocked") for group in groups],
        [group.b.with_scale_layout("blocked") for group in groups],
        out=_poisoned_outputs(groups),
        device=Simulator(architecture),
    )
    return plan.kernel, plan.run()


def _multiply_on_gpu(groups: Sequence[_Group]) -> tuple[str, list[NDArray[Any]], float]:
    def uploaded(tensor: NVFP4Tensor) -> NVFP4Tensor:
        blocked = tensor.with_scale_layout("blocked")
        data, scales = cupy.asarray(blocked.data), cupy.asarray(blocked.scales)
        return NVFP4Tensor(data, scales, float(tensor.global_scale), scale_layout="blocked")

    with cupy.cuda.Stream():  # the default stream cannot be captured
        plan = plan_grouped_gemm(
            [uploaded(group.a) for group in groups],
            [group.b.prepared() for group in groups],
            out=[cupy.asarray(out) for out in _poisoned_outputs(groups)],
        )
        results = [out.get() for out in plan.run()]
        replay = replay_of([plan.run])
        microseconds = statistics.median(sample for _ in range(_BURSTS) for sample in replay.burst())
    return plan.kernel, results, microseconds


def _compare(groups: Sequence[_Group], results: Sequence[NDArray[Any]]) -> bool:
    """Print each group's errors, and return whether every element is right."""
    rows = [["M", "N", "K", "wrong elements", "error of the GEMM", "error of quantizing"]]
    wrong = 0
    for group, result in zip(groups, results, strict=True):
        a, b = (reference.decode(tensor.data, tensor.scales) for tensor in (group.a, group.b))
        factor = float(group.a.global_scale) * float(group.b.global_scale)
        truth = reference.gemm(a, b, factor)
        bound = reference.error_bound(a, b, factor, None, result.dtype, **_COARSEST_SUMS)
        count = int(np.count_nonzero(~reference.within_bound(result, truth, bound)))
        wrong += count
        errors = _relative_error(result, truth), _relative_error(truth, group.unquantized_product)
        rows.append([*map(str, (len(a), *b.shape, count)), *errors])
    print("\n".join(aligned(rows, left_columns=0)))
    print(
        "Errors are relative norms: against NumPy's float64 product, and of that against the unquantized one."
    )

    elements = sum(result.size for result in results)
    if wrong:
        print(f"\nMISMATCH: {wrong:,} of {elements:,} elements are further from NumPy than rounding allows.")
    else:
        print(f"\nOK: all {elements:,} elements match NumPy to within rounding.")
    return not wrong


def _relative_error(found: NDArray[Any], truth: NDArray[Any]) -> str:
    if truth.size == 0:
        return "-"
    return f"{np.linalg.norm(found.astype(np.float64) - truth) / np.linalg.norm(truth):.1e}"
