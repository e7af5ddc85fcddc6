"""One module for each family of PTX instructions. Importing a module registers its translators."""

from nvfp4_gemm.simulator.instructions import (  # noqa: F401
    async_copy,
    atomics,
    barriers,
    bits,
    bulk_copy,
    collectives,
    comparison,
    control,
    conversion,
    fences,
    floating,
    integer,
    load_store,
    mbarriers,
    moves,
    tcgen05_allocation,
    tcgen05_mma,
    tcgen05_transfer,
    warp_matrix,
    wgmma,
)
