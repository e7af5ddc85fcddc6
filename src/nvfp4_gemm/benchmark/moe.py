"""`--moe`: whole MoE layers, beside their two GEMMs, their floor and Humming's."""

import functools
import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm import reference
from nvfp4_gemm.benchmark import timing
from nvfp4_gemm.benchmark.comparison import measure_ceilings
from nvfp4_gemm.benchmark.contenders import (
    LayerContender,
    Request,
    Setting,
    compiling,
    load_peer,
    stacked_gemm,
)
from nvfp4_gemm.benchmark.moe_problems import (
    CHECKED_EXPERTS,
    CHECKED_TOKENS,
    TOKEN_TOLERANCES,
    ExpectedLayer,
    Mode,
    checked_routing,
    projections,
    random_routing,
)
from nvfp4_gemm.benchmark.problems import (
    VALUE_BYTES,
    Shape,
    WrongResultError,
    activation_pattern,
    hidden_pattern,
    poisoned,
    weight_pattern,
)
from nvfp4_gemm.benchmark.results import LayerTiming, Progress
from nvfp4_gemm.benchmark.stacked import StackedBench, laps_for
from nvfp4_gemm.checking.models import MODELS, Model
from nvfp4_gemm.compiler import load_binary
from nvfp4_gemm.kernels.moe.variants import VARIANTS as MOE_VARIANTS
from nvfp4_gemm.moe import MoE, route
from nvfp4_gemm.runtime.device import Device, DeviceFacts

_COPIED_BYTES = 2**30
_PEER = "Humming, indexed"

ROUNDS = 3
# With their token counts. The shard is one of eight ranks' experts, and gets all of a token's choices.
LAYERS = {
    MODELS["Qwen3-30B"]: (1, 32, 512, 4096),
    MODELS["DeepSeek-R1"]._replace(name="DeepSeek-R1 shard", experts=32): (32, 512, 4096),
}
# With their experts. Each picks 8, and one with groups also has a bias.
ROUTERS: dict[str, tuple[int, dict[str, Any]]] = {
    "plain, 256 experts": (256, {}),
    "DeepSeek-V3's": (256, {"groups": 8, "top_groups": 4}),
    "Kimi K2's": (384, {"groups": 1}),
}


def run(request: Request, device: Device, progress: Progress) -> None:
    rounds = request.rounds or ROUNDS
    progress.report.method["moe"] = _describe_method(rounds)
    progress.report.ceilings.copy_terabytes_per_second = _copy_terabytes_per_second()
    token_counts = {model: request.token_counts or counts for model, counts in LAYERS.items()}
    modes = {
        setting: Mode(
            setting.activations, request.computes_scales and setting.activations == "nvfp4", setting.precision
        )
        for setting in request.settings
    }
    with compiling(request.settings, device) as pool:
        for variant in MOE_VARIANTS:
            pool.submit(load_binary, variant, device.facts.architecture)
        humming = load_peer("humming", (), device.facts, progress) if request.with_peers else None
        peers = {}
        if humming:
            with progress.attempt(_PEER, is_ours=False):  # it also needs Triton
                module = importlib.import_module("nvfp4_gemm.benchmark.peer_humming_moe")
                peers = module.layers(token_counts, {mode.dtype for mode in modes.values()})
    measure_ceilings(device, request.with_peers, progress)
    for model, (setting, mode) in itertools.product(LAYERS, modes.items()):
        bench = _LayerBench(model, mode, setting, peers.get((model, mode.dtype)), device.facts)
        progress.say(f"{model.name}: {bench.name}")
        for tokens in token_counts[model]:
            with progress.attempt(bench.name, f"{model.name}, {tokens} tokens", is_ours=True):
                progress.report.moe.append(bench.measure(tokens, rounds, progress))
        if humming:
            humming.release_memory()
    for name, (experts, keywords) in ROUTERS.items():
        with progress.attempt("route", name, is_ours=True):
            progress.report.router_us[name] = _router_us(experts, keywords, rounds)


def _router_us(experts: int, keywords: dict[str, Any], rounds: int) -> float:
    logits, bias = np.random.default_rng(0).standard_normal((2, 1, experts), np.float32)
    biased: dict[str, Any] = {"scoring": "sigmoid", "bias": bias[0] / 10} if keywords else {}
    ids, truth, bound = reference.route(logits, 8, **keywords, **biased)
    if biased:
        biased["bias"] = cupy.asarray(biased["bias"])
    call = functools.partial(route, cupy.asarray(logits), 8, **keywords, **biased)
    out = call()
    if (out[0].get() != ids).any() or not reference.within_bound(out[1].get(), truth, bound).all():
        raise WrongResultError("The ids or the weights are not the reference's.")
    return timing.median_us(timing.replay_of([functools.partial(call, out=out)] * 16), rounds)


