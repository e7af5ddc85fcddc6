"""The builds of the Hopper GEMM. Each is known by whether weights are prepared, and by its activations."""

from nvfp4_gemm.compiler.variant import TABLE_BYTES, Variant

_SM_SHARED_BYTES = 227 * 1024
_PASS_SHARED_BYTES = 5632  # with the 1 KiB that the driver reserves for a CTA
_NVFP4_TABLE_BYTES = TABLE_BYTES + 12 * 128  # the wide build's has twelve more tensor maps
_HALF_TYPES = ("float16", "bfloat16")
_EXACT_TYPES = ("nvfp4", *_HALF_TYPES)


def _build(
    name: str,
    folder: str,
    key: tuple[bool, str],
    shared_bytes: int,
    runs_beside_gemm: bool = False,
    **sizes: int,
) -> Variant:
    is_prepared, activation_type = key
    defines = {
        "PREPARED": int(is_prepared),
        **{each.upper(): int(activation_type == each) for each in ("nvfp4", "bfloat16", "fp8")},
        "SHARED_BYTES": shared_bytes,
        "TABLE_BYTES": TABLE_BYTES,
    }
    return Variant(
        f"hopper_{name}_{activation_type}",
        f"{folder}/gemm.cu",
        f"{folder.replace('/', '_')}_gemm",
        ("sm_90a",),
        tuple((defines | sizes).items()),
        shared_bytes,
        runs_beside_gemm=runs_beside_gemm,
    )


_PREPARED = [(True, each) for each in _EXACT_TYPES]
_FP8 = True, "fp8"

WIDE = {
    key: _build(
        "prepared" if key[0] else "raw",
        "hopper",
        key,
        _SM_SHARED_BYTES - (_PASS_SHARED_BYTES if key == _FP8 else 0),
        CTAS=2,
        THREADS=384,
        MATH_WARPS=8,
        BLOCK_M_STEP=16,
        MIN_BLOCK_M=32,
        MAX_BLOCK_M=256,
        BOX_TOKENS=16,
        TABLE_BYTES=_NVFP4_TABLE_BYTES if key[1] == "nvfp4" else TABLE_BYTES,
        DEQUANT_UNIT_TOKENS=8,
        PREFETCHED_K_TILES=4,
    )
    for key in (*_PREPARED, _FP8, *((False, each) for each in _EXACT_TYPES))
}

MEDIUM = {
    key: _build(
        "medium",
        "hopper/medium",
        key,
        _SM_SHARED_BYTES,
        THREADS=640,
        BLOCK_N=256,
        MAX_BLOCK_M=96,  # more would not fit in 96 registers
        TILE_COST=128 if key == _FP8 else 64,
    )
    for key in (*_PREPARED, _FP8)
}

# It needs `SHARED_BYTES`, but some launches ask for more, to keep each SM to one CTA.
NARROW = {
    key: _build(
        "narrow" if key[0] else "narrow_raw",
        "hopper/narrow",
        key,
        120 * 1024,
        THREADS=384,
        MAX_BLOCK_M=16,
        SHARED_BYTES=113 * 1024,
    )
    for key in (*_PREPARED, (False, "nvfp4"))
}

RELAY = {
    key: _build(
        "relay", "hopper/relay", key, _SM_SHARED_BYTES, THREADS=384, BLOCK_M=16, BLOCK_N=64, K_TILES=8
    )
    for key in _PREPARED
}

# These are known by whether they are a layer's second GEMM, which adds up each token's results.
# The first takes over half of an SM's shared memory, and one CTA of the second fits in the rest.
_PAIR_STAGES, _PAIR_STAGE_BYTES = 8, 704
PAIRS = {
    (sums, activation_type): _build(
        "pairs_down" if sums else "pairs_up",
        "hopper/pairs",
        (True, activation_type),
        (96 if sums else 116) * 1024,
        runs_beside_gemm=True,
        SUMS=int(sums),
        MAX_THREADS=256 if sums else 512,
        MAX_TOP_K=32,
        STAGES=_PAIR_STAGES,
        WARP_BYTES=_PAIR_STAGES * _PAIR_STAGE_BYTES,
    )
    for sums in (False, True)
    for activation_type in _HALF_TYPES
}


# By whether it must fit in the registers that the wide build leaves. If not, it reads a row only once.
QUANTIZE_ROWS = {
    is_early: Variant(
        name,
        "hopper/fp8/quantize_rows.cu",
        "fp8_quantize_rows",
        ("sm_90a",),
        tuple(({"THREADS": 128, "NVFP4": 0, "TABLE_BYTES": TABLE_BYTES} | sizes).items()),
        runs_beside_gemm=True,
    )
    for is_early, name, sizes in (
        (False, "fp8_quantize_rows", {"WORDS": 4, "REGISTERS": 72}),
        (True, "fp8_quantize_few_rows", {"WORDS": 1, "REGISTERS": 32}),
    )
}
