"""The fastest configurations that a search found for Humming 0.1.21 on an H100, with float16 activations."""

from typing import Any

ARCHITECTURE = "sm_90a"


def _wgmma(
    block: tuple[int, int, int], warp_rows: int, raster: int, splits_wait: bool = True, reuse: str = "none"
) -> dict[str, Any]:
    return {
        "mma_type": "wgmma",
        "block_shape": block,
        "warp_shape": (block[0], warp_rows, 64),
        "num_stages": 4,
        "num_ctas_per_sm": 1,
        "use_warp_spec": True,
        "use_tma": True,
        "use_stream_k": False,
        "wgmma_split_issue_wait": splits_wait,
        "producer_stage_unroll": 1,
        "raster_group_m": raster,
        "smem_reuse_mode": reuse,
    }


def _mma(block: tuple[int, int, int], warp_k: int, ctas_per_sm: int) -> dict[str, Any]:
    return {
        "mma_type": "mma",
        "block_shape": block,
        "warp_shape": (block[0], 64, warp_k),
        "num_stages": 4,
        "num_ctas_per_sm": ctas_per_sm,
        "use_warp_spec": False,
        "use_tma": False,
        "use_stream_k": False,
        "smem_reuse_mode": "all_stages",
    }


TUNED = {
    "A": _wgmma((80, 512, 64), warp_rows=64, raster=4, splits_wait=False),
    "B": _wgmma((168, 256, 64), warp_rows=32, raster=16),
    "C": _wgmma((112, 128, 128), warp_rows=32, raster=4, reuse="all_stages"),
    "D": _wgmma((128, 128, 64), warp_rows=32, raster=16),
    "decode": _mma((8, 128, 64), warp_k=32, ctas_per_sm=4),
    "small": _mma((8, 256, 64), warp_k=64, ctas_per_sm=3),
    "prefill": _wgmma((176, 256, 64), warp_rows=32, raster=4),
}
