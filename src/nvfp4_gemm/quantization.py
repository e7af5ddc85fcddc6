"""Quantization to NVFP4 and back. formats/quantization.py has the recipe."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm import formats
from nvfp4_gemm.arguments import factor, float_type, host_sizes
from nvfp4_gemm.prepared import PreparedWeights
from nvfp4_gemm.runtime.arrays import Array, as_array, numpy_dtype
from nvfp4_gemm.tensor import NVFP4Tensor


def quantize(
    x: Any, *, global_scale: Any = None, offsets: Any = None, scale_layout: str = "rows"
) -> NVFP4Tensor:
    """Quantize float16, bfloat16 or float32 `[..., rows, K]`, where K is a multiple of 16.

    Parameters
    ----------
    global_scale
        One value, or one for each expert. The default is each expert's largest finite magnitude over 2688.
    offsets
        `[E + 1]` row offsets that divide a `[T, K]` among experts. Without them, each matrix is an expert.
    scale_layout
        "rows" or "blocked".
    """
    values = _on_host(as_array(x, "x"), "x")
    if global_scale is not None:
        scale = _host_factor(factor(global_scale, "global_scale"))
    elif offsets is None:
        scale = formats.global_scale_for(formats.finite_amax(values))
    else:
        bounds = itertools.pairwise(_host_offsets(offsets, values.shape))
        scale = formats.global_scale_for([formats.finite_amax(values[start:end]) for start, end in bounds])
    data, scales = formats.quantize_values(values, _scale_of_each_row(scale, values.shape, offsets))
    tensor = NVFP4Tensor(data, scales, scale[()], scale_layout="rows", offsets=offsets)
    return tensor.with_scale_layout(scale_layout)


def dequantize(q: NVFP4Tensor | PreparedWeights, *, dtype: Any = "float32") -> Any:
    """Return `value * block scale * global scale` as `[..., rows, K]` in float16, bfloat16 or float32."""
    result_type = numpy_dtype(float_type(dtype, "dtype"))
    if isinstance(q, PreparedWeights):
        q = q.to_host()
    if not isinstance(q, NVFP4Tensor):
        raise TypeError(
            f"q is a {type(q).__name__}; it must be an NVFP4Tensor. Wrap the data and its scales."
        )
    data = _on_host(q._data, "q.data")
    _on_host(q._scales, "q.scales")
    scale = _scale_of_each_row(_host_factor(q._global_scale), q.shape, q.offsets)
    with np.errstate(over="ignore"):
        return formats.dequantize_values(data, q._host_scale_rows(), scale).astype(result_type, copy=False)


def _on_host(array: Array, name: str) -> NDArray[Any]:
    if array.place is not None:
        raise ValueError(f"{name} is on a GPU, and this function computes on the host. Pass a NumPy copy.")
    return array.on_host()


def _host_factor(scale: float | Array) -> NDArray[np.float32]:
    return np.array(scale if isinstance(scale, float) else _on_host(scale, "global_scale"), np.float32)


def _host_offsets(offsets: Any, shape: tuple[int, ...]) -> NDArray[np.int32]:
    if len(shape) != 2:
        raise ValueError(f"offsets divide the rows of one matrix, but the shape is {shape}. Omit them.")
    bounds = _on_host(host_sizes(offsets, "offsets", shape[0], rises=True), "offsets")
    if len(bounds) == 0:
        raise ValueError("offsets is empty; E experts need E + 1 offsets. Start it with 0.")
    return bounds


def _scale_of_each_row(
    scale: NDArray[np.float32], shape: tuple[int, ...], offsets: Any
) -> NDArray[np.float32]:
    """Return what broadcasts against `[..., rows, 1]`. A row of no expert gets 1."""
    bounds = None if offsets is None else _host_offsets(offsets, shape)
    if scale.size == 1:
        return scale.reshape(())
    experts = int(np.prod(shape[:-2])) if bounds is None else len(bounds) - 1
    if scale.size != experts:
        raise ValueError(
            f"global_scale has {scale.size} values; it must have one, or one for each of {experts} experts. "
            "If the experts share one matrix, pass their offsets."
        )
    if bounds is None:
        return scale.reshape(*shape[:-2], 1, 1)
    by_row = np.ones((shape[0], 1), np.float32)
    by_row[bounds[0] : bounds[-1], 0] = np.repeat(scale.reshape(-1), np.diff(bounds))
    return by_row
