"""The fragment layout of prepared weights, read back on the host. kernels/formats.cuh describes it."""

import numpy as np
from numpy.typing import NDArray

_PIECE_ROWS = 128
_PIECE_K = 64
_DATA_BYTES = _PIECE_ROWS * _PIECE_K // 2
_SCALE_BYTES = _PIECE_ROWS * _PIECE_K // 16


def from_fragments(
    fragments: NDArray[np.uint8], shape: tuple[int, ...]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the packed data and the row-layout scales of `[..., rows, K]`."""
    *leading, rows, k = shape
    panels, slabs = -(-rows // _PIECE_ROWS), -(-k // _PIECE_K)
    bands = int(np.prod(leading, dtype=np.int64)) * panels
    pieces = fragments.reshape(bands, slabs, _DATA_BYTES + _SCALE_BYTES)

    # Axes: band, slab, warp, row of eight, lane of four, step of 16 k, parity of k, half of the 16 rows.
    mixed = pieces[..., :_DATA_BYTES].reshape(bands, slabs, 8, 8, 4, 4, 2, 2)[..., ::-1]
    codes = np.stack([(mixed >> 4 & 8) | (mixed >> 1 & 7), (mixed << 3 & 8) | (mixed >> 4 & 7)], axis=-1)
    packed = codes[..., 0, :, :] | codes[..., 1, :, :] << 4
    data = packed.transpose(0, 2, 6, 3, 1, 5, 7, 4)
    scales = pieces[..., _DATA_BYTES:].reshape(bands, slabs, 8, 8, 2, 4).transpose(0, 2, 4, 3, 1, 5)

    def cropped(padded: NDArray[np.uint8], values_each: int) -> NDArray[np.uint8]:
        whole = padded.reshape(*leading, panels * _PIECE_ROWS, slabs * _PIECE_K // values_each)
        return np.ascontiguousarray(whole[..., :rows, : k // values_each])

    return cropped(data, 2), cropped(scales, 16)
