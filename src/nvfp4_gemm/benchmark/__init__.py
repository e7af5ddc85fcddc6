"""What `nvfp4-gemm bench` measures, and how it reports it.

Our side uses only allocation, copies and our own kernels, because CuPy's need a toolkit's headers.
"""
