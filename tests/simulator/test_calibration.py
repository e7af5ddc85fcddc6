"""NVFP4 kernels whose PTX others wrote, or Triton generated, give the right product."""

import json
import os
import subprocess
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from simulator.calibration import random_group, run_generated, run_per_tile, run_persistent
from simulator.harness import SEEDS, failed_checks

from nvfp4_gemm.simulator import Simulator

HAND_WRITTEN = {"persistent.ptx": run_persistent, "per_tile.ptx": run_per_tile}
# The script in kernels/ that compiles each, its CTAs, and its MMA's N. Above 128, B's scales are two atoms.
GENERATED = {
    "triton-128": ("triton_gemm.py", 1, 128),
    "triton-256": ("triton_gemm.py", 1, 256),
    "gluon-128": ("gluon_pair_gemm.py", 2, 128),
    "gluon-256": ("gluon_pair_gemm.py", 2, 256),
}
_ALL_TAKE = {"proxy-fence", "tcgen05-fence-before", "tcgen05-fence-after"}
_HAND_WRITTEN_TAKE = _ALL_TAKE | {"tensormap-fence", "tensor-memory-base", "mma-then-copy"}
LIBERTIES = {
    "persistent.ptx": _HAND_WRITTEN_TAKE | {"mbarrier-init-fence"},
    "per_tile.ptx": _HAND_WRITTEN_TAKE | {"mbarrier-parity"},
    **dict.fromkeys(("triton-128", "triton-256"), _ALL_TAKE | {"mbarrier-init-fence", "mma-then-copy"}),
    **dict.fromkeys(("gluon-128", "gluon-256"), _ALL_TAKE | {"cluster-address"}),
}
# Partial tiles, more tiles than SMs, and more steps of K than any of the kernels has stages.
GROUPS = [random_group(96, 128, 256), random_group(200, 256, 1536), random_group(256, 384, 512)]
SM_COUNT = 4


def stored(name):
    folder = os.environ.get("NVFP4_GEMM_CALIBRATION_DIR")
    if not folder:
        pytest.skip("NVFP4_GEMM_CALIBRATION_DIR does not name the folder of third-party kernels")
    return partial(HAND_WRITTEN[name], ptx=Path(folder, name).read_text())


def compiled(script, cluster, width):
    python = os.environ.get("NVFP4_GEMM_TRITON_PYTHON")
    if not python:
        pytest.skip(
            "NVFP4_GEMM_TRITON_PYTHON does not name a Python with triton==3.9.0: see docs/simulator.md"
        )
    command = [python, Path(__file__).parent / "kernels" / script, str(width)]
    with TemporaryDirectory() as scratch:
        output = subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": scratch}, timeout=300)
    ptx, shared_bytes = json.loads(output)
    return partial(run_generated, ptx=ptx, cluster=cluster, width=width, shared_bytes=shared_bytes)


@cache
def runner(name):
    return partial(stored(name) if name in HAND_WRITTEN else compiled(*GENERATED[name]), groups=GROUPS)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", LIBERTIES)
def test_gives_the_exact_product(name, seed):
    device = Simulator(seed=seed, sm_count=SM_COUNT, waive=LIBERTIES[name])
    for result, group in zip(runner(name)(device), GROUPS, strict=True):
        np.testing.assert_array_equal(result, group.product())
    if name in GENERATED:
        counts, width = device.launches[0], GENERATED[name][-1]
        assert counts.total("mma_volume") == counts.total("mmas") * 128 * width * 64 > 0


@pytest.mark.parametrize(
    ("name", "check"), [(name, c) for name in LIBERTIES for c in sorted(LIBERTIES[name])]
)
def test_each_waiver_is_needed(name, check):
    assert check in failed_checks(runner(name), sm_count=SM_COUNT, waive=LIBERTIES[name] - {check})
