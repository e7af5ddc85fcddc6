"""Plans the portable kernels."""

from nvfp4_gemm.planning.gemm_kernel import GemmKernel

KERNELS: dict[str, GemmKernel] = {}
