"""Where the rows of a tile are in shared memory: swizzles and matrix descriptors."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nvfp4_gemm.simulator.errors import SimulationError, unsupported
from nvfp4_gemm.simulator.machine.history import Footprint
from nvfp4_gemm.simulator.machine.lanes import Array

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp

CHUNK_BYTES = 16
_ROWS_PER_GROUP = 8
_ADDRESS_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32
_BASE_OFFSET_FIELD = 7 << 49


class Tile(NamedTuple):
    chunks: Array  # indices of 16-byte chunks of shared memory, in the tile's own order
    footprint: Footprint


def _swizzled(addresses: Array, swizzle_bytes: int) -> Array:
    """Address bits 7 and up are XORed into bits 4 and up: one, two or three of them."""
    return addresses ^ (addresses >> 7 & max(swizzle_bytes // CHUNK_BYTES - 1, 0)) << 4


def _tile(warp: "Warp", addresses: Array, is_write: bool) -> Tile:
    warp.cta.shared.require_inside(int(addresses.min()), int(addresses.max()) + CHUNK_BYTES)
    footprint = warp.launch.shared_footprints.of_pieces(addresses.ravel(), CHUNK_BYTES, is_write)
    return Tile(addresses // CHUNK_BYTES, footprint)


def box_tile(warp: "Warp", offset: int, nbytes: int, swizzle_bytes: int, is_write: bool) -> Tile:
    """Return the shared-memory side of a bulk copy."""
    key = "box", offset, nbytes, swizzle_bytes, is_write
    if key not in warp.launch.layouts:
        warp.cta.shared.require_inside(offset, offset + nbytes)
        if swizzle_bytes and offset % (swizzle_bytes * _ROWS_PER_GROUP):
            warp.report("swizzle-alignment", f"a box with a {swizzle_bytes}-byte swizzle starts at {offset}")
        addresses = _swizzled(np.arange(offset, offset + nbytes, CHUNK_BYTES), swizzle_bytes)
        warp.launch.layouts[key] = _tile(warp, addresses, is_write)
    return warp.launch.layouts[key]


def _wgmma_swizzle(descriptor: int) -> int:
    if descriptor & ~(_ADDRESS_FIELDS | _BASE_OFFSET_FIELD | 3 << 62):
        raise SimulationError(
            "invalid-operand", f"the matrix descriptor {descriptor:#018x} sets reserved bits"
        )
    return (0, 128, 64, 32)[descriptor >> 62]


def _tcgen05_swizzle(descriptor: int) -> int:
    mode = descriptor >> 61
    if descriptor & ~(_ADDRESS_FIELDS | _BASE_OFFSET_FIELD | 1 << 52 | 7 << 61) != 1 << 46 or mode in (
        3,
        5,
        7,
    ):
        raise SimulationError(
            "invalid-operand",
            f"the matrix descriptor {descriptor:#018x} needs 1 in bits 46-48, "
            "a legal swizzle and no reserved bit",
        )
    if mode == 1 or descriptor >> 52 & 1:
        raise unsupported("32-byte swizzle atoms or an absolute leading offset in a matrix descriptor")
    return (0, 128, 64, 32)[mode // 2]


def operand_tile(warp: "Warp", descriptor: int, rows: int, row_bytes: int, is_tcgen05: bool) -> Tile:
    """Return a K-major operand, with `chunks` indexed by row and then by chunk."""
    key = "operand", descriptor, rows, row_bytes, is_tcgen05
    if key in warp.launch.layouts:
        return warp.launch.layouts[key]
    swizzle_bytes = _tcgen05_swizzle(descriptor) if is_tcgen05 else _wgmma_swizzle(descriptor)
    if swizzle_bytes and descriptor & _BASE_OFFSET_FIELD:
        raise unsupported("a swizzled operand with a base offset")
    start, leading_offset, group_offset = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    row, chunk = np.ogrid[:rows, : row_bytes // CHUNK_BYTES]
    addresses = start + row // _ROWS_PER_GROUP * group_offset
    if swizzle_bytes:
        period = swizzle_bytes * _ROWS_PER_GROUP
        if start % period + row_bytes > swizzle_bytes or (rows > _ROWS_PER_GROUP and group_offset % period):
            warp.report(
                "swizzle-alignment",
                f"an operand with a {swizzle_bytes}-byte swizzle starts at {start}, "
                f"with groups {group_offset} apart",
            )
        addresses = addresses + row % _ROWS_PER_GROUP * swizzle_bytes + chunk * CHUNK_BYTES
    else:
        addresses = addresses + row % _ROWS_PER_GROUP * CHUNK_BYTES + chunk * leading_offset
    tile = warp.launch.layouts[key] = _tile(warp, _swizzled(addresses, swizzle_bytes), is_write=False)
    return tile
