"""The grouped GEMM, in its three forms. Each computes `alpha * global_a * global_b * (A @ B.T) + bias`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nvfp4_gemm.execution.arguments import precision_name
from nvfp4_gemm.execution.launch import read_and_launch
from nvfp4_gemm.execution.operands import DeviceLike
from nvfp4_gemm.gemm.calls import listed_call, operand_facts, stacked_call
from nvfp4_gemm.gemm.plan import Plan
from nvfp4_gemm.kernels.dispatch import refusal
from nvfp4_gemm.planning.problem import Form
from nvfp4_gemm.tensor import Weights

_OFFSETS, _COUNTS = Form.OFFSETS, Form.COUNTS  # an enumeration is slow to look into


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
    precision: str = "exact",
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
        A finite number, or one for each group, on the host or as float32 on the device.
    bias
        For each group, None or `[N_i]` in float16, bfloat16 or float32.
    kernel
        A kernel's name. The default is the best that the device runs.
    device
        A GPU's number or a `Simulator`. The default is where the arrays are, else the current GPU.
    stream
        The default is the current stream of CuPy or torch. docs/streams.md has the rule.
    precision
        "exact" multiplies the operands as they are. "fp8" first rounds the weights, and each row of 16-bit
        activations under a scale of its own, to E4M3. It needs an H100 or H200.

    Returns
    -------
    list
        The results `[M_i, N_i]`: `out`, or new arrays. Those are NumPy's if the activations are on the host,
        and otherwise CuPy's.
    """
    arguments = a_list, b_list, out, out_dtype, alpha, bias, kernel, precision, device
    results = read_and_launch(listed_call, arguments, stream)
    return results if out is None else list(out)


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
    precision: str = "exact",
) -> Plan:
    """Check, compile and allocate for `grouped_gemm` of these arguments, and launch nothing.

    Each run multiplies the current `[M_i, K_i]` and `[N_i, K_i]` into `plan.out`, a list of `[M_i, N_i]`.
    `stream` is used, and waited for, only now.
    """
    call = listed_call(a_list, b_list, out, out_dtype, alpha, bias, kernel, precision, device)
    return Plan(call, None if out is None else list(out), True, stream)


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
    precision: str = "exact",
) -> Any:
    """Multiply rows `offsets[e]` to `offsets[e + 1]` of `a` `[T, K]` by expert e of `b` `[E, N, K]`.

    Parameters
    ----------
    a, b
        `NVFP4Tensor`, float16 or bfloat16 activations, and `NVFP4Tensor` or prepared weights.
    offsets
        int32 `[E + 1]`. On a device, only the kernel reads it, and clamps it. On the host it is checked.
    out
        An array `[T, N]` to fill, with any strides.
    alpha
        A finite number, or float32 `[E]`. The global scales may also have one value for each expert.
    bias
        float16, bfloat16 or float32 `[E, N]`, or `[N]` for all experts.
    out_dtype, kernel, device, stream, precision
        As in `grouped_gemm`.

    Returns
    -------
    array
        `[T, N]`, in which rows of no expert are left alone: `out`, or a new array as in `grouped_gemm`.
    """
    arguments = a, out, b, offsets, _OFFSETS, alpha, bias, out_dtype, kernel, precision, device
    results = read_and_launch(stacked_call, arguments, stream, token_arguments=2)
    return results[0] if out is None else out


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
    precision: str = "exact",
) -> Plan:
    """Plan `expert_gemm` of these arguments, as `plan_grouped_gemm` does.

    Each run multiplies `[T, K]` by `[E, N, K]` into `plan.out` `[T, N]`, by the current int32 `[E + 1]`
    offsets.
    """
    call = stacked_call(a, out, b, offsets, _OFFSETS, alpha, bias, out_dtype, kernel, precision, device)
    return Plan(call, out, False, stream)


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
    precision: str = "exact",
) -> Any:
    """Multiply the first `counts[e]` rows of `a[e]`, from `[E, capacity, K]`, by expert e of `b` `[E, N, K]`.

    `counts` is int32 `[E]`. Returns `[E, capacity, N]`. Rows past a count may hold anything in `a`, and are
    left alone in the result. The other arguments are those of `expert_gemm`.
    """
    arguments = a, out, b, counts, _COUNTS, alpha, bias, out_dtype, kernel, precision, device
    results = read_and_launch(stacked_call, arguments, stream)
    return results[0] if out is None else out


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
    precision: str = "exact",
) -> Plan:
    """Plan `masked_gemm` of these arguments, as `plan_grouped_gemm` does.

    Each run multiplies `[E, capacity, K]` by `[E, N, K]` into `plan.out` `[E, capacity, N]`, by the current
    int32 `[E]` counts.
    """
    call = stacked_call(a, out, b, counts, _COUNTS, alpha, bias, out_dtype, kernel, precision, device)
    return Plan(call, out, False, stream)


@dataclass(frozen=True)
class Support:
    """What `supports` returns: true if the kernel can run the problem. If not, `reason` says why."""

    reason: str | None

    def __bool__(self) -> bool:
        return self.reason is None


def supports(kernel: str, a: Any, b: Any, *, device: DeviceLike = None, precision: str = "exact") -> Support:
    """Tell whether a kernel can multiply these operands, without compiling or launching anything.

    `a` and `b` are the first two arguments of any form, or two matrices. Invalid operands raise.
    """
    activation_type, facts = operand_facts(a, b, device)
    return Support(refusal(kernel, facts, activation_type, precision_name(precision)))
