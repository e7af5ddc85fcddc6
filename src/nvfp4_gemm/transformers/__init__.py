"""Loads FP4 checkpoints as transformers models. It uses only the public API of `nvfp4_gemm`."""

from nvfp4_gemm.transformers.loading import load_model

__all__ = ["load_model"]
