"""Small operands whose products are exact, for the tests of the GEMM's interface."""

import numpy as np

import nvfp4_gemm as nv
from nvfp4_gemm import reference
from nvfp4_gemm.checking import edge_cases
from nvfp4_gemm.checking.placement import poisoned

ONES, TWOS = 0x22, 0x44  # two E2M1 values
SCALE_ONE, SCALE_TWO = 0x38, 0x40


def filled(*shape, codes=ONES, scale=SCALE_ONE, global_scale=None):
    """With the defaults, the product of two of these is K."""
    *leading, k = shape
    data, scales = np.full((*leading, k // 2), codes, np.uint8), np.full((*leading, k // 16), scale, np.uint8)
    return nv.NVFP4Tensor(data, scales, global_scale, scale_layout="rows")


def random_tensor(*shape, seed=0, global_scale=None):
    random = np.random.default_rng([seed, *shape])
    *leading, k = shape
    data = random.integers(256, size=(*leading, k // 2), dtype=np.uint8)
    scales = random.choice(np.uint8([SCALE_ONE, SCALE_TWO]), (*leading, k // 16))
    return nv.NVFP4Tensor(data, scales, global_scale, scale_layout="rows")


def moved(tensor, move):
    """Apply a function to a tensor's data and scales."""
    return nv.NVFP4Tensor(
        move(tensor.data), move(tensor.scales), tensor.global_scale, scale_layout=tensor.scale_layout
    )


def decoded(operand):
    if not isinstance(operand, nv.NVFP4Tensor):
        return operand.astype(np.float64)
    scale = np.asarray(1.0 if operand.global_scale is None else operand.global_scale, np.float64)
    return reference.decode(operand.data, operand.scales) * scale[..., None, None]


def product(a, b, dtype="float16"):
    return reference.round_to(reference.gemm(decoded(a), decoded(b)), dtype)


def routed_product(a, b, offsets):
    """Rows of no expert are NaN."""
    rows, experts = decoded(a), decoded(b)
    result = nans(len(rows), b.shape[1])
    for weights, start, end in zip(experts, offsets, offsets[1:], strict=False):
        result[start:end] = reference.round_to(reference.gemm(rows[start:end], weights), "float16")
    return result


def nans(*shape, dtype="float16"):
    return poisoned(shape, np.dtype(dtype)).copy()


def assert_equal(found, expected):
    """NaN equals NaN, and the shapes and types must agree."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(found.astype(np.float32), expected.astype(np.float32))


def edge_case(name, device):
    (case,) = (case for case in edge_cases(device.facts) if case.name == name)
    return case
