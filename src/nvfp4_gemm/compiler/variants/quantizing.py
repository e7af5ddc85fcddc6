"""The builds of the quantizer and the dequantizer."""

from nvfp4_gemm.compiler.variants.variant import Variant

VARIANTS: tuple[Variant, ...] = ()
