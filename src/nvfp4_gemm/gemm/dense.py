"""The product of a dense layer: one weight matrix, and activations with any leading axes."""

from typing import Any

from nvfp4_gemm.execution import plan_cache
from nvfp4_gemm.execution.launch import read_and_launch
from nvfp4_gemm.execution.operands import DeviceLike
from nvfp4_gemm.execution.signature import signature_of
from nvfp4_gemm.gemm.calls import linear_call
from nvfp4_gemm.runtime.arrays import as_array
from nvfp4_gemm.tensor import NVFP4Tensor, Weights


def linear(
    x: Any,
    w: Weights,
    bias: Any = None,
    out: Any = None,
    batch_invariant: bool = False,
    *,
    out_dtype: Any = None,
    alpha: Any = None,
    kernel: str | None = None,
    device: DeviceLike = None,
    stream: Any = None,
    scratch: Any = None,
    precision: str = "exact",
) -> Any:
    """Multiply `x` `[..., K]` by the transpose of `w` `[N, K]`, and add `bias`.

    Parameters
    ----------
    x
        `NVFP4Tensor`, float16 or bfloat16 activations. One stride must step through all their rows.
    w
        An `NVFP4Tensor`, or what its `prepared()` returned, which is faster.
    bias
        float16, bfloat16 or float32 `[N]`.
    out
        An array `[..., N]` to fill, with the leading axes of `x`.
    batch_invariant
        Whether a row's bits must be those of `grouped_gemm`, whatever the number of rows. If not, K may be
        split according to that number, which is faster for few rows. Equal calls still give equal bits.
        FP8 never splits K.
    alpha
        A finite number, on the host or as float32 on the device.
    scratch
        A device array of at least `linear_scratch_bytes`, to use in place of borrowed memory.
    out_dtype, kernel, device, stream, precision
        As in `grouped_gemm`.

    Returns
    -------
    array
        `[..., N]`: `out`, or a new array as in `grouped_gemm`.
    """
    arguments = x, out, w, bias, batch_invariant, alpha, out_dtype, kernel, precision, device, scratch
    results = read_and_launch(linear_call, arguments, stream, _token_arguments(x))
    if out is not None:
        return out
    shape = x.shape if hasattr(x, "shape") else as_array(x, "x").shape
    return results[0] if len(shape) == 2 else results[0].reshape(*shape[:-1], w.shape[0])


def linear_scratch_bytes(
    x: Any,
    w: Weights,
    bias: Any = None,
    out: Any = None,
    batch_invariant: bool = False,
    *,
    out_dtype: Any = None,
    alpha: Any = None,
    kernel: str | None = None,
    device: DeviceLike = None,
    precision: str = "exact",
) -> int:
    """Return the scratch that `linear` needs for these arguments, without compiling or launching anything.

    It depends on their shapes, types and strides alone. Fewer rows may need more.
    """
    arguments = x, out, w, bias, batch_invariant, alpha, out_dtype, kernel, precision, device, None
    signature = signature_of(linear_call, arguments, _token_arguments(x))
    cached = plan_cache.find(signature) if signature else None
    return (cached or plan_cache.plan_for(linear_call(*arguments), signature)).plan.scratch_bytes


def _token_arguments(x: Any) -> int:
    """The parts of an NVFP4 stack need not have its leading axes, so it gets a plan for its exact shape."""
    return 0 if isinstance(x, NVFP4Tensor) and len(x.shape) != 2 else 2
