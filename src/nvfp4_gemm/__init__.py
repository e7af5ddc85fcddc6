"""Grouped NVFP4 GEMM for Mixture-of-Experts models."""
