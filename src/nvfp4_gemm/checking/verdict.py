"""Compares every byte of a call's outputs with what should be there."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm import reference
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.placement import POISON, Placed, poisoned
from nvfp4_gemm.checking.products import Product
from nvfp4_gemm.runtime.device import Device

# Their tensor cores add fewer products at a time than later ones, and keep one bit less of each.
_AMPERE_AND_ADA = ("sm_80", "sm_86", "sm_89")


class MismatchError(RuntimeError):
    """A kernel gave a wrong result, or wrote where it should not."""


def verify(call: PlacedCall) -> None:
    """Raise `MismatchError` unless the results are right and everything around them is still poison."""
    memories = [output.read_memory() for output in call.outputs]
    for group, (product, (output, rows)) in enumerate(zip(call.products, call.regions, strict=True)):
        result = call.outputs[output].elements(memories[output])[rows]
        if fault := _fault(call, product, result):
            raise MismatchError(f"group {group}, whose (M, N, K) is {call.case.shapes[group]}, has {fault}")
        result[...] = poisoned((), result.dtype)
    for index, (output_array, memory) in enumerate(zip(call.outputs, memories, strict=True)):
        refuse_strays(output_array, memory, f"output {index}")


def refuse_strays(output: Placed, memory: NDArray[np.uint8], name: str) -> None:
    """`memory` is the output's whole allocation, with poison put back where results belong."""
    if len(strays := np.flatnonzero(memory != POISON)):
        raise MismatchError(
            f"{len(strays)} bytes were written outside the results, the first at byte "
            f"{strays[0] - output.start} of {name}, which has shape {output.array.shape} and "
            f"strides {output.array.strides}"
        )


def tensor_core_of(device: Device) -> dict[str, Any]:
    """Return the keywords that describe it to the reference."""
    return {"step": 8, "kept_bits": 24} if device.facts.architecture in _AMPERE_AND_ADA else {}


def _fault(call: PlacedCall, product: Product, result: NDArray[Any]) -> str | None:
    if result.size == 0:
        return None
    if call.case.values == "full range":
        bound = product.error_bound(**tensor_core_of(call.device))
        expected = product.truth()
        is_right = reference.within_bound(result, expected, bound)
    else:
        expected = product.exact_result
        is_right = _bits(result) == _bits(expected)
        if call.case.has_nan_scales or call.case.has_special_rows:
            with np.errstate(invalid="ignore"):
                is_right |= np.isnan(result) & np.isnan(expected)
    return fault_in(result, expected, is_right)


def fault_in(result: NDArray[Any], expected: NDArray[Any], is_right: NDArray[np.bool_]) -> str | None:
    """Describe the elements of a matrix that are wrong or still poison, if there are any."""
    is_unwritten = _bits(result) == _bits(poisoned((), result.dtype))
    is_wrong = is_unwritten | ~is_right
    if not is_wrong.any():
        return None
    tokens, rows = np.nonzero(is_wrong)
    first = tokens[0], rows[0]
    span = ", ".join(f"{axis.min()}:{axis.max() + 1}" for axis in (tokens, rows))
    return (
        f"{len(tokens)} wrong elements in [{span}], "
        f"{np.count_nonzero(is_unwritten)} of them never written; [{first[0]}, {first[1]}] is "
        f"{float(result[first])} and should be {float(expected[first])}"
    )


def _bits(values: NDArray[Any]) -> NDArray[Any]:
    return values.view(f"u{values.itemsize}")
