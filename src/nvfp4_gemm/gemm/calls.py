"""Reads the arguments of the GEMM functions into a `Call`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.execution.arguments import (
    add_alpha,
    add_scratch,
    flag,
    float_array,
    float_type,
    host_sizes,
    kernel_name,
    numbers_of,
    one_for_each,
    precision_name,
)
from nvfp4_gemm.execution.operands import Arrays, DeviceLike
from nvfp4_gemm.execution.plan_cache import Call
from nvfp4_gemm.kernels.gemm import plan_gemm
from nvfp4_gemm.kernels.linear import plan_linear
from nvfp4_gemm.planning.problem import ATOM_ROWS, FLOAT_TYPES, Form, Group, Problem, Quantized, Scalar
from nvfp4_gemm.planning.validation import LARGEST_SIZE, completed, output_type
from nvfp4_gemm.runtime.arrays import Array, as_array, joined_rows
from nvfp4_gemm.runtime.device import DeviceFacts
from nvfp4_gemm.tensor import NVFP4Tensor, PreparedWeights, UsedRows, Weights


def operand_facts(a: Any, b: Any, device: DeviceLike) -> tuple[str, DeviceFacts]:
    """Check the operands of any form. Return the activations' type, and the facts of their device."""
    arrays = Arrays()
    if isinstance(a, list | tuple):
        form, groups = Form.LISTED, _listed_groups(arrays, a, b, None, None, None, device)
    else:
        groups = (_group(arrays, "", a, b, None, 1.0, None, device),)
        ranks = len(groups[0].a.shape), len(groups[0].b.shape)
        form = {(2, 2): Form.LISTED, (3, 3): Form.COUNTS}.get(ranks, Form.OFFSETS)
    completed(Problem(form, groups, None, None, None))
    return groups[0].activation_type if groups else "nvfp4", arrays.device(device).facts


def listed_call(
    a_list: Any,
    b_list: Any,
    out: Any,
    out_dtype: Any,
    alpha: Any,
    bias: Any,
    kernel: Any,
    precision: Any,
    device: DeviceLike,
) -> Call:
    arrays = Arrays()
    groups = _listed_groups(arrays, a_list, b_list, out, alpha, bias, device)
    return _call(Form.LISTED, groups, None, out_dtype, kernel, precision, arrays, device)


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
        return [add_alpha(arrays, entry, f"alpha[{i}]") for i, entry in entries]
    shared = add_alpha(arrays, alpha, "alpha")
    if isinstance(shared, float) or math.prod(shared.shape) == 1:
        return [shared] * count
    if shared.shape != (count, *[1] * (len(shared.shape) - 1)):
        raise ValueError(
            f"alpha has shape {shared.shape}; it must be one value, or ({count},) for {count} groups."
        )
    return [shared.at(i) for i in range(count)]


def stacked_call(
    a: Any,
    out: Any,
    b: Any,
    sizes: Any,
    form: Form,
    alpha: Any,
    bias: Any,
    out_dtype: Any,
    kernel: Any,
    precision: Any,
    device: DeviceLike,
) -> Call:
    arrays = Arrays()
    name = "offsets" if form == Form.OFFSETS else "counts"

    def used_rows() -> NDArray[np.bool_]:
        """Sizes on a device may choose any row."""
        if given.refresh is None:
            return np.array(True)
        given.refresh(name)
        rows, bounds = np.arange(group.tokens), given.on_host()
        return rows < bounds[:, None] if form == Form.COUNTS else (bounds[0] <= rows) & (rows < bounds[-1])

    group = _group(arrays, "", a, b, out, add_alpha(arrays, alpha, "alpha"), bias, device, used_rows)
    has_right_rank = len(group.a.shape) == (2 if form == Form.OFFSETS else 3)  # if not, planning says so
    given = host_sizes(
        sizes, name, group.tokens if has_right_rank else LARGEST_SIZE, rises=form == Form.OFFSETS
    )
    if form == Form.OFFSETS and isinstance(a, NVFP4Tensor):
        _check_same_experts(a, given)
    return _call(form, (group,), arrays.add(given, name), out_dtype, kernel, precision, arrays, device)


def linear_call(
    x: Any,
    out: Any,
    w: Any,
    bias: Any,
    batch_invariant: Any,
    alpha: Any,
    out_dtype: Any,
    kernel: Any,
    precision: Any,
    device: DeviceLike,
    scratch: Any,
) -> Call:
    arrays, is_invariant = Arrays(), flag(batch_invariant, "batch_invariant")
    x, out = _as_matrices(x, w, out)
    group = _group(arrays, "", x, w, out, add_alpha(arrays, alpha, "alpha"), bias, device, names=("x", "w"))
    add_scratch(arrays, scratch)
    call = _call(Form.LISTED, (group,), None, out_dtype, kernel, precision, arrays, device)
    return call._replace(planner=plan_linear, request=(*call.request, is_invariant))