def _copy_terabytes_per_second() -> float:
    """Bytes read and bytes written both count. The copy takes so long that it needs no graph."""
    source = weight_pattern().decoded("float16", _COPIED_BYTES // 2)
    target = cupy.empty_like(source)
    copy = functools.partial(target.data.copy_from_device_async, source.data, source.nbytes)
    return 2 * source.nbytes / timing.median_us(timing.Replay(copy)) / 1e6


def _describe_method(rounds: int) -> str:
    return (
        "Each token picks its experts at random. The layer, each of its GEMMs as a plain expert_gemm on the "
        "same group sizes, and Humming's layer run in CUDA graphs of their own that rotate over experts and "
        f"copies as the sweep's do, and take turns for {rounds} bursts. In W4A16 the second GEMM's "
        "activations use every bit of their type, as the layer's do. Humming has its indexed form with its "
        "default configuration, and our activations' type, or float16 for W4A4. Its tokens are sorted "
        "beforehand, outside the timed part, and two Triton kernels do its activation and its weighted sum. "
        "The floor is the larger of the chosen experts' bytes over the bandwidth, and FLOPs over the rate. "
        "allowance_us is no measurement: it is the two GEMMs, plus 12 us, plus 1.3 times least_bytes at the "
        "bandwidth of a copy. A time is reported only if, with the weights of all but "
        f"{CHECKED_EXPERTS} experts zeroed, {CHECKED_TOKENS} tokens are within "
        f"{TOKEN_TOLERANCES['exact']:.0%} of the reference in norm ({TOKEN_TOLERANCES['fp8']:.0%} in FP8), "
        "and ours within its bound. The router is checked too, and then runs back to back in a graph, with "
        "its float32 logits in L2."
    )


def least_bytes(model: Model, activations: str, tokens: int) -> int:
    """The gather reads x and writes a row for each choice. The sum reads as many results and writes y."""
    return int(tokens * model.hidden_size * (2 + model.top_k * (VALUE_BYTES[activations] + 2) + 2))


def _routing(
    model: Model, tokens: int, experts: Sequence[int]
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Return the random routing, with these experts in the place of those that it picks."""
    ids, weights = random_routing(model, tokens)
    places = np.unique(ids, return_inverse=True)[1].reshape(ids.shape)
    return np.array(experts, np.int32)[places], weights


@functools.cache  # the reference is slow, and Humming's layer has the same one as ours in W4A16
def _expected(model: Model, mode: Mode, tokens: int, experts: tuple[int, ...]) -> ExpectedLayer:
    return ExpectedLayer(model, mode, *checked_routing(mode, *_routing(model, tokens, experts)))


def _our_layer(model: Model, mode: Mode, kernel: str | None) -> LayerContender:
    def new_layer() -> MoE:
        gate, up, down = (each.on_gpu(model.experts) for each in projections(model))
        return MoE(gate, up, down, kernel=kernel, **mode.keywords)

    def new_call(layer: MoE, x: cupy.ndarray, ids: Any, weights: Any, out: cupy.ndarray) -> timing.Work:
        return functools.partial(layer, x, cupy.asarray(ids), cupy.asarray(weights), out=out)

    return LayerContender(new_layer, new_call)


class _LayerBench:
    def __init__(
        self, model: Model, mode: Mode, setting: Setting, peer: LayerContender | None, facts: DeviceFacts
    ) -> None:
        self.name = f"{mode.name}, {setting.kernel}" if setting.kernel else mode.name
        self._model, self._mode, self._facts = model, mode, facts
        self._ours, self._peer = _our_layer(model, mode, setting.kernel), peer
        values = {"up": None, "down": None if mode.activations == "nvfp4" else hidden_pattern(mode.dtype)}
        self._benches = {name: StackedBench([stacked_gemm(setting, values[name])], facts) for name in values}
        self._layer = functools.cache(lambda contender, copy: contender.new_layer())

    def measure(self, tokens: int, rounds: int, progress: Progress) -> LayerTiming:
        model, mode = self._model, self._mode
        sizes = np.unique(random_routing(model, tokens)[0], return_counts=True)[1]
        groups = (*sizes.tolist(), *[0] * (model.experts - len(sizes)))
        shapes = {name: Shape(name, groups, *size) for name, size in model.gemms().items()}
        replays = {name: bench.replay(bench.gemms[0], shapes[name]) for name, bench in self._benches.items()}

        weight_bytes = int(len(sizes) * 3 * model.hidden_size * model.expert_width * VALUE_BYTES["nvfp4"])
        turns = timing.turns(model.experts, len(sizes), weight_bytes, self._facts)
        replay = functools.partial(self._replay, tokens, turns, laps_for(len(turns), weight_bytes))
        replays["layer"] = replay(self._ours, mode)
        if self._peer:
            with progress.attempt(f"{_PEER} ({mode.dtype})", f"{model.name}, {tokens} tokens", is_ours=False):
                replays["peer"] = replay(self._peer, Mode(mode.dtype, computes_scales=False))
        times = timing.medians(replays, rounds)
        return LayerTiming(
            model.name,
            self.name,
            tokens,
            times["layer"],
            times["up"],
            times["down"],
            least_bytes(model, mode.activations, tokens),
            progress.report.ceilings.least_us(weight_bytes, sum(shape.flops for shape in shapes.values())),
            times.get("peer"),
        )

    def _replay(
        self, tokens: int, turns: Sequence[timing.Turn], laps: int, contender: LayerContender, mode: Mode
    ) -> timing.Replay:
        model = self._model

        def called(copy: int, ids: Any, weights: Any) -> tuple[timing.Work, cupy.ndarray]:
            x = activation_pattern().decoded(mode.dtype, tokens, model.hidden_size)
            out = poisoned(x.shape, mode.dtype)
            call = contender.new_call(self._layer(contender, copy), x, ids, weights, out)
            call()
            return call, out

        expected = _expected(model, mode, tokens, tuple(turns[-1].experts.tolist()))
        _, out = called(turns[-1].copy, *expected.routing)
        expected.check(out.get(), is_ours=contender is self._ours)
        calls = [called(copy, *_routing(model, tokens, experts.tolist()))[0] for copy, experts in turns]
        calls *= laps
        return timing.Replay(contender.capture(calls), len(calls), calls)
