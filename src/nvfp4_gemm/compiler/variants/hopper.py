"""The builds of the Hopper GEMM."""

from nvfp4_gemm.compiler.variants.variant import TABLE_BYTES, Variant

_HOPPER_SHARED_BYTES = 230400


def _hopper(prepared: bool, activation_type: str) -> Variant:
    return Variant(
        f"hopper_{'prepared' if prepared else 'raw'}_{activation_type}",
        "hopper/gemm.cu",
        "hopper_gemm",
        ("sm_90a",),
        (
            ("PREPARED", int(prepared)),
            ("BFLOAT16", int(activation_type == "bfloat16")),
            ("SHARED_BYTES", _HOPPER_SHARED_BYTES),
            ("TABLE_BYTES", TABLE_BYTES),
        ),
        _HOPPER_SHARED_BYTES,
    )


# By whether the weights are prepared, and by the type of the 16-bit activations.
HOPPER = {
    (prepared, activation_type): _hopper(prepared, activation_type)
    for prepared in (True, False)
    for activation_type in ("float16", "bfloat16")
}

VARIANTS = tuple(HOPPER.values())
