"""Times the whole model's contenders in turns. Each compiled case has a process, so all compile at once."""

import functools
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from nvfp4_gemm.benchmark.model_runner import (
    OURS,
    PEERS,
    PROMPT_TOKENS,
    SIZES,
    Case,
    Runner,
    write_checkpoint,
)
from nvfp4_gemm.benchmark.problems import WrongResultError
from nvfp4_gemm.benchmark.results import ModelMemory, ModelTiming, Progress

CASES = (
    Case("static cache, batch 1", 1, 32, is_compiled=True),
    Case("static cache, batch 32", 32, 16, is_compiled=True),
    Case("eager, batch 1", 1, 6),
    Case("eager, batch 32", 32, 6),
    Case("prefill of 2,048", 1, 0, prompt_tokens=2048),
)
# bfloat16's rounding can change a token's experts, so the median token's logits are compared.
_MOST_ERROR = 0.03
_METHOD = (
    f"A random Qwen3-MoE with {SIZES}, in W4A16, beside the same weights in bfloat16. Greedy `generate` "
    f"follows a prompt of {PROMPT_TOKENS} tokens, and only its decoding steps are timed, on the host's "
    "clock. With a static cache it compiles them into a CUDA graph. Contenders take short turns. Most of a "
    "step is the host's time, which other work on the machine can double, so each one's fastest turn is "
    "reported. Memory is the fall in the driver's free memory across load_model."
)

_runner = functools.cache(Runner)


def run(rounds: int, with_peers: bool, progress: Progress) -> None:
    report, contenders = progress.report, (OURS, *PEERS) if with_peers else (OURS,)
    report.method["whole_model"] = _METHOD
    report.versions |= {"torch": torch.__version__, "transformers": transformers.__version__}
    # Every peer prefills in the same way.
    entries = [(case, name) for case in CASES for name in contenders if case.steps or name != "batched_mm"]
    with ExitStack() as stack:
        stack.callback(_runner.cache_clear)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        context = multiprocessing.get_context("spawn")
        workers = {
            entry: stack.enter_context(ProcessPoolExecutor(1, context))
            for entry in entries
            if entry[0].is_compiled
        }
        for worker in workers.values():
            stack.callback(worker.shutdown, wait=False)  # each takes seconds to end, so all begin at once
            worker.submit(_graph_breaks)  # it starts, and imports, but does not touch the GPU yet
        progress.say("whole model: writing and loading a checkpoint")
        report.model_memory = _memory(folder, write_checkpoint(folder))

        progress.say("whole model: compiling")
        first_runs = {entry: worker.submit(_warm_up, folder, *entry) for entry, worker in workers.items()}
        if with_peers:
            _compare(*(_runner(folder, name).logits() for name in contenders[:2]))
        calls: dict[tuple[Case, str], Callable[[], float]] = {}
        for entry in entries:
            with progress.attempt(entry[1], entry[0].name, is_ours=entry[1] == OURS):
                if entry in workers:
                    first_runs[entry].result()
                    calls[entry] = functools.partial(_time_in, workers[entry], folder, *entry)
                else:
                    _warm_up(folder, *entry)
                    calls[entry] = functools.partial(_time, folder, *entry)

        progress.say("whole model: timing")
        timings = []
        for case, name in calls:
            breaks = workers[case, name].submit(_graph_breaks).result() if case.is_compiled else None
            label = name if name == OURS else f"bfloat16, {name}"
            timings.append(ModelTiming(case.name, label, name == OURS, (), breaks))
        for _ in range(rounds):  # the report holds every whole round, in case the run is interrupted
            report.model = timings = [
                replace(each, tokens_per_second=(*each.tokens_per_second, call()))
                for each, call in zip(timings, calls.values(), strict=True)
            ]


def _memory(folder: Path, checkpoint_bytes: int) -> ModelMemory:
    torch.cuda.empty_cache()
    before, _ = torch.cuda.mem_get_info()
    _runner(folder, OURS)
    return ModelMemory(checkpoint_bytes, before - torch.cuda.mem_get_info()[0])


def _compare(ours: torch.Tensor, expected: torch.Tensor) -> None:
    error = float(((ours - expected).norm(dim=1) / expected.norm(dim=1)).median())
    if not error <= _MOST_ERROR:
        raise WrongResultError(f"the logits differ from those of bfloat16 by {error:.1%}.")


def _time(folder: Path, case: Case, contender: str) -> float:
    return _runner(folder, contender).tokens_per_second(case)


def _warm_up(folder: Path, case: Case, contender: str) -> None:
    """The second run finds the cache in use, for which torch may compile again."""
    for _ in range(2):
        _time(folder, case, contender)


def _time_in(worker: ProcessPoolExecutor, folder: Path, case: Case, contender: str) -> float:
    return worker.submit(_time, folder, case, contender).result()


def _graph_breaks() -> int:
    """A graph that was compiled but not captured counts too."""
    counters = torch._dynamo.utils.counters
    return sum(counters["graph_break"].values()) + counters["inductor"]["cudagraph_skips"]
