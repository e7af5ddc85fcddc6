"""The builds of the Blackwell GEMMs."""

from nvfp4_gemm.compiler.variants.variant import Variant

VARIANTS: tuple[Variant, ...] = ()
