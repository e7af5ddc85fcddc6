"""Fills the kernel cache: once for all the other parts, and from many processes at the same time."""

import re
from concurrent.futures import ThreadPoolExecutor

from stress.processes import open_device

from nvfp4_gemm.checking import MismatchError, Way, run_case
from nvfp4_gemm.checking.table import PROOF
from nvfp4_gemm.compiler import cache_folder, load_binary, nvrtc_version
from nvfp4_gemm.compiler.cache import read_cached_ptx
from nvfp4_gemm.compiler.unit import read_unit
from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.kernels.builds import VARIANTS
from nvfp4_gemm.kernels.dispatch import KERNELS, runnable_kernels
from nvfp4_gemm.planning.problem import Form


def builds_for(architecture: str, entry_pattern: str = "") -> list[Variant]:
    """They include those of a kernel that the tests have registered."""
    known = dict.fromkeys(
        [*VARIANTS, *(variant for kernel in KERNELS.values() for variant in kernel.variants)]
    )
    builds = (variant for variant in known if architecture in variant.architectures)
    return [variant for variant in builds if re.search(entry_pattern, variant.entry)]


def fill_cache(architecture: str) -> None:
    """Otherwise every process would compile every kernel."""
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda variant: load_binary(variant, architecture), builds_for(architecture)))


def check_on_an_empty_cache(simulate: str | None) -> None:
    """Several processes run this at once, with one new folder for their cache."""
    device = open_device(simulate)
    architecture = device.facts.architecture
    run_case(PROOF, Way(Form.LISTED, is_prepared=False), runnable_kernels(device.facts)[0], device)
    entries = [path.name for path in cache_folder().glob("*.kernel")]
    units = [read_unit(variant, architecture) for variant in builds_for(architecture)]
    sound = [unit for unit in units if read_cached_ptx(unit, nvrtc_version())]
    if not 0 < len(entries) == len(sound):
        raise MismatchError(f"the cache holds {entries}, of which {len(sound)} can be read")
