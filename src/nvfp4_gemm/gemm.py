"""The grouped GEMM, in its three forms. Each computes `alpha * global_a * global_b * (A @ B.T) + bias`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nvfp4_gemm.arguments import add_factor, factor, float_array, float_type, host_sizes, one_for_each
from nvfp4_gemm.execution import Arrays, DeviceLike
from nvfp4_gemm.plan import Call, Plan
from nvfp4_gemm.planning.kernels import refusal
from nvfp4_gemm.planning.problem import Form, Group, Problem, Scalar
from nvfp4_gemm.planning.validation import LARGEST_SIZE, completed
from nvfp4_gemm.prepared import PreparedWeights
from nvfp4_gemm.repeats import run_stacked
from nvfp4_gemm.runtime.arrays import as_array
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
    return _listed_call(a_list, b_list, out, out_dtype, alpha, bias, kernel, device).run(stream)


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
    return Plan(_listed_call(a_list, b_list, out, out_dtype, alpha, bias, kernel, device), stream)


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
    return run_stacked(_stacked_call, arguments, out, stream)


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
        _stacked_call(Form.OFFSETS, alpha, a, b, out, bias, offsets, out_dtype, kernel, device), stream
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
    return run_stacked(_stacked_call, arguments, out, stream)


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
    return Plan(_stacked_call(Form.COUNTS, alpha, a, b, out, bias, counts, out_dtype, kernel, device), stream)


class Support(NamedTuple):
    """True if a kernel can run a problem. If not, `reason` says why."""

    reason: str | None

    def __bool__(self) -> bool:
        return self.reason is None


def supports(kernel: str, a: Any, b: Any, *, device: DeviceLike = None) -> Support:
    """Tell whether a kernel can multiply these operands, without compiling or launching anything.

    `a` and `b` are the first two arguments of any form. Invalid operands raise, as they do in a call.
    """
    arrays = Arrays()
    if isinstance(a, list | tuple):
        form, groups = Form.LISTED, _listed_groups(arrays, a, b, None, None, None, device)
    else:
        groups = (_group(arrays, "", a, b, None, 1.0, None, device),)
        form = Form.COUNTS if len(groups[0].a.shape) == 3 else Form.OFFSETS
    completed(Problem(form, groups, None, None, kernel, len(arrays.bases)))
    return Support(
        refusal(kernel, arrays.device(device).facts, groups[0].activation_type if groups else "nvfp4")
    )


def _listed_call(
    a_list: Any, b_list: Any, out: Any, out_dtype: Any, alpha: Any, bias: Any, kernel: Any, device: DeviceLike
) -> Call:
    arrays = Arrays()
    groups = _listed_groups(arrays, a_list, b_list, out, alpha, bias, device)
    problem = _problem(Form.LISTED, groups, None, out_dtype, kernel, arrays)
    return Call(problem, arrays, None if out is None else list(out), device)


def _listed_groups(
    arrays: Arrays, a_list: Any, b_list: Any, out: Any, alpha: Any, bias: Any, device: DeviceLike
) -> tuple[Group, ...]:
    count = len(a_list) if isinstance(a_list, list | tuple) else 0
    one_for_each(a_list, "a_list", count)
    one_for_each(b_list, "b_list", count)
    outs = [None] * count if out is None else one_for_each(out, "out", count)
    if out is not None and any(entry is None for entry in outs):
        raise TypeError("out holds None; it must have an array for every group. Omit it for new arrays.")
    biases = [None] * count if bias is None else one_for_each(bias, "bias", count)
    alphas = _listed_alphas(arrays, alpha, count)
    return tuple(
        [
            _group(arrays, f"[{i}]", a_list[i], b_list[i], outs[i], alphas[i], biases[i], device)
            for i in range(count)
        ]
    )


def _listed_alphas(arrays: Arrays, alpha: Any, count: int) -> list[Scalar]:
    if isinstance(alpha, list | tuple):
        entries = enumerate(one_for_each(alpha, "alpha", count))
        return [add_factor(arrays, factor(entry, f"alpha[{i}]"), f"alpha[{i}]") for i, entry in entries]
    shared = add_factor(arrays, factor(alpha, "alpha"), "alpha")
    if isinstance(shared, float) or math.prod(shared.shape) == 1:
        return [shared] * count
    if shared.shape != (count,):
        raise ValueError(
            f"alpha has shape {shared.shape}; it must be one value, or ({count},) for {count} groups."
        )
    return [shared.at(i) for i in range(count)]


def _stacked_call(
    form: Form,
    alpha: Any,
    a: Any,
    b: Any,
    out: Any,
    bias: Any,
    sizes: Any,
    out_dtype: Any,
    kernel: Any,
    device: DeviceLike,
) -> Call:
    arrays = Arrays()
    group = _group(arrays, "", a, b, out, add_factor(arrays, factor(alpha, "alpha"), "alpha"), bias, device)
    name = "offsets" if form == Form.OFFSETS else "counts"
    tokens = group.tokens if len(group.a.shape) > 1 else LARGEST_SIZE  # planning refuses the shape
    sizes_view = arrays.add(host_sizes(sizes, name, tokens, rises=form == Form.OFFSETS), name)
    return Call(_problem(form, (group,), sizes_view, out_dtype, kernel, arrays), arrays, out, device)


def _group(
    arrays: Arrays, label: str, a: Any, b: Any, out: Any, alpha: Scalar, bias: Any, device: DeviceLike
) -> Group:
    a_name, b_name = "a" + label, "b" + label
    if isinstance(b, PreparedWeights):
        b = b._for_device(device)
    elif not isinstance(b, NVFP4Tensor):
        raise TypeError(
            f"{b_name} is a {type(b).__name__}; weights must be an NVFP4Tensor. "
            "Use quantize(), or wrap packed data and scales in NVFP4Tensor."
        )
    if isinstance(a, PreparedWeights):
        raise TypeError(f"{a_name} is prepared, which only weights can be. Pass the NVFP4Tensor itself.")
    return Group(
        label,
        a._add_to(arrays, a_name) if isinstance(a, NVFP4Tensor) else arrays.add(as_array(a, a_name), a_name),
        b._add_to(arrays, b_name),
        None if out is None else arrays.add(as_array(out, "out" + label), "out" + label, is_output=True),
        alpha,
        None if bias is None else arrays.add(float_array(bias, "bias" + label), "bias" + label),
    )


def _problem(
    form: Form, groups: tuple[Group, ...], sizes: Any, out_dtype: Any, kernel: Any, arrays: Arrays
) -> Problem:
    if kernel is not None and not isinstance(kernel, str):
        raise TypeError(f"kernel={kernel!r} must be a kernel's name. Omit it for the default.")
    out_type = None if out_dtype is None else float_type(out_dtype, "out_dtype")
    return Problem(form, groups, sizes, out_type, kernel, len(arrays.bases))
