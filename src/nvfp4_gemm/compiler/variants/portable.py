"""The builds of the portable GEMM."""

from nvfp4_gemm.compiler.variants.variant import Variant

VARIANTS: tuple[Variant, ...] = ()
