"""`--sweep`: `expert_gemm` beside a peer on real models' GEMMs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nvfp4_gemm.benchmark import stacked
from nvfp4_gemm.benchmark.contenders import Request, StackedGemm, compiling, load_peer, stacked_gemm
from nvfp4_gemm.benchmark.problems import Shape, release_memory
from nvfp4_gemm.benchmark.results import Progress, SweepTiming
from nvfp4_gemm.checking.models import MODELS, RANKS
from nvfp4_gemm.runtime.device import Device, DeviceFacts

TOKENS = (1, 8, 64, 512, 2048, 8192)
# An expert's share of the tokens is its rank to this power.
ROUTINGS = {"even": 0, "skewed": -1}

# Every model, and every tensor-parallel slice of one, as "name" or "name/ranks".
LAYERS = {
    f"{name}/{ranks}" if ranks > 1 else name: (model, ranks)
    for name, model in MODELS.items()
    for ranks in RANKS
}
# The first model of each H and I. Then slices whose widths are multiples of only 256, 128, 64 and 32.
DEFAULT_LAYERS = (
    *(
        name
        for name, model in MODELS.items()
        if model is next(other for other in MODELS.values() if other.gemms() == model.gemms())
    ),
    *("DeepSeek-R1/8", "Qwen3-235B/4", "Qwen3-30B/4", "GLM-4/4"),
)

_METHOD = (
    "Even routing makes the groups as equal as they can be; skewed routing gives the expert of rank r a "
    "share of 1/r, up to every token."
)


class Point(NamedTuple):
    gemm: str  # points that have the same one share their weights
    tokens: int
    routing: str
    shape: Shape  # with every expert, the busiest first


def sweep_points(layers: Sequence[str], token_counts: Sequence[int]) -> list[Point]:
    """A routing that gives the same groups as an earlier one, as for one token, is left out."""
    points: dict[tuple[str, tuple[int, ...]], Point] = {}
    for layer in layers:
        model, ranks = LAYERS[layer]
        for name, (n, k) in model.gemms(ranks).items():
            gemm = f"{layer} {name}"
            for tokens in token_counts:
                for routing, power in ROUTINGS.items():
                    groups = group_sizes(model.experts, model.top_k, tokens, power)
                    shape = Shape(f"{gemm}, {tokens} {routing}", groups, n, k)
                    points.setdefault((gemm, groups), Point(gemm, tokens, routing, shape))
    return list(points.values())


def group_sizes(experts: int, top_k: int, tokens: int, power: float) -> tuple[int, ...]:
    """Share out `tokens * top_k` rows, largest group first. No expert gets a token twice."""
    popularity = np.arange(1.0, experts + 1) ** power
    for full in range(top_k):
        shares = popularity[full:] * ((top_k - full) / popularity[full:].sum())
        if shares[0] <= 1:
            break
    ends = np.floor(np.cumsum([0] + [1] * full + list(shares)) * tokens + 0.25)
    return tuple(sorted(np.diff(ends).astype(int).tolist(), reverse=True))


def run(request: Request, device: Device, progress: Progress) -> None:
    facts, rounds = device.facts, request.rounds or stacked.ROUNDS
    progress.report.method["sweep"] = f"{stacked.describe_method(rounds)} {_METHOD}"
    points = sweep_points(request.layers or DEFAULT_LAYERS, request.token_counts or TOKENS)
    with compiling(request.settings, device):
        shapes = [point.shape for point in points]
        peer = load_peer("humming", shapes, facts, progress) if request.with_peers else None
    gemms = [stacked_gemm(setting) for setting in request.settings]
    gemms += [peer.stacked_gemm()] if peer else []
    for name, of_gemm in itertools.groupby(points, lambda point: point.gemm):
        progress.say(name)
        sweep(list(of_gemm), gemms, facts, rounds, progress)
        release_memory()
        if peer:
            peer.release_memory()


def sweep(
    points: Sequence[Point], gemms: Sequence[StackedGemm], facts: DeviceFacts, rounds: int, progress: Progress
) -> None:
    """The points are all of one GEMM."""
    bench = stacked.StackedBench(gemms, facts)
    # The largest goes first, so that the others fit in the memory that it leaves in the pool.
    for point in sorted(points, key=lambda point: -point.tokens):
        ours_us, peer_us, refusal = bench.time(point.shape, rounds, progress)
        progress.report.sweep.append(
            SweepTiming(
                point.gemm,
                point.tokens,
                point.routing,
                experts=point.shape.groups,
                experts_hit=int(np.count_nonzero(point.shape.tokens)),
                total_m=sum(point.shape.tokens),
                largest_m=max(point.shape.tokens),
                n=point.shape.rows,
                k=point.shape.k,
                ours_us=ours_us,
                peer_us=peer_us,
                peer_refusal=refusal,
            )
        )
