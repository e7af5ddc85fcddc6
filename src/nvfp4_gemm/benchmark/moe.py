"""Times whole MoE layers beside their two GEMMs."""

import functools
from collections.abc import Sequence

import cupy
import numpy as np

from nvfp4_gemm.benchmark import ours, rotation, timing
from nvfp4_gemm.benchmark.memory import poisoned
from nvfp4_gemm.benchmark.moe_layer import (
    CHECKED_EXPERTS,
    CHECKED_TOKENS,
    TOKEN_TOLERANCE,
    Mode,
    check_layer,
    checked_routing,
    projections,
    random_routing,
)
from nvfp4_gemm.benchmark.operands import activation_pattern, hidden_pattern
from nvfp4_gemm.benchmark.progress import Progress
from nvfp4_gemm.benchmark.results import LAYER_BYTES_FACTOR, LAYER_FIXED_US, LayerTiming
from nvfp4_gemm.benchmark.shapes import VALUE_BYTES, Shape
from nvfp4_gemm.benchmark.stacked import StackedBench, laps_for
from nvfp4_gemm.checking.models import MODELS, Model
from nvfp4_gemm.moe import MoE
from nvfp4_gemm.runtime.device import DeviceFacts

ROUNDS = 3
# With their token counts. The shard is one of eight ranks' experts, and gets all of a token's choices.
LAYERS = {
    MODELS["Qwen3-30B"]: (1, 32, 512, 4096),
    MODELS["DeepSeek-R1"]._replace(name="DeepSeek-R1 shard", experts=32): (32, 512, 4096),
}


def describe_method(rounds: int) -> str:
    return (
        "Each token picks its experts at random. The layer and each of its GEMMs, as a plain expert_gemm on "
        "the same group sizes, run in CUDA graphs of their own that rotate over experts and copies as the "
        f"sweep's do, and take turns for {rounds} bursts. In W4A16 the second GEMM's activations use every "
        "bit of their type, as the layer's do. The allowance is the two GEMMs, plus "
        f"{LAYER_BYTES_FACTOR} times the least bytes of the gather and the sum at the bandwidth of a copy, "
        f"plus {LAYER_FIXED_US} us. A time is reported only if, with the weights of all but "
        f"{CHECKED_EXPERTS} experts zeroed, {CHECKED_TOKENS} tokens are within the reference's bound and "
        f"within {TOKEN_TOLERANCE:.0%} of it in norm."
    )


def least_bytes(model: Model, activations: str, tokens: int) -> int:
    """The gather reads x and writes a row for each choice. The sum reads as many results and writes y."""
    return int(tokens * model.hidden_size * (2 + model.top_k * (VALUE_BYTES[activations] + 2) + 2))


def time_layers(
    settings: Sequence[ours.Setting],
    token_counts: Sequence[int] | None,
    computes_scales: bool,
    facts: DeviceFacts,
    rounds: int,
    progress: Progress,
) -> None:
    for model, own_token_counts in LAYERS.items():
        for setting in settings:
            mode = Mode(setting.activations, computes_scales and setting.activations == "nvfp4")
            bench = _LayerBench(model, mode, setting, facts)
            progress.say(f"{model.name}: {bench.name}")
            for tokens in token_counts or own_token_counts:
                with progress.attempt(bench.name, f"{model.name}, {tokens} tokens", is_ours=True):
                    progress.report.moe.append(bench.measure(tokens, rounds))


class _LayerBench:
    def __init__(self, model: Model, mode: Mode, setting: ours.Setting, facts: DeviceFacts) -> None:
        self.name = f"{mode.name}, {setting.kernel}" if setting.kernel else mode.name
        self._model, self._mode, self._kernel, self._facts = model, mode, setting.kernel, facts
        values = {"up": None, "down": None if mode.activations == "nvfp4" else hidden_pattern(mode.dtype)}
        self._benches = {
            name: StackedBench(ours.stacked_gemm(setting, values[name]), facts) for name in model.gemms()
        }
        self._copies: dict[int, MoE] = {}

    def measure(self, tokens: int, rounds: int) -> LayerTiming:
        model, mode = self._model, self._mode
        ids, weights = random_routing(model, tokens)
        _, places, sizes = np.unique(ids, return_inverse=True, return_counts=True)
        groups = (*sizes.tolist(), *[0] * (model.experts - len(sizes)))
        replays = {
            name: self._benches[name].replay(Shape(name, groups, *size))
            for name, size in model.gemms().items()
        }

        weight_bytes = int(len(sizes) * 3 * model.hidden_size * model.expert_width * VALUE_BYTES["nvfp4"])
        calls = []
        for turn in rotation.turns(model.experts, len(sizes), weight_bytes, self._facts):
            ids = turn.experts[places].reshape(ids.shape).astype(np.int32)
            x = activation_pattern().decoded(mode.dtype, tokens, model.hidden_size)
            out = poisoned(x.shape, mode.dtype)
            layer = functools.partial(self._layer(turn.copy), x, out=out)
            calls.append(functools.partial(layer, cupy.asarray(ids), cupy.asarray(weights)))
        checked = checked_routing(mode, ids, weights)
        layer(*map(cupy.asarray, checked))
        check_layer(model, mode, *checked, out.get())

        calls *= laps_for(len(calls), weight_bytes)
        replays["layer"] = timing.Replay(timing.capture_with_cupy(calls), len(calls), calls)
        times = timing.medians(replays, rounds)
        moved = least_bytes(model, mode.activations, tokens)
        return LayerTiming(model.name, self.name, tokens, times["layer"], times["up"], times["down"], moved)

    def _layer(self, copy: int) -> MoE:
        if copy not in self._copies:
            gate, up, down = (each.on_gpu(self._model.experts) for each in projections(self._model))
            self._copies[copy] = MoE(gate, up, down, kernel=self._kernel, **self._mode.keywords)
        return self._copies[copy]
