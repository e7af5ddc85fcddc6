"""`python -m nvfp4_gemm` is the `nvfp4-gemm` command."""

import sys

from nvfp4_gemm.cli import main

if __name__ == "__main__":
    sys.exit(main())
