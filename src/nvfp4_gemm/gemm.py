"""The grouped GEMM, in its three forms. Each computes `alpha * global_a * global_b * (A @ B.T) + bias`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nvfp4_gemm.calls import listed_call, operand_facts, stacked_call
from nvfp4_gemm.execution import DeviceLike
from nvfp4_gemm.plan import Plan
from nvfp4_gemm.planning.kernels import refusal
from nvfp4_gemm.planning.problem import Form
from nvfp4_gemm.prepared import PreparedWeights
from nvfp4_gemm.repeats import run_stacked
from nvfp4_gemm.tensor import NVFP4Tensor

Weights = NVFP4Tensor | PreparedWeights


def grouped_gemm(
    a_list: Sequence[Any],
    b_list: Sequence[Weights],
    *,
    out: Sequence[Any] | None = None,
    out_dtype: Any = None,
    alpha: Any = None,
    bias: Sequence[Any] | None = None,
    kernel: str | None = None,
    device: DeviceLike = None,
    stream: Any = None,
) -> list[Any]:
    """Multiply each `a_list[i]` by the transpose of `b_list[i]`. Every group has its own M, N and K.

    Parameters
    ----------
    a_list
        Activations `[M_i, K_i]`: all `NVFP4Tensor`, all float16 or all bfloat16. K is a multiple of 16.
    b_list
        Weights `[N_i, K_i]`: `NVFP4Tensor`, or what its `prepared()` returned.
    out
        Arrays `[M_i, N_i]` to fill, with any strides. They may not overlap an operand or each other.
    out_dtype
        float16, bfloat16 or float32. The default is that of `out`, else of 16-bit activations, else float16.
    alpha
        A number, or one for each group, on the host or as float32 on the device.
    bias
        For each group, None or `[N_i]` in float16, bfloat16 or float32.
    kernel
        A kernel's name. The default is the best that the device runs.
    device
        A GPU's number or a `Simulator`. The default is where the arrays are, else the current GPU.
    stream
        The default is CuPy's current stream, or torch's if an operand is a torch tensor.

    Returns
    -------
    list
        The results `[M_i, N_i]`: `out`, or new arrays. Those are NumPy's if the activations are on the host,
        and otherwise CuPy's.
    """
    return listed_call(a_list, b_list, out, out_dtype, alpha, bias, kernel, device).run(stream)


def plan_grouped_gemm(
    a_list: Sequence[Any],
    b_list: Sequence[Weights],
    *,
    out: Sequence[Any] | None = None,
    out_dtype: Any = None,
    alpha: Any = None,
    bias: Sequence[Any] | None = None,
    kernel: str | None = None,
    device: DeviceLike = None,
    stream: Any = None,
) -> Plan:
    """Do all that `grouped_gemm` does before it launches. `stream` is used, and waited for, only now."""
    return Plan(listed_call(a_list, b_list, out, out_dtype, alpha, bias, kernel, device), stream)


def expert_gemm(
    a: Any,
    b: Weights,
    offsets: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    alpha: Any = None,
    bias: Any = None,
    kernel: str | None = None,
    device: DeviceLike = None,
    stream: Any = None,
) -> Any:
    """Multiply rows `offsets[e]` to `offsets[e + 1]` of `a` `[T, K]` by expert e of `b` `[E, N, K]`.

    `offsets` is int32 `[E + 1]`. On a device, only the kernel reads it, and clamps it. Returns `[T, N]`,
    in which rows of no expert are left alone. `alpha` and the global scales are one value or one for each
    expert, and `bias` is `[E, N]` or `[N]`. The other arguments are those of `grouped_gemm`.
    """
    arguments = Form.OFFSETS, alpha, a, b, out, bias, offsets, out_dtype, kernel, device
    return run_stacked(stacked_call, arguments, out, stream)


def plan_expert_gemm(
    a: Any,
    b: Weights,
    offsets: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    alpha: Any = None,
    bias: Any = None,
    kernel: str | None = None,
    device: DeviceLike = None,
    stream: Any = None,
) -> Plan:
    """Plan `expert_gemm`. Each run follows the current offsets."""
    return Plan(
        stacked_call(Form.OFFSETS, alpha, a, b, out, bias, offsets, out_dtype, kernel, device), stream
    )


def masked_gemm(
    a: Any,
    b: Weights,
    counts: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    alpha: Any = None,
    bias: Any = None,
    kernel: str | None = None,
    device: DeviceLike = None,
    stream: Any = None,
) -> Any:
    """Multiply the first `counts[e]` rows of `a[e]`, from `[E, capacity, K]`, by expert e of `b` `[E, N, K]`.

    `counts` is int32 `[E]`. Returns `[E, capacity, N]`. Rows past a count may hold anything in `a`, and are
    left alone in the result. The other arguments are those of `expert_gemm`.
    """
    arguments = Form.COUNTS, alpha, a, b, out, bias, counts, out_dtype, kernel, device
    return run_stacked(stacked_call, arguments, out, stream)


def plan_masked_gemm(
    a: Any,
    b: Weights,
    counts: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    alpha: Any = None,
    bias: Any = None,
    kernel: str | None = None,
    device: DeviceLike = None,
    stream: Any = None,
) -> Plan:
    """Plan `masked_gemm`. Each run follows the current counts."""
    return Plan(stacked_call(Form.COUNTS, alpha, a, b, out, bias, counts, out_dtype, kernel, device), stream)


class Support(NamedTuple):
    """True if a kernel can run a problem. If not, `reason` says why."""

    reason: str | None

    def __bool__(self) -> bool:
        return self.reason is None


def supports(kernel: str, a: Any, b: Any, *, device: DeviceLike = None) -> Support:
    """Tell whether a kernel can multiply these operands, without compiling or launching anything.

    `a` and `b` are the first two arguments of any form, or two matrices. Invalid operands raise.
    """
    activation_type, facts = operand_facts(a, b, device)
    return Support(refusal(kernel, facts, activation_type))
