"""The build of the Hopper GEMM for groups of tens of tokens."""
