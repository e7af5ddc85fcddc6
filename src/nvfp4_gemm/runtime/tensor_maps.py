"""TMA descriptors, encoded by the driver."""

import ctypes
import functools
import re
from typing import Any

from cuda.bindings import driver

from nvfp4_gemm.runtime.device import TENSOR_MAP_BYTES, TensorMapSpec
from nvfp4_gemm.runtime.driver import CudaError, checked, gpu_count

# Drivers can mark a tensor as having at least 128 KiB behind it when it has less, in bit 85 of its map.
# Blackwell then faults now and then. Which drivers do it is unclear, so the bit is mended on all of them.
_LARGE_TENSOR_BYTES = 128 * 1024
_LARGE_TENSOR_BYTE, _LARGE_TENSOR_BIT = divmod(85, 8)
_BLACKWELL_MAJOR_VERSIONS = (10, 11, 12)


def encode_tensor_map(spec: TensorMapSpec) -> bytes:
    element_type, layout = _arguments(spec[0], spec[2:])
    status, tensor_map = driver.cuTensorMapEncodeTiled(element_type, len(spec.box), spec.address, *layout)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"encode {spec}", status)
    encoded = ctypes.string_at(tensor_map.getPtr(), TENSOR_MAP_BYTES)
    return mended_for_blackwell(encoded, spec) if _is_on_blackwell() else encoded


def mended_for_blackwell(encoded: bytes, spec: TensorMapSpec) -> bytes:
    """Return a map that does not claim its tensor to be large unless it is."""
    outer = zip(spec.dimensions[1:], spec.byte_strides, strict=True)
    span = spec.dimensions[0] * _element_bits(spec.element_type) // 8
    if span + sum((size - 1) * stride for size, stride in outer) >= _LARGE_TENSOR_BYTES:
        return encoded
    mended = bytearray(encoded)
    mended[_LARGE_TENSOR_BYTE] &= ~(1 << _LARGE_TENSOR_BIT)
    return bytes(mended)


@functools.cache
def _element_bits(element_type: str) -> int:
    """The width is the last number in names like "UINT8" and "16U4_ALIGN8B", ahead of any suffix."""
    return int(re.findall(r"\d+", element_type.split("_")[0])[-1])


def _is_on_blackwell() -> bool:
    gpus = _blackwell_gpus()
    return bool(gpus) and int(checked(driver.cuCtxGetDevice(), "find the current GPU")) in gpus


@functools.cache
def _blackwell_gpus() -> frozenset[int]:
    major = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    handles = [checked(driver.cuDeviceGet(gpu), f"open GPU {gpu}") for gpu in range(gpu_count())]
    return frozenset(
        int(handle)
        for handle in handles
        if checked(driver.cuDeviceGetAttribute(major, handle), "identify a GPU") in _BLACKWELL_MAJOR_VERSIONS
    )


# Wrapping the numbers costs more than encoding them, and only the address changes from call to call.
@functools.lru_cache(maxsize=4096)
def _arguments(element_type: str, layout: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    dimensions, byte_strides, box, swizzle_bytes, l2_promotion_bytes = layout

    def by_size(choices: Any, prefix: str, size: int) -> Any:
        return getattr(choices, f"{prefix}{size}B" if size else f"{prefix.removesuffix('L2_')}NONE")

    return getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element_type}"), (
        [driver.cuuint64_t(size) for size in dimensions],
        [driver.cuuint64_t(stride) for stride in byte_strides or (0,)],  # the binding refuses an empty list
        [driver.cuuint32_t(size) for size in box],
        [driver.cuuint32_t(1)] * len(box),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        by_size(driver.CUtensorMapSwizzle, "CU_TENSOR_MAP_SWIZZLE_", swizzle_bytes),
        by_size(driver.CUtensorMapL2promotion, "CU_TENSOR_MAP_L2_PROMOTION_L2_", l2_promotion_bytes),
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
