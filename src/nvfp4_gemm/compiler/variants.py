"""Every kernel that the library can build, and the architectures it is built for."""

from dataclasses import dataclass

ARCHITECTURES = (
    "sm_80",
    "sm_86",
    "sm_89",
    "sm_90a",
    "sm_100a",
    "sm_103a",
    "sm_110",
    "sm_120",
    "sm_121",
)


@dataclass(frozen=True)
class Variant:
    """One entry point of one source file under one set of macro definitions."""

    name: str
    source: str  # relative to the kernels folder
    entry: str
    architectures: tuple[str, ...] = ARCHITECTURES
    defines: tuple[tuple[str, int], ...] = ()
    shared_bytes: int = 0  # dynamic shared memory of every launch

    def constant(self, name: str) -> int:
        """Return a macro's value, so that the host and the kernel share one definition of it."""
        return dict(self.defines)[name]


# Tables up to this size travel in the kernel's parameters, which then stay under 4 KiB.
TABLE_BYTES = 3840
_HOPPER_SHARED_BYTES = 232448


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
DECODE_ACTIVATIONS = Variant(
    "decode_activations",
    "decode_activations.cu",
    "decode_activations",
    defines=(("UNIT_TOKENS", 16), ("UNIT_SLABS", 8), ("TABLE_BYTES", TABLE_BYTES)),
)
REARRANGE = Variant(
    "rearrange",
    "rearrange.cu",
    "rearrange",
    defines=(("THREADS", 256), ("ITEMS_PER_THREAD", 4), ("TABLE_BYTES", TABLE_BYTES)),
)
WRITE_BYTES = Variant("write_bytes", "write_bytes.cu", "write_bytes", defines=(("TABLE_BYTES", TABLE_BYTES),))

VARIANTS: tuple[Variant, ...] = (*HOPPER.values(), DECODE_ACTIVATIONS, REARRANGE, WRITE_BYTES)
