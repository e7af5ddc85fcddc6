"""The GEMM kernels, and the choice among them."""

from nvfp4_gemm.kernels.blackwell import plan as blackwell
from nvfp4_gemm.kernels.blackwell_rtx import plan as blackwell_rtx
from nvfp4_gemm.kernels.hopper import plan as hopper
from nvfp4_gemm.kernels.portable import plan as portable
from nvfp4_gemm.planning.gemm_kernel import GemmKernel, always
from nvfp4_gemm.planning.problem import Problem
from nvfp4_gemm.runtime.device import DeviceFacts

# Each family is registered here and nowhere else, in order of preference.
_FAMILIES = (blackwell, blackwell_rtx, hopper, portable)

KERNELS: dict[str, GemmKernel] = {kernel.name: kernel for family in _FAMILIES for kernel in family.KERNELS}
_FORCED_BUILDS = {build.name: build for kernel in KERNELS.values() for build in kernel.forced_builds}


def kernel_named(name: str) -> GemmKernel:
    if isinstance(name, str) and (kernel := KERNELS.get(name) or _FORCED_BUILDS.get(name)):
        return kernel
    raise ValueError(f"kernel={name!r} is unknown. Use one of {', '.join(KERNELS)}, or omit it.")


def forced_builds(name: str) -> list[str]:
    """Return private names that take a problem through each build that the kernel chooses between."""
    return [build.name for build in kernel_named(name).forced_builds] or [name]


def prepared_layout(facts: DeviceFacts) -> str:
    """Return the `Quantized.layout` of prepared weights: the one that the device's preferred kernel wants.

    One copy serves all the device's kernels, so the others must be able to read it.
    """
    return next(each.prepared_layout for each in KERNELS.values() if facts.architecture in each.architectures)


def refusal(name: str, facts: DeviceFacts, activation_type: str, precision: str = "exact") -> str | None:
    return kernel_named(name).refusal(facts, activation_type, precision)


def runnable_kernels(
    facts: DeviceFacts, activation_type: str = "nvfp4", precision: str = "exact"
) -> list[str]:
    return [name for name in KERNELS if refusal(name, facts, activation_type, precision) is None]


def default_kernels(facts: DeviceFacts, activation_type: str, precision: str = "exact") -> list[str]:
    """Return the kernels that `choose_kernel` may pick: none after the first that suits every problem."""
    runnable = runnable_kernels(facts, activation_type, precision)
    last = next(
        (index for index, name in enumerate(runnable) if KERNELS[name].suits is always), len(runnable)
    )
    return runnable[: last + 1]


def choose_kernel(problem: Problem, facts: DeviceFacts) -> str:
    precision = problem.precision
    any_type = "nvfp4" if precision == "exact" else "float16"
    activation_type = problem.groups[0].activation_type if problem.groups else any_type
    runnable = runnable_kernels(facts, activation_type, precision)
    if problem.kernel is not None:
        if reason := refusal(problem.kernel, facts, activation_type, precision):
            remedy = f"Use {' or '.join(runnable)}." if runnable else "No other kernel can either."
            raise ValueError(f"kernel={problem.kernel!r} cannot run this problem: {reason}. {remedy}")
        return problem.kernel
    if not runnable and precision != "exact":
        reason = refusal("hopper", facts, activation_type, precision)
        raise ValueError(
            f"precision={precision!r} needs the hopper kernel, which cannot run: {reason}. Omit precision."
        )
    if not runnable:
        reasons = "; ".join(f"{name}: {refusal(name, facts, activation_type)}" for name in KERNELS)
        raise ValueError(f"No kernel runs {activation_type} activations on {facts.name} ({reasons}).")
    return next((name for name in runnable if KERNELS[name].suits(problem, facts)), runnable[0])
