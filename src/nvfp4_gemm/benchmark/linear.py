"""`--linear`: dense layers, beside Humming, torch on bfloat16 weights, and the time that their bytes take."""

import functools
import itertools
import statistics
from typing import Any

from nvfp4_gemm.benchmark import timing
from nvfp4_gemm.benchmark.comparison import measure_bandwidth, sample_entries
from nvfp4_gemm.benchmark.contenders import (
    PEERS,
    Contender,
    Entry,
    Request,
    Setting,
    compiling,
    expected_of,
    load_peer,
    new_weights,
)
from nvfp4_gemm.benchmark.problems import Shape, activation_pattern, poisoned, release_memory
from nvfp4_gemm.benchmark.results import LinearTiming, Progress
from nvfp4_gemm.gemm import linear
from nvfp4_gemm.runtime.device import Device
from nvfp4_gemm.tensor import NVFP4Tensor

ROUNDS = 3
TOKENS = (1, 4, 16, 32, 64, 2048)

# N and K: Llama 3 8B's attention output and both sides of its MLP, and the keys of Llama 3 70B.
_LAYERS = ((4096, 4096), (14336, 4096), (4096, 14336), (1024, 8192))
_METHOD = (
    "Timed and checked as the comparison is, with one-shot calls in the graph. Humming has its default "
    "configuration for a dense layer, and our activations' type, or float16 for NVFP4. With bfloat16 it "
    "rounds partial sums to that type, and is allowed four times the absolute error. torch multiplies "
    "bfloat16 by bfloat16. The bytes are our operands' and the output's, at the measured read bandwidth."
)


def run(request: Request, device: Device, progress: Progress) -> None:
    report, facts = progress.report, device.facts
    report.method["linear"] = _METHOD
    shapes = [
        Shape(f"{tokens} x {n} x {k}", (tokens,), n, k)
        for (n, k), tokens in itertools.product(_LAYERS, request.token_counts or TOKENS)
    ]
    half_types = list(dict.fromkeys(_half_type(setting) for setting in request.settings))
    with compiling([setting._replace(form="expert") for setting in request.settings], device):
        loaded = [load_peer(name, (), facts, progress) for name in PEERS if request.with_peers]
        peers = [peer.dense_peer(shapes, half_types) for peer in loaded if peer]
    measure_bandwidth(device, progress)

    for shape in shapes:
        sets = timing.rotated_sets(shape.input_bytes(), facts)
        entries = [
            Entry(setting.name, True, functools.partial(_set_up, shape, sets, setting))
            for setting in request.settings
        ]
        entries += [entry for peer in peers for entry in peer(shape, facts)]
        samples = sample_entries(shape, entries, request.rounds or ROUNDS, progress)
        for entry, (contender, times) in samples.items():
            figures = statistics.median(times), contender.moved_bytes
            report.linear.append(
                LinearTiming(shape.rows, shape.k, sum(shape.tokens), entry.name, entry.is_ours, *figures)
            )
        samples.clear()  # they hold the weights
        release_memory()


def _half_type(setting: Setting) -> str:
    return "float16" if setting.activations == "nvfp4" else setting.activations


def _set_up(shape: Shape, sets: int, setting: Setting) -> Contender:
    (tokens,) = shape.tokens

    def new_activations() -> Any:
        if setting.activations == "nvfp4":
            return NVFP4Tensor(*activation_pattern().packed(tokens, shape.k), scale_layout="rows")
        return activation_pattern().decoded(setting.activations, tokens, shape.k)

    outs = [poisoned((tokens, shape.rows), _half_type(setting)) for _ in range(sets)]
    calls = [
        functools.partial(
            linear,
            new_activations(),
            new_weights(shape, "grouped", setting.is_raw)[0],
            out=out,
            kernel=setting.kernel,
            precision=setting.precision,
        )
        for out in outs
    ]
    return Contender(
        calls, outs[-1].get, shape.moved_bytes(setting.activations), expected=expected_of(shape, setting)
    )
