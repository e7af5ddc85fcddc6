"""Turns the small arguments of public functions into what planning takes."""

import contextlib
import copy
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.execution.operands import Arrays, absolute_view
from nvfp4_gemm.planning.problem import FLOAT_TYPES, PRECISIONS, Scalar
from nvfp4_gemm.planning.validation import check_device_type
from nvfp4_gemm.planning.views import ALIGNMENT
from nvfp4_gemm.runtime.arrays import Array, as_array, converted, is_array

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_REAL_TYPES = ("float", "bfloat", "int", "uint")


def float_type(dtype: Any, name: str) -> str:
    """Return the name of a float16, bfloat16 or float32 dtype of NumPy, CuPy, torch or JAX."""
    text = str(dtype).removeprefix("torch.")
    if text not in FLOAT_TYPES:
        with contextlib.suppress(TypeError, ValueError):
            text = np.dtype(dtype).name
    if text not in FLOAT_TYPES:
        raise TypeError(f"{name}={dtype!r} is not supported. Use one of {', '.join(FLOAT_TYPES)}.")
    return text


def kernel_name(kernel: Any) -> str | None:
    if kernel is not None and not isinstance(kernel, str):
        raise TypeError(f"kernel={kernel!r} must be a kernel's name. Omit it for the default.")
    return kernel


def precision_name(precision: Any, quantizes: bool = False) -> str:
    """`quantizes` is a layer's `quantize_activations`."""
    if not isinstance(precision, str) or precision not in PRECISIONS:
        error = ValueError if isinstance(precision, str) else TypeError
        raise error(
            f"precision={precision!r} must be {' or '.join(map(repr, PRECISIONS))}. Omit it for exact."
        )
    if quantizes and precision != "exact":
        raise ValueError(
            f"precision={precision!r} rounds 16-bit activations itself, and quantize_activations asks for "
            "NVFP4 ones. Omit one of them."
        )
    return str(precision)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}={value!r} must be True or False. Omit it for the default.")
    return bool(value)


def whole_number(value: Any, name: str, least: int, most: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}; it must be an integer. Pass an int.")
    if not least <= int(value) <= most:
        raise ValueError(f"{name}={value} is out of range. Pass a number from {least} to {most}.")
    return int(value)


def finite_number(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}; it must be a number. Pass a float.")
    if not abs(value if isinstance(value, int) else float(value)) <= LARGEST_FLOAT32:
        raise ValueError(f"{name}={value} must be finite in float32. Omit it for the default.")
    return _plain_float(value)


def _plain_float(value: float | numbers.Real) -> float:
    """Numbers key the plan cache, which cannot tell -0.0 from 0.0. So both mean 0.0."""
    return float(value) + 0.0


def numbers_of(value: Any, name: str) -> Array:
    """Describe an array, or a list as an array."""
    if value is None:
        raise TypeError(f"{name} is None; it must hold numbers. Pass an array, or a list.")
    if not is_array(value):
        try:
            value = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} cannot be read as numbers ({error}). Pass one array.") from error
    return as_array(value, name)


def float_array(value: Any, name: str) -> Array:
    """Describe an array of real numbers. On the host, a list or a wider type is copied to float32."""
    array = numbers_of(value, name)
    if not array.dtype.startswith(_REAL_TYPES) or array.item_bytes == 1:
        raise TypeError(f"{name} has dtype {array.dtype}; it must hold real numbers. Pass float32 values.")
    if array.place is None and array.dtype not in FLOAT_TYPES:
        return converted(array, "float32")
    return array


def byte_buffer(value: Any, name: str) -> Array:
    """Describe a contiguous array of any type and shape as its bytes."""
    array = as_array(value, name)
    view = absolute_view(array)
    if view.size and (not view.is_dense or (array.place is not None and array.address % ALIGNMENT)):
        raise ValueError(
            f"{name} has strides {array.strides} and the address {array.address:#x}; it must be contiguous, "
            f"and start on a multiple of {ALIGNMENT} bytes. Pass a whole, newly allocated array."
        )
    buffer = copy.copy(array)
    buffer.dtype, buffer.item_bytes = "uint8", 1
    buffer.shape, buffer.strides = (view.size * view.item_bytes,), (1,)
    if isinstance(array.owner, np.ndarray):
        buffer.owner = array.owner.reshape(-1).view(np.uint8)
    return buffer


