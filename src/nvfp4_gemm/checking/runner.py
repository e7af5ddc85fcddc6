"""Runs cases."""

import dataclasses

from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.case import Case, Way
from nvfp4_gemm.checking.table import GPU_PROOFS, PROOF
from nvfp4_gemm.checking.verdict import MismatchError, verify
from nvfp4_gemm.first_use import checking_results
from nvfp4_gemm.planning.problem import Form
from nvfp4_gemm.runtime.device import Device
from nvfp4_gemm.simulator import Simulator

# Three clusters of two, so that one of them both takes partial sums and hands some on.
_SMALL_SM_COUNT = 6
_SMALL_L2_BYTES = 192 * 1024


def run_case(case: Case, way: Way, kernel: str, device: Device) -> None:
    """Raise `MismatchError` unless the kernel gets the case right."""
    call = PlacedCall(case, way, device)
    with checking_results():
        plan = call.plan(kernel=kernel)
    for run in range(case.runs):
        if run:
            call.poison()
        plan.run()
        try:
            verify(call)
        except MismatchError as error:
            raise MismatchError(
                f"{kernel} on {device.facts.name} fails {case.name!r} ({way}, run {run + 1}): {error}."
            ) from None


def prove(kernel: str, device: Device, *, activation_type: str = "nvfp4", is_prepared: bool = False) -> None:
    """Raise `MismatchError` unless the kernel gets a few small problems right, in every form.

    It allocates and synchronizes, and plans GEMMs with this kernel and device.
    """
    runs = [(PROOF, form) for form in Form]
    if device.gpu is not None:
        runs += [(case, Form.LISTED) for case in GPU_PROOFS]
    for case, form in runs:
        run_case(
            dataclasses.replace(case, activation_type=activation_type), Way(form, is_prepared), kernel, device
        )


def small_simulator(architecture: str, case: Case | None = None, *, seed: int = 0) -> Simulator:
    """Return a simulator with so few SMs and so little L2 that small problems overflow both."""
    is_racy = case is not None and case.experts_collide
    device = Simulator(
        architecture, seed=seed, sm_count=_SMALL_SM_COUNT, waive=["global-race"] if is_racy else []
    )
    device.facts = dataclasses.replace(device.facts, l2_bytes=_SMALL_L2_BYTES)
    return device
