"""Random matrices of any size, for the price of one small draw.

A matrix goes round a pattern of random NVFP4 blocks. Its decoded values, which are exact in both 16-bit
types, go round the decoded pattern, so every contender multiplies the same numbers.
"""

import functools

import cupy
import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm import reference
from nvfp4_gemm.benchmark.memory import repeated
from nvfp4_gemm.formats import BLOCK_VALUES
from nvfp4_gemm.runtime.arrays import numpy_dtype

# A prime, so that equal rows are this many rows apart whatever K is.
_BLOCKS = 262139
# 0.25 to 1.875, with every mantissa. Sums then stay far inside float16's range.
_SCALE_BYTES = (0x28, 0x40)


class ValuePattern:
    def __init__(self, values: NDArray[np.float64]) -> None:
        self._values = values
        self._on_gpu = functools.cache(lambda dtype: cupy.asarray(values.astype(numpy_dtype(dtype))))

    def rows(self, indices: NDArray[np.intp], k: int) -> NDArray[np.float64]:
        """Return the values of some rows of a matrix, or of a stack whose rows are counted through."""
        return self._values.take(_blocks_of(indices, k), axis=0).reshape(len(indices), k)

    def decoded(self, dtype: str, *shape: int) -> cupy.ndarray:
        """Return a new float16 or bfloat16 array on the GPU."""
        return repeated(self._on_gpu(dtype), shape)


class Pattern(ValuePattern):
    def __init__(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        self.data = random.integers(0, 256, (_BLOCKS, BLOCK_VALUES // 2), np.uint8)
        self.scales = random.integers(*_SCALE_BYTES, (_BLOCKS, 1), np.uint8)
        super().__init__(reference.decode(self.data, self.scales))

    def packed_rows(self, indices: NDArray[np.intp], k: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Return the data and the row-layout scales of some rows."""
        blocks = _blocks_of(indices, k)
        return self.data.take(blocks, axis=0).reshape(*indices.shape, k // 2), self.scales.take(blocks)

    def packed(self, *shape: int) -> tuple[cupy.ndarray, cupy.ndarray]:
        """Return new data and row-layout scales on the GPU, for a shape in values."""
        *leading, k = shape
        data, scales = self._packed_on_gpu
        return repeated(data, (*leading, k // 2)), repeated(scales, (*leading, k // BLOCK_VALUES))

    @functools.cached_property
    def _packed_on_gpu(self) -> tuple[cupy.ndarray, cupy.ndarray]:
        return cupy.asarray(self.data), cupy.asarray(self.scales)


def _blocks_of(rows: NDArray[np.intp], k: int) -> NDArray[np.intp]:
    row_blocks = k // BLOCK_VALUES
    return (rows[..., None] * row_blocks + np.arange(row_blocks)) % _BLOCKS


@functools.cache
def activation_pattern() -> Pattern:
    return Pattern(seed=1)


@functools.cache
def weight_pattern() -> Pattern:
    return Pattern(seed=2)


@functools.cache
def hidden_pattern(dtype: str) -> ValuePattern:
    """Values like those between a layer's GEMMs. Using every bit, they draw more power and so take longer."""
    gate, up = np.random.default_rng(6).standard_normal((2, _BLOCKS, BLOCK_VALUES))
    return ValuePattern((gate / (1 + np.exp(-gate)) * up).astype(numpy_dtype(dtype)).astype(np.float64))
