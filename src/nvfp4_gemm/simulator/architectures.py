"""The resources of each GPU that can be simulated.

The limits of an SM are those of `cuda::arch_traits`, in NVIDIA's libcu++. SM counts and L2 sizes are
those of the product named.
"""

from typing import NamedTuple

KIB = 1024
RESERVED_SHARED_BYTES = KIB  # the driver keeps the start of each CTA's shared memory
REGISTERS_PER_SM = 65536
MAX_THREADS_PER_CTA = 1024
MAX_PORTABLE_CLUSTER = 8


class Architecture(NamedTuple):
    capability: int
    sm_count: int
    shared_bytes_per_sm: int
    threads_per_sm: int
    ctas_per_sm: int
    l2_bytes: int

    @property
    def shared_bytes_per_cta(self) -> int:
        return self.shared_bytes_per_sm - RESERVED_SHARED_BYTES


ARCHITECTURES = {
    "sm_80": Architecture(80, 108, 164 * KIB, 2048, 32, 40 * KIB * KIB),  # A100
    "sm_86": Architecture(86, 84, 100 * KIB, 1536, 16, 6 * KIB * KIB),  # RTX 3090 Ti
    "sm_89": Architecture(89, 128, 100 * KIB, 1536, 24, 72 * KIB * KIB),  # RTX 4090
    "sm_90a": Architecture(90, 132, 228 * KIB, 2048, 32, 50 * KIB * KIB),  # H100 SXM
    "sm_100a": Architecture(100, 148, 228 * KIB, 2048, 32, 126 * KIB * KIB),  # B200
    "sm_103a": Architecture(103, 148, 228 * KIB, 2048, 32, 126 * KIB * KIB),  # B300 SXM
    "sm_110": Architecture(110, 20, 228 * KIB, 1536, 24, 32 * KIB * KIB),  # Jetson AGX Thor
    "sm_120": Architecture(120, 170, 100 * KIB, 1536, 24, 96 * KIB * KIB),  # RTX 5090
    "sm_121": Architecture(121, 48, 100 * KIB, 1536, 24, 24 * KIB * KIB),  # GB10
}
