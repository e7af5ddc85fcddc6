"""Runs cases."""

import dataclasses
from collections.abc import Callable
from functools import partial

from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.case import Case, Way
from nvfp4_gemm.checking.layer_case import LayerCase, LayerWay
from nvfp4_gemm.checking.layer_runner import run_layer_case
from nvfp4_gemm.checking.layer_table import GPU_LAYER_PROOF, LAYER_PROOFS
from nvfp4_gemm.checking.linear import LINEAR_WAY, run_linear_case
from nvfp4_gemm.checking.table import FP8_PROOF, GPU_PROOFS, PROOF
from nvfp4_gemm.checking.verdict import MismatchError, verify
from nvfp4_gemm.execution.first_use import checking_results
from nvfp4_gemm.kernels.dispatch import KERNELS, refusal
from nvfp4_gemm.kernels.linear import SPLIT_K_BUILD, SPLITTING_KERNEL
from nvfp4_gemm.planning.problem import Form
from nvfp4_gemm.runtime.device import Device, DeviceFacts
from nvfp4_gemm.simulator import Simulator

# Three clusters of two, so that one of them both takes partial sums and hands some on.
_SMALL_SM_COUNT = 6
_SMALL_L2_BYTES = 192 * 1024


def run_case(case: Case, way: Way, kernel: str, device: Device) -> None:
    """Raise `MismatchError` unless the kernel gets the case right."""
    call = PlacedCall(case, way, device)
    with checking_results():
        plans = call.plans_by_build(kernel)
    for turn, (build, plan) in enumerate(plans.items()):
        for run in range(case.runs):
            if turn or run:
                call.poison()
            plan.run()
            try:
                verify(call)
            except MismatchError as error:
                raise MismatchError(
                    f"{build} on {device.facts.name} fails {case.name!r} ({way}, run {run + 1}): {error}."
                ) from None


def checks_of(case: Case | LayerCase, kernel: str, facts: DeviceFacts) -> dict[str, Callable[[Device], None]]:
    """Return what runs the case in each of the ways that the kernel takes, by the way's name."""
    if isinstance(case, Case):
        ways = [] if refusal(kernel, facts, case.activation_type, case.precision) else case.ways
        checks: dict[str, Callable[[Device], None]] = {
            str(way): partial(run_case, case, way, kernel) for way in ways
        }
        if kernel == SPLITTING_KERNEL and LINEAR_WAY in ways:
            build = SPLIT_K_BUILD if case.precision == "exact" else kernel
            checks["linear"] = partial(run_linear_case, case, build)
        return checks
    return {
        str(way): partial(run_layer_case, case, way, kernel)
        for way in case.ways
        if not refusal(kernel, facts, way.activation_type, way.precision)
    }


def prove(
    kernel: str,
    device: Device,
    *,
    activation_type: str = "nvfp4",
    is_prepared: bool = False,
    precision: str = "exact",
) -> None:
    """Raise `MismatchError` unless the kernel gets a few small problems right, in every form.

    It allocates and synchronizes, and plans GEMMs with this kernel and device.
    """
    runs = [(PROOF, form) for form in Form]
    if device.gpu is not None:
        runs += [(case, Form.LISTED) for case in GPU_PROOFS]
    if precision == "fp8":
        runs.append((FP8_PROOF, Form.OFFSETS))
    for case, form in runs:
        typed = dataclasses.replace(case, activation_type=activation_type, precision=precision)
        run_case(typed, Way(form, is_prepared), kernel, device)


def prove_layer(
    kernel: str, device: Device, *, dtype: str = "float16", quantizes: bool = False, precision: str = "exact"
) -> None:
    """Like `prove`, for the GEMM as a layer calls it and then for a few small layers."""
    activation_type = dtype
    if quantizes:
        activation_type = "nvfp4" if KERNELS[kernel].is_native("nvfp4") else "float16"
    prove(kernel, device, activation_type=activation_type, is_prepared=True, precision=precision)
    for turn, case in enumerate(LAYER_PROOFS if device.gpu is None else (*LAYER_PROOFS, GPU_LAYER_PROOF)):
        way = LayerWay(dtype, ("computed" if turn % 2 else "given") if quantizes else None, precision)
        run_layer_case(case, way, kernel, device)


def small_simulator(architecture: str, case: Case | LayerCase | None = None, *, seed: int = 0) -> Simulator:
    """Return a simulator with so few SMs and so little L2 that small problems overflow both."""
    is_racy = isinstance(case, Case) and case.experts_collide
    device = Simulator(
        architecture, seed=seed, sm_count=_SMALL_SM_COUNT, waive=["global-race"] if is_racy else []
    )
    device.facts = dataclasses.replace(device.facts, l2_bytes=_SMALL_L2_BYTES)
    return device
