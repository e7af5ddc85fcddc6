"""The read-only registers that tell a thread where and when it is."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nvfp4_gemm.simulator.machine.lanes import LANE_IDS, WARP_SIZE, Value

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp

_OWN_BIT = np.uint32(1) << LANE_IDS

SPECIAL_REGISTERS: dict[str, Callable[["Warp"], Value]] = {
    "%tid.x": lambda warp: LANE_IDS + warp.index * WARP_SIZE,
    "%ntid.x": lambda warp: warp.launch.shape.threads,
    "%laneid": lambda warp: LANE_IDS,
    "%warpid": lambda warp: warp.index,
    "WARP_SZ": lambda warp: WARP_SIZE,
    "%lanemask_eq": lambda warp: _OWN_BIT,
    "%lanemask_lt": lambda warp: _OWN_BIT - 1,
    "%lanemask_le": lambda warp: _OWN_BIT - 1 | _OWN_BIT,
    "%lanemask_ge": lambda warp: ~(_OWN_BIT - 1),
    "%lanemask_gt": lambda warp: ~(_OWN_BIT - 1 | _OWN_BIT),
    "%ctaid.x": lambda warp: warp.cta.position[0],
    "%ctaid.y": lambda warp: warp.cta.position[1],
    "%ctaid.z": lambda warp: warp.cta.position[2],
    "%nctaid.x": lambda warp: warp.launch.shape.grid[0],
    "%nctaid.y": lambda warp: warp.launch.shape.grid[1],
    "%nctaid.z": lambda warp: warp.launch.shape.grid[2],
    "%clusterid.x": lambda warp: warp.cta.position[0] // warp.launch.shape.cluster,
    "%nclusterid.x": lambda warp: warp.launch.shape.grid[0] // warp.launch.shape.cluster,
    "%cluster_ctarank": lambda warp: warp.cta.rank,
    "%cluster_nctarank": lambda warp: warp.launch.shape.cluster,
    "%smid": lambda warp: warp.cta.sm.index,
    "%nsmid": lambda warp: len(warp.launch.sms),
    "%dynamic_smem_size": lambda warp: warp.launch.shape.shared_bytes,
    "%globaltimer": lambda warp: warp.read_clock(),
    "%globaltimer_lo": lambda warp: warp.read_clock() % 2**32,
    "%globaltimer_hi": lambda warp: warp.read_clock() >> 32,
    "%clock64": lambda warp: warp.read_clock(),
    "%clock": lambda warp: warp.read_clock() % 2**32,
}
SPECIAL_REGISTERS["%cluster_ctaid.x"] = SPECIAL_REGISTERS["%cluster_ctarank"]
SPECIAL_REGISTERS["%cluster_nctaid.x"] = SPECIAL_REGISTERS["%cluster_nctarank"]
# CTAs and clusters have one axis.
for _axis in "yz":
    SPECIAL_REGISTERS[f"%tid.{_axis}"] = SPECIAL_REGISTERS[f"%cluster_ctaid.{_axis}"] = lambda warp: 0
    SPECIAL_REGISTERS[f"%ntid.{_axis}"] = SPECIAL_REGISTERS[f"%cluster_nctaid.{_axis}"] = lambda warp: 1
    SPECIAL_REGISTERS[f"%clusterid.{_axis}"] = SPECIAL_REGISTERS[f"%ctaid.{_axis}"]
    SPECIAL_REGISTERS[f"%nclusterid.{_axis}"] = SPECIAL_REGISTERS[f"%nctaid.{_axis}"]
