"""TMA descriptors, encoded by the driver."""

import ctypes
import functools
from typing import Any

from cuda.bindings import driver

from nvfp4_gemm.runtime.device import TENSOR_MAP_BYTES, TensorMapSpec
from nvfp4_gemm.runtime.driver import CudaError


def encode_tensor_map(spec: TensorMapSpec) -> bytes:
    element_type, layout = _arguments(spec[0], spec[2:])
    status, tensor_map = driver.cuTensorMapEncodeTiled(element_type, len(spec.box), spec.address, *layout)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"encode {spec}", status)
    return ctypes.string_at(tensor_map.getPtr(), TENSOR_MAP_BYTES)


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
