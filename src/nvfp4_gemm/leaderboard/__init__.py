"""GPU MODE's `nvfp4_group_gemm` task: its calling convention, its shapes and its inputs."""

from nvfp4_gemm.leaderboard.inputs import BENCHMARK_SHAPES, TEST_SHAPES, Shapes, generate_input
from nvfp4_gemm.leaderboard.kernel import custom_kernel

__all__ = ["BENCHMARK_SHAPES", "TEST_SHAPES", "Shapes", "custom_kernel", "generate_input"]
