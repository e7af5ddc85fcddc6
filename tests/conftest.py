"""Settings that must be in place before NumPy or JAX is imported."""

import os

# Test processes run side by side, and each would otherwise start a thread for every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "2" if (os.cpu_count() or 1) > 8 else "1")
# JAX would otherwise take three quarters of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
