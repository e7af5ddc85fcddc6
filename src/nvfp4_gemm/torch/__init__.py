"""torch modules that run on our kernels. They use only the public API of `nvfp4_gemm`."""

from nvfp4_gemm.torch.experts import Experts
from nvfp4_gemm.torch.linear import Linear

__all__ = ["Experts", "Linear"]
