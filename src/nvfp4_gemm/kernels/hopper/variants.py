"""The builds of the Hopper GEMM. Each is known by whether its weights are prepared, and by its activations."""

from nvfp4_gemm.compiler.variant import TABLE_BYTES, Variant

_SM_SHARED_BYTES = 230400


def _build(
    width: str, key: tuple[bool, str], shared_bytes: int, ptxas_level: int = 3, **sizes: int
) -> Variant:
    is_prepared, activation_type = key
    folder = "hopper" if width == "wide" else f"hopper/{width}"
    prefix = folder.replace("/", "_")
    defines = {
        "PREPARED": int(is_prepared),
        "PERMUTES_K": int(activation_type == "nvfp4"),
        "BFLOAT16": int(activation_type == "bfloat16"),
        "FP8": int(activation_type == "fp8"),
        "SHARED_BYTES": shared_bytes,
        "TABLE_BYTES": TABLE_BYTES,
    }
    layout = "_raw" if not is_prepared else "_prepared" if width == "wide" else ""
    return Variant(
        f"{prefix}{layout}_{activation_type}",
        f"{folder}/gemm.cu",
        f"{prefix}_gemm",
        ("sm_90a",),
        tuple((defines | sizes).items()),
        shared_bytes,
        ptxas_level=ptxas_level,
    )


def build_key(is_prepared: bool, activation_type: str) -> tuple[bool, str]:
    """With prepared weights, the float16 builds take NVFP4 activations too."""
    return is_prepared, "float16" if is_prepared and activation_type == "nvfp4" else activation_type


_PREPARED = (True, "float16"), (True, "bfloat16")
_FP8 = True, "fp8"

WIDE = {
    key: _build(
        "wide",
        key,
        _SM_SHARED_BYTES,
        # It compiles sooner, and its mainloops run faster for staying nearer to the source's order.
        ptxas_level=1,
        CTAS=2,
        THREADS=384,
        MATH_WARPS=8,
        BLOCK_M_STEP=16,
        MIN_BLOCK_M=32,
        MAX_BLOCK_M=256,
        BOX_TOKENS=16,
        DEQUANT_UNIT_TOKENS=4,
        DEQUANT_BATCH_K_TILES=8,
        HEAD_TOKENS=128,
        PREFETCHED_K_TILES=4,
    )
    for key in (*_PREPARED, _FP8, (False, "nvfp4"), (False, "float16"), (False, "bfloat16"))
}

MEDIUM = {
    key: _build(
        "medium",
        key,
        _SM_SHARED_BYTES,
        THREADS=640,
        BLOCK_N=256,
        MAX_BLOCK_M=96,
        TILE_COST=160 if key == _FP8 else 64,
    )
    for key in (*_PREPARED, _FP8)
}

# It needs `SHARED_BYTES`, but some launches ask for more, to keep each SM to one CTA.
NARROW = {
    key: _build("narrow", key, 120 * 1024, THREADS=384, MAX_BLOCK_M=16, SHARED_BYTES=110 * 1024)
    for key in (*_PREPARED, (False, "nvfp4"))
}

QUANTIZE_ROWS = Variant(
    "fp8_quantize_rows",
    "hopper/fp8/quantize_rows.cu",
    "fp8_quantize_rows",
    ("sm_90a",),
    (("THREADS", 128), ("TABLE_BYTES", TABLE_BYTES)),
    runs_beside_gemm=True,
)
