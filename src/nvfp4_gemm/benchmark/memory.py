"""Fills and copies GPU memory on the current stream, with no kernel."""

import cupy

from nvfp4_gemm.runtime.arrays import numpy_dtype


def repeated(pattern: cupy.ndarray, shape: tuple[int, ...]) -> cupy.ndarray:
    """Return a new array whose elements, in memory order, go round and round the pattern's."""
    array = cupy.empty(shape, pattern.dtype)
    filled = min(pattern.nbytes, array.nbytes)
    array.data.copy_from_device_async(pattern.data, filled)
    while filled < array.nbytes:
        step = min(filled, array.nbytes - filled)
        (array.data + filled).copy_from_device_async(array.data, step)
        filled += step
    return array


def cloned(source: cupy.ndarray) -> cupy.ndarray:
    """Copy an array that has no gaps, and keep its strides."""
    copy = cupy.ndarray(source.shape, source.dtype, cupy.cuda.alloc(source.nbytes), source.strides)
    copy.data.copy_from_device_async(source.data, source.nbytes)
    return copy


def poisoned(shape: tuple[int, ...], dtype: str) -> cupy.ndarray:
    """Return an array of NaN."""
    array = cupy.empty(shape, numpy_dtype(dtype))
    array.data.memset_async(0xFF, array.nbytes)
    return array