def add_scratch(arrays: Arrays, scratch: Any) -> None:
    if scratch is not None:
        buffer = byte_buffer(scratch, "scratch")
        if buffer.place is None:
            raise ValueError("scratch is on the host; it must be on the call's device. Omit it for a loan.")
        arrays.add_scratch(buffer)


def factor(value: Any, name: str) -> float | Array:
    """Read a multiplier: None for 1, a number, or an array. One on the host comes back as float32."""
    if value is None:
        return 1.0
    if isinstance(value, float | numbers.Real) and not isinstance(value, bool):
        try:
            return _plain_float(value)
        except OverflowError:  # an int. Each caller refuses infinity in its own words
            return math.inf
    if isinstance(value, str | bytes):
        raise TypeError(f"{name}={value!r} is text; it must hold real numbers. Pass a float.")
    array = float_array(value, name)
    if array.place is None and array.dtype != "float32":
        return converted(array, "float32")
    return array


def check_finite(name: str, value: float | Array) -> None:
    """Refuse a `factor` that is NaN or infinite in float32. One on a device cannot be looked at."""
    if isinstance(value, float):
        if abs(value) <= LARGEST_FLOAT32:
            return
    elif value.place is not None:
        return
    values = np.ravel(value if isinstance(value, float) else value.on_host())
    if not (is_finite := np.abs(values) <= LARGEST_FLOAT32).all():
        raise ValueError(
            f"{name} holds {values[~is_finite][0]}; it must be finite in float32. "
            "Check how it was computed: a tensor of zeros takes a scale of 1."
        )


def add_alpha(arrays: Arrays, given: Any, name: str) -> Scalar:
    alpha = factor(given, name)
    check_finite(name, alpha)
    if isinstance(alpha, Array) and alpha.place is None:
        values = as_array(alpha.on_host(), name)  # a check that held `alpha` itself would make a cycle
        _check_on_each_run(alpha, lambda name: check_finite(name, values))
    return add_factor(arrays, alpha, name)


def add_factor(arrays: Arrays, value: float | Array, name: str) -> Scalar:
    return value if isinstance(value, float) else arrays.add(value, name)


def one_for_each(values: Any, name: str, count: int) -> Sequence[Any]:
    """Check that an argument is a list with an entry for each group."""
    if not isinstance(values, list | tuple):
        raise TypeError(
            f"{name} is a {type(values).__name__}; it must be a list with one entry for each group. "
            "Wrap a single one in [ ], or split a stack with list()."
        )
    if len(values) != count:
        raise ValueError(
            f"{name} has {len(values)} entries, but there are {count} groups. Give one for each."
        )
    return values


def host_sizes(values: Any, name: str, most: int, rises: bool) -> Array:
    """Describe offsets or counts. Those on the host have their values checked, and become int32."""
    array = numbers_of(values, name)
    if array.place is not None:
        check_device_type(name, array, "int32")
    elif not array.dtype.startswith(("int", "uint")) and 0 not in array.shape:
        raise TypeError(f"{name} has dtype {array.dtype}; it must hold integers. Cast it to int32.")
    if len(array.shape) != 1:
        raise ValueError(f"{name} has shape {array.shape}; it must have one axis. Flatten it.")
    if array.place is not None:
        return array
    sizes = array.on_host().view(array.dtype)
    _check_sizes(sizes, name, most, rises)
    narrow = array if array.dtype == "int32" else converted(array, "int32")
    _check_on_each_run(narrow, lambda name: _check_sizes(sizes, name, most, rises))
    return narrow


def _check_on_each_run(array: Array, check: Callable[[str], None]) -> None:
    """A plan sees a host array's current contents, after any conversion that they need."""
    convert = array.refresh

    def refresh(name: str) -> None:
        if convert is not None:
            convert(name)
        check(name)

    array.refresh = refresh


def _check_sizes(sizes: NDArray[Any], name: str, most: int, rises: bool) -> None:
    if len(outside := np.flatnonzero((sizes < 0) | (sizes > most))):
        index = outside[0]
        raise ValueError(
            f"{name}[{index}] is {sizes[index]}; it must be from 0 to {most}, the rows there are."
        )
    if rises and len(falls := np.flatnonzero(sizes[1:] < sizes[:-1])):
        index = falls[0] + 1
        raise ValueError(
            f"{name}[{index}] is {sizes[index]}, below the {sizes[index - 1]} before it; {name} must not "
            "decrease. Pass the running total of the group sizes."
        )
