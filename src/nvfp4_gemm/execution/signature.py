"""Tells from a call's raw arguments, in a few microseconds, whether it is like an earlier call.

The arguments' layouts decide the whole launch plan, and every check but the one for overlap. So a call with
a known signature needs only its addresses. No array's contents are remembered.
"""

import functools
import math
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from nvfp4_gemm.planning.buckets import bucket_of
from nvfp4_gemm.planning.views import ALIGNMENT
from nvfp4_gemm.runtime.arrays import Array, Shape, row_spacing
from nvfp4_gemm.runtime.device import OTHER_LIBRARY, Device

_TORCH, _CUPY, _ARRAY, _FIXED, _VALUE, _OTHER, _COMPOUND, _LIST = range(1, 9)  # `_describe` uses this order
_VALUE_TYPES = (int, float, str, type, np.dtype, Device)
_kinds: dict[type, int] = {}


class Signature(NamedTuple):
    key: tuple[object, ...]  # the layouts, with only the bucket of `tokens`
    bases: list[int]  # zero, and then each array's address, rounded down as a slot's base is
    owners: list[object]  # the arrays that other libraries allocated
    tokens: int
    by_token: Collection[int]  # the positions in `bases` of the arrays that have a row for each token


class Compound:
    """An argument that is made of a caller's arrays, such as an NVFP4 tensor."""

    __slots__ = ()

    def _parts(self) -> tuple[Sequence[object], int]:
        """Return all that a call depends on, and how many of the first parts have as many rows as it has."""
        raise NotImplementedError


class Fixed:
    """An argument whose memory is our own and never moves, so that it is described only once."""

    _key: str | None = None  # a string, because that remembers its hash
    _bases: Sequence[int] = ()

    def _fix(self, *parts: object) -> None:
        """A simulator is known by its address, which no other takes while a cached plan refers to it."""
        if (signature := signature_of(type(self), parts, 0)) is not None:
            self._key, self._bases = repr(signature.key), signature.bases[1:]


def signature_of(operation: object, arguments: Sequence[Any], token_arguments: int) -> Signature | None:
    """Describe a call whose first `token_arguments` arguments have a row for each token.

    Return None if it must be read in full each time, as one with a NumPy or JAX array must.
    """
    key: list[object] = [operation]
    bases = [0]
    owners: list[object] = []
    # The arrays' row counts, or their leading axes if they are not matrices. At 0 is what all must have.
    rows: dict[int, int | Shape] = {}
    if not _describe(arguments, token_arguments, key, bases, owners, rows):
        return None
    leading = rows.pop(0, 0)
    tokens = math.prod(leading) if isinstance(leading, tuple) else leading
    key.append(bucket_of(tokens))
    return tuple.__new__(Signature, (tuple(key), bases, owners, tokens, rows))  # twice as fast as Signature()


def _describe(
    values: Sequence[Any],
    by_token: int,
    key: list[object],
    bases: list[int],
    owners: list[object],
    rows: dict[int, int | Shape],
) -> bool:
    """Add to a signature's parts. This is every call's hot loop, so it reads each kind of array itself."""
    for value in values:
        by_token -= 1
        if value is None:
            key.append(None)
            continue
        kind = _kinds.get(type(value)) or _kind_of(value)
        if kind < _FIXED:
            if kind == _TORCH:
                try:
                    address, shape, strides = value.data_ptr(), value.shape, value.stride()
                except RuntimeError:  # a sparse tensor has neither an address nor strides
                    return False
                place, more = value.get_device(), value.is_cuda and not value.is_neg()
            elif kind == _CUPY:
                data, shape, strides = value.data, value.shape, value.strides
                address, place, more = data.ptr, data.device_id, None
            else:
                address, shape, strides = value.address, value.shape, value.strides
                place, more = value.place, value.library
                if place is None or more == OTHER_LIBRARY:
                    return False
            if by_token >= 0:
                if len(shape) == 2:
                    leading, shape = shape[0], shape[1]
                elif joined := _joined_rows(shape, strides):
                    leading, shape, strides = joined
                else:
                    return False
                rows[len(bases)] = leading
                if leading != rows.setdefault(0, leading):
                    return False
            offset = address % ALIGNMENT
            key += kind, value.dtype, shape, strides, place, more, offset
            bases.append(address - offset)
            owners.append(value)
        elif kind == _VALUE:
            key += type(value), value  # True equals 1, but only one of them is a valid size
        elif kind == _FIXED and value._key:
            key.append(value._key)
            bases += value._bases
        elif kind >= _COMPOUND:
            parts, by_row = value._parts() if kind == _COMPOUND else (value, len(value))
            key += kind, by_row
            if not _describe(parts, by_row if by_token >= 0 else 0, key, bases, owners, rows):
                return False
        else:
            return False
    return True


@functools.lru_cache(maxsize=1024)
def _joined_rows(shape: Shape, strides: Shape) -> tuple[Shape, Shape, tuple[int | None, int]] | None:
    """Return the leading axes of `[..., K]`, and its shape and strides without them.

    Only `linear` takes leading axes. The rank stays in the shape, so that no other call finds a plan.
    """
    if not shape or (spacing := row_spacing(shape, strides)) is None:
        return None
    return tuple(shape[:-1]), (len(shape), shape[-1]), (spacing[1], strides[-1])


def _kind_of(value: object) -> int:
    kinds: dict[Any, int] = {
        _VALUE_TYPES: _VALUE,
        cupy.ndarray: _CUPY,
        Array: _ARRAY,
        Fixed: _FIXED,
        Compound: _COMPOUND,
        (list, tuple): _LIST,
    }
    if (torch := sys.modules.get("torch")) and hasattr(torch, "Tensor"):  # it may be half imported
        kinds |= {torch.Tensor: _TORCH, (torch.dtype, torch.device): _VALUE}
    kind = next((kind for types, kind in kinds.items() if isinstance(value, types)), _OTHER)
    return _kinds.setdefault(type(value), kind)
