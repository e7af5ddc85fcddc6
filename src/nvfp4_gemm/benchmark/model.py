"""`--whole-model`: `load_model` beside transformers in bfloat16. model_timing.py does the work."""

from nvfp4_gemm.benchmark.contenders import Request
from nvfp4_gemm.benchmark.results import Progress
from nvfp4_gemm.runtime.device import Device

ROUNDS = 20


def run(request: Request, device: Device, progress: Progress) -> None:
    with progress.attempt("the whole model", is_ours=True):
        from nvfp4_gemm.benchmark import model_timing  # it needs the `transformers` extra

        model_timing.run(request.rounds or ROUNDS, request.with_peers, progress)