def _as_matrices(x: Any, w: Any, out: Any) -> tuple[Any, Any]:
    """Return `x` and `out` with their leading axes joined."""
    if len(getattr(x, "shape", ())) == 2 or isinstance(x, PreparedWeights):
        return x, out
    if isinstance(x, NVFP4Tensor):
        rows: NVFP4Tensor | Array = _joined_tensor(x)
    else:
        x = as_array(x, "x")
        rows = joined_rows(x, "x")
    if out is not None:
        out = as_array(out, "out")
        # Planning refuses any other `w`.
        if (
            isinstance(w, Weights)
            and len(w.shape) == 2
            and out.shape != (shape := (*x.shape[:-1], w.shape[0]))
        ):
            raise ValueError(f"out has shape {out.shape}; the product is {shape}. Pass that shape.")
        out = joined_rows(out, "out")
    return rows, out


def _joined_tensor(x: NVFP4Tensor) -> NVFP4Tensor:
    *matrices, rows, _ = x.shape
    if x.scale_layout == "blocked" and rows % ATOM_ROWS and math.prod(matrices) > 1:
        raise ValueError(
            f"x has shape {x.shape} and blocked scales, which pad each matrix to {ATOM_ROWS} rows; its rows "
            'must follow each other. Pass x.with_scale_layout("rows").'
        )
    scales = joined_rows(x._scales, "x.scales") if x.scale_layout == "rows" else x._scales
    return NVFP4Tensor(joined_rows(x._data, "x.data"), scales, x.global_scale, scale_layout=x.scale_layout)


def _check_same_experts(a: NVFP4Tensor, offsets: Array) -> None:
    """A row takes the global scale of the expert that multiplies it, so that one must have scaled it."""
    scale = a._global_scale
    if (
        a.offsets is None
        or isinstance(scale, float)
        or math.prod(scale.shape) == 1
        or offsets.place is not None
    ):
        return
    own = numbers_of(a.offsets, "a.offsets")
    if own.place is None and not np.array_equal(own.on_host(), offsets.on_host()):
        raise ValueError(
            f"offsets is {offsets.on_host()}, but a has global scales for the experts of {own.on_host()}. "
            "Pass a.offsets, or quantize again with these."
        )


def _group(
    arrays: Arrays,
    label: str,
    a: Any,
    b: Any,
    out: Any,
    alpha: Scalar,
    bias: Any,
    device: DeviceLike,
    used_rows: UsedRows | None = None,
    names: tuple[str, str] = ("a", "b"),
) -> Group:
    a_name, b_name = names[0] + label, names[1] + label
    if isinstance(b, PreparedWeights):
        b = b._for_device(device)
    elif not isinstance(b, NVFP4Tensor):
        remedy = "Use quantize(), or wrap packed data and scales in NVFP4Tensor."
        if isinstance(b, list | tuple):
            remedy = "Stack them as [E, N, K], or pass the lists to grouped_gemm."
        raise TypeError(f"{b_name} is a {type(b).__name__}; weights must be an NVFP4Tensor. {remedy}")
    if isinstance(a, PreparedWeights):
        raise TypeError(f"{a_name} is prepared, which only weights can be. Pass the NVFP4Tensor itself.")
    return Group(
        label,
        a._add_to(arrays, a_name, used_rows)
        if isinstance(a, NVFP4Tensor)
        else arrays.add(as_array(a, a_name), a_name),
        b._add_to(arrays, b_name),
        None if out is None else arrays.add(as_array(out, "out" + label), "out" + label, is_output=True),
        alpha,
        None if bias is None else arrays.add(float_array(bias, "bias" + label), "bias" + label),
        names,
    )


def _call(
    form: Form,
    groups: tuple[Group, ...],
    sizes: Any,
    out_dtype: Any,
    kernel: Any,
    precision: Any,
    arrays: Arrays,
    requested_device: DeviceLike,
) -> Call:
    out_type = None if out_dtype is None else float_type(out_dtype, "out_dtype")
    problem = Problem(form, groups, sizes, out_type, kernel_name(kernel), precision=precision_name(precision))
    device = arrays.device(requested_device)
    if groups and groups[0].out is None:
        dtype, host_slots = output_type(problem), {operand.view.slot for operand in arrays.on_host}
        item_bytes = FLOAT_TYPES.get(dtype, 1)  # planning refuses activations of any other type

        def with_result(group: Group) -> Group:
            """Results go where the activations are, except that a simulator's come to the host."""
            source = group.a.data if isinstance(group.a, Quantized) else group.a
            is_on_host = source.slot in host_slots or device.gpu is None
            out = arrays.add_result(group.out_shape, dtype, item_bytes, is_on_host, is_short_lived=True)
            return group._replace(out=out)

        problem = problem._replace(groups=tuple(map(with_result, groups)))
    return Call(arrays, device, plan_gemm, (problem, device.facts))
