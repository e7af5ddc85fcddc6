"""Check every kernel that this GPU can run against the float64 reference.

Each GEMM case runs in all three forms of the call, with raw and prepared weights, and through `linear` where
that has a build of its own. Each case of the MoE layer runs in both dtypes, as W4A16 and as W4A4 with given
and with computed scales. Where the GPU has FP8, both tables also run in that. A mismatch fails the command.
"""

import argparse

from nvfp4_gemm.checking import (
    Case,
    LayerCase,
    MismatchError,
    checks_of,
    edge_cases,
    fp8_cases,
    large_cases,
    large_fp8_cases,
    large_layer_cases,
    layer_cases,
    linear_cases,
    small_simulator,
)
from nvfp4_gemm.compiler.architectures import ARCHITECTURES
from nvfp4_gemm.kernels.dispatch import KERNELS, refusal, runnable_kernels
from nvfp4_gemm.runtime.cuda import cuda_device
from nvfp4_gemm.runtime.device import Device, DeviceFacts
from nvfp4_gemm.runtime.driver import why_no_gpu
from nvfp4_gemm.simulator import SimulationError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kernel", choices=list(KERNELS), help="check only this kernel")
    parser.add_argument(
        "--simulate",
        nargs="?",
        const="sm_100a",
        choices=ARCHITECTURES,
        metavar="ARCH",
        help=f"use the CPU, without the large cases; sm_100a, or one of {', '.join(ARCHITECTURES)}",
    )
    parser.add_argument("--quick", action="store_true", help="run about a dozen small cases")
    parser.add_argument(
        "--match",
        default="",
        metavar="TEXT",
        help="only cases with this in their name, such as layer: or fp8:",
    )


def run(args: argparse.Namespace) -> int:
    if args.simulate is None and (reason := why_no_gpu()):
        raise RuntimeError(
            f"No GPU can be used: {reason}. To check the kernels on the CPU, add --simulate sm_90a --quick."
        )
    device = small_simulator(args.simulate) if args.simulate else cuda_device()
    kernels = _kernels(args.kernel, device.facts)
    cases: list[Case | LayerCase] = [*edge_cases(device.facts), *linear_cases(), *layer_cases()]
    if not args.simulate:
        cases += [*large_cases(device.facts), *large_layer_cases()]
    if set(kernels) & set(runnable_kernels(device.facts, "float16", "fp8")):
        cases += fp8_cases(device.facts) + ([] if args.simulate else large_fp8_cases(device.facts))
    cases = [case for case in cases if (case.is_quick or not args.quick) and args.match in case.name]
    if not cases:
        raise ValueError(f"--match {args.match!r} is in the name of no case that would run. Shorten it.")
    print(f"Checking {', '.join(kernels)} on {device.facts.name}, with {len(cases)} cases.")

    case_width, kernel_width = max(len(case.name) for case in cases), max(map(len, kernels))
    passed = failed = 0
    for case in cases:
        for kernel in kernels:
            failures = []
            if reason := _refusal(case, kernel, device.facts):
                verdict = f"does not apply: {reason}"
            else:
                failures = _failures(
                    case, kernel, small_simulator(args.simulate, case) if args.simulate else device
                )
                verdict = "FAILED" if failures else "ok"
                passed, failed = passed + (not failures), failed + bool(failures)
            print(
                f"{case.name:{case_width}}  {kernel:{kernel_width}}  {verdict}",
                *failures,
                sep="\n    ",
                flush=True,
            )
    print(f"{passed} passed, {failed} failed.")
    return 1 if failed else 0


def _kernels(requested: str | None, facts: DeviceFacts) -> list[str]:
    if requested is not None:
        if reason := refusal(requested, facts, "nvfp4"):
            raise ValueError(f"--kernel {requested} cannot run here: {reason}. Omit it, or use --simulate.")
        return [requested]
    if not (kernels := runnable_kernels(facts)):
        raise ValueError(f"No kernel runs on {facts.name}. Use --simulate with another architecture.")
    return kernels


def _refusal(case: Case | LayerCase, kernel: str, facts: DeviceFacts) -> str | None:
    if isinstance(case, Case):
        return refusal(kernel, facts, case.activation_type, case.precision)
    reasons = [refusal(kernel, facts, way.activation_type, way.precision) for way in case.ways]
    return reasons[0] if all(reasons) else None


def _failures(case: Case | LayerCase, kernel: str, device: Device) -> list[str]:
    failures = []
    for way, check in checks_of(case, kernel, device.facts).items():
        try:
            check(device)
        except MismatchError as error:
            failures.append(str(error))
        except SimulationError as error:
            failures.append(f"({way}) {error}")
    return failures
