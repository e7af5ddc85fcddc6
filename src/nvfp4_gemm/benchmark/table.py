"""A report as text."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple

from nvfp4_gemm.benchmark.problems import HEADLINE
from nvfp4_gemm.benchmark.results import (
    Ceilings,
    Report,
    SweepTiming,
    Timing,
)

_HEADLINE_SHAPES = f"{HEADLINE[0]} to {HEADLINE[-1]}"

_SLOWEST_RATIO = 1.05
_STEEPEST_GROWTH = 10.5
_WORST_POINTS = 15
_FEW_TOKENS = 64


def render(report: Report) -> str:
    hardware = report.hardware
    heading = [
        f"{hardware['name']} ({hardware['architecture']}, {hardware['sm_count']} SMs)",
        ", ".join(f"{name} {version}" for name, version in report.versions.items()),
    ]
    sections = (
        _comparison,
        _ratios,
        _sweep,
        _routings,
        _scaling,
        _moe,
        _linear,
        _leaderboard,
        _host,
        _host_torch,
        _quantizer,
        _whole_model,
        _remarks,
    )
    parts = (heading, *(section(report) for section in sections))
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def floor_name(ceilings: Ceilings) -> str:
    if ceilings.teraflops is None:
        return "floor (memory only)"
    return "floor (arithmetic only)" if ceilings.terabytes_per_second is None else "floor"


def _comparison(report: Report) -> list[str]:
    if not report.timings:
        return []
    ceilings = report.ceilings
    bandwidth, rate = ceilings.terabytes_per_second, ceilings.teraflops
    rows = [["GPU time per call, cold L2", "kernel", "us", "spread", "TFLOP/s", "TB/s", "x floor"]]
    for shape in report.timed_shapes:
        floor = ceilings.floor_us(shape)
        rows += [[""], [f"{shape.name}: {shape.describe()}"]]
        if floor is not None:
            rows.append([f"  {floor_name(ceilings)}", "", f"{floor:.1f}"])
        rows += [_timing_row(timing, floor) for timing in report.timings if timing.shape == shape.name]
    return [
        f"Read bandwidth: {'not measured' if bandwidth is None else f'{bandwidth:.2f} TB/s'}. "
        f"float16 rate: {'not measured' if rate is None else f'{rate:.0f} TFLOP/s'}.",
        "The floor follows from these measurements, not from the hardware's peak, so a kernel can pass it.",
        "",
        *aligned(rows, left_columns=2),
    ]


def _timing_row(timing: Timing, floor: float | None) -> list[str]:
    return [
        f"  {timing.contender}",
        (timing.kernel or "") + (", staged" if timing.staged else ""),
        f"{timing.microseconds:.1f}",
        f"{timing.spread:.1%}",
        f"{timing.teraflops:.0f}",
        f"{timing.terabytes_per_second:.2f}",
        "-" if floor is None else f"{timing.microseconds / floor:.2f}",
    ]


def _ratios(report: Report) -> list[str]:
    if ratios := report.ratios():
        rows = [
            [f"  {ratio.ours}", f"against {ratio.peer}", f"{ratio.geometric_mean:.2f}"] for ratio in ratios
        ]
        title = f"The peer's time over ours, geometric mean of {_HEADLINE_SHAPES} (above 1, ours is faster)"
        return [title, *aligned(rows, left_columns=2)]
    if not all(report.contenders.values()):
        return [f"No mean ratio: it needs ours and a peer on all of {_HEADLINE_SHAPES}."]
    return []


def _moe(report: Report) -> list[str]:
    if not report.moe:
        return []
    titles = ["tokens", "up GEMM", "down GEMM", floor_name(report.ceilings), "layer", "Humming", "ratio"]
    rows = [["MoE layer, us, cold L2", "", *titles]]
    ratios: dict[tuple[str, str], dict[int, float]] = {}
    for each in report.moe:
        times = map(_cell, (each.up_us, each.down_us, each.floor_us, each.layer_us, each.peer_us))
        ratio = each.peer_us and each.peer_us / each.layer_us
        rows.append([f"  {each.layer}", each.contender, str(each.tokens), *times, _cell(ratio, 2)])
        if ratio:
            ratios.setdefault((each.layer, each.contender), {})[each.tokens] = ratio
    return [
        *aligned(rows, left_columns=2),
        "Each GEMM is timed alone. Humming has its indexed form and 16-bit activations, and its sort is not "
        "timed.",
        *(
            f"{layer}, {contender}: Humming takes {statistics.geometric_mean(by_tokens.values()):.2f} times "
            f"our time, as a geometric mean over {', '.join(map(str, by_tokens))} tokens."
            for (layer, contender), by_tokens in ratios.items()
        ),
        *(f"route, {name}: {time:.1f} us for one token" for name, time in report.router_us.items()),
    ]


def _cell(figure: float | None, decimals: int = 1) -> str:
    return "-" if figure is None else f"{figure:.{decimals}f}"


def _linear(report: Report) -> list[str]:
    if not report.linear:
        return []
    points: dict[tuple[int, int, int], dict[str, float]] = {}
    bandwidth = report.ceilings.terabytes_per_second
    for each in report.linear:
        times = points.setdefault((each.n, each.k, each.tokens), {})
        if each.is_ours and bandwidth:
            times.setdefault("bytes", each.moved_bytes / bandwidth / 1e6)
        times[each.contender] = each.microseconds
    names = list(dict.fromkeys(name for times in points.values() for name in times))
    rows = [
        [f"  {n}, {k}", str(tokens), *(f"{times[name]:.1f}" if name in times else "-" for name in names)]
        for (n, k, tokens), times in points.items()
    ]
    lines = aligned([["linear, us, cold L2: N, K", "tokens", *names], *rows])
    few = [times for (*_, tokens), times in points.items() if tokens <= _FEW_TOKENS]
    is_ours = {each.contender: each.is_ours for each in report.linear}
    for ours, peer in itertools.product(is_ours, is_ours):
        if is_ours[ours] and not is_ours[peer] and few and all({ours, peer} <= each.keys() for each in few):
            ratios = [times[peer] / times[ours] for times in few]
            lines.append(
                f"Up to {_FEW_TOKENS} tokens, {peer} takes {statistics.geometric_mean(ratios):.2f} times the "
                f"time of {ours} as a geometric mean, and at least {min(ratios):.2f} times."
            )
    return lines


def _leaderboard(report: Report) -> list[str]:
    if not report.leaderboard:
        return []
    rows = [["custom_kernel, the task's method", "tensors", "us", "error", "samples", "host us"]]
    for contender in dict.fromkeys(timing.contender for timing in report.leaderboard):
        timings = [timing for timing in report.leaderboard if timing.contender == contender]
        rows += [
            [
                f"  {contender}, {timing.shape}",
                timing.tensors,
                f"{timing.mean_us:.1f}",
                f"{timing.standard_error_us:.2f}",
                str(timing.samples),
                f"{timing.host_us:.0f}",
            ]
            for timing in timings
        ]
        if {timing.shape for timing in timings} == set(HEADLINE):
            score = statistics.geometric_mean(timing.mean_us for timing in timings)
            rows.append([f"  {contender}, geometric mean", "", f"{score:.1f}"])
    return aligned(rows, left_columns=2)


def _host(report: Report) -> list[str]:
    rows = [
        [f"  {timing.contender}", timing.shape, f"{timing.plan_run_us:.1f}", f"{timing.one_shot_us:.1f}"]
        for timing in report.host
    ]
    titles = ["Host time per call, us", "shape", "plan.run", "one-shot, new arrays"]
    return aligned([titles, *rows], left_columns=2) if rows else []


def _host_torch(report: Report) -> list[str]:
    rows = [[f"  {call}", *(f"{us:.1f}" for us in times)] for call, *times in map(astuple, report.host_torch)]
    titles = ["Host time with torch tensors, us", "1 token", "1,024", "a new count", "its mean"]
    return aligned([titles, *rows], left_columns=1) if rows else []


def _quantizer(report: Report) -> list[str]:
    rates = {(each.input, each.call): each.moved_bytes / each.microseconds / 1e6 for each in report.quantizer}
    rows = [["Quantizer", "input", "us", "TB/s", "of a copy"]]
    for each in report.quantizer:
        rate = rates[each.input, each.call]
        figures = f"{each.microseconds:.1f}", f"{rate:.2f}", f"{rate / rates[each.input, 'copy']:.0%}"
        rows.append([f"  {each.call}", each.input, *figures])
    return aligned(rows, left_columns=2) if report.quantizer else []


def _whole_model(report: Report) -> list[str]:
    rates = {each: max(each.tokens_per_second) for each in report.model}
    rows = [["Whole model, fastest round", "", "tokens/s", "x best peer", "graph breaks"]]
    for each, rate in rates.items():
        peers = [rates[other] for other in rates if other.case == each.case and not other.is_ours]
        ratio = f"{rate / max(peers):.2f}" if each.is_ours and peers else ""
        breaks = "" if each.graph_breaks is None else str(each.graph_breaks)
        rows.append([f"  {each.case}", each.contender, f"{rate:,.0f}", ratio, breaks])
    lines = aligned(rows, left_columns=2) if rates else []
    if memory := report.model_memory:
        stored, held = memory.checkpoint_bytes / 1e9, memory.gpu_bytes / 1e9
        lines.append(f"The checkpoint has {stored:.2f} GB. The GPU holds {held / stored:.2f} times as much.")
    return lines


def _remarks(report: Report) -> list[str]:
    failures = [
        f"FAILED: {failure.contender}{f' on {failure.shape}' if failure.shape else ''}: {failure.reason}"
        for failure in report.failures
    ]
    return [*(f"Note: {note}" for note in report.notes), *failures]


def _sweep(report: Report) -> list[str]:
    lines = []
    for name in dict.fromkeys(name for point in report.sweep for name in point.ours_us):
        points = [point for point in report.sweep if name in point.ours_us]
        ratios = {point: point.ours_us[name] / point.peer_us for point in points if point.peer_us}
        lines += _against_peer(name, ratios) if ratios else _alone(name, points)
        lines.append("")
    refused = Counter(
        (f"{point.gemm} (N {point.n}, K {point.k})", point.peer_refusal)
        for point in report.sweep
        if point.peer_refusal
    )
    lines += [f"Humming refused {count} points of {gemm}: {why}" for (gemm, why), count in refused.items()]
    return lines if refused else lines[:-1]


def _routings(report: Report) -> list[str]:
    if not report.routings:
        return []
    names = list(dict.fromkeys(name for each in report.routings for name in each.ours_us))
    titles = [floor_name(report.ceilings), *(name.removeprefix("nvfp4-gemm ") for name in names), "Humming"]
    rows, refusals = [["Routings, us, cold L2: E, N, K", "rows of each expert", *titles, "ratio"]], []
    for kind, of_kind in itertools.groupby(report.routings, lambda each: each.kind):
        rows.append([kind])
        for each in of_kind:
            sizes = f"{each.experts}, {each.n}, {each.k}"
            times = map(_cell, (each.floor_us, *map(each.ours_us.get, names), each.peer_us))
            ratio = max(each.ours_us.values()) / each.peer_us if each.ours_us and each.peer_us else None
            rows.append([f"  {sizes}", each.rows, *times, _cell(ratio, 2)])
            if each.peer_refusal:
                refusals.append(f"Humming refused {sizes} with {each.rows}: {each.peer_refusal}")
    return [
        *aligned(rows, left_columns=2),
        "The ratio is our longest time over Humming's default with float16 (below 1, ours is faster).",
        *refusals,
    ]


def _scaling(report: Report) -> list[str]:
    clocks = [title for clock in ("GPU", "host", "first call") for title in (clock, "then", "ratio")]
    rows = [["Scaling, us", *clocks, f"at most {_STEEPEST_GROWTH:g}"]]
    for (what, shape), of_shape in itertools.groupby(report.scaling, lambda each: (each.what, each.shape)):
        rows.append([f"Ten times the {what} of {shape}"])
        for each in of_shape:
            pairs = (each.small_us, each.large_us), each.host_us, each.first_call_us
            cells = [cell for old, new in pairs for cell in (_cell(old), _cell(new), _cell(new / old, 2))]
            is_linear = all(new <= _STEEPEST_GROWTH * old for old, new in pairs)
            rows.append([f"  {each.contender}", *cells, "ok" if is_linear else "OVER"])
    return aligned(rows) if report.scaling else []


def _against_peer(name: str, ratios: dict[SweepTiming, float]) -> list[str]:
    def summary(label: str, chosen: Sequence[float]) -> list[str]:
        figures = statistics.geometric_mean(chosen), min(chosen), max(chosen)
        slower = sum(ratio > _SLOWEST_RATIO for ratio in chosen)
        return [f"  {label}", str(len(chosen)), *(f"{figure:.2f}" for figure in figures), str(slower)]

    kinds: dict[str, list[float]] = {}
    for point in sorted(ratios, key=lambda point: (point.tokens, point.routing)):
        kinds.setdefault(f"{point.tokens} {point.routing}", []).append(ratios[point])
    summaries = [summary(*kind) for kind in (*kinds.items(), ("all", list(ratios.values())))]
    worst = [
        [
            f"  {point.gemm}, {point.tokens} {point.routing}",
            *map(str, (point.experts_hit, point.largest_m, point.n, point.k)),
            f"{point.ours_us[name]:.1f}",
            f"{point.peer_us:.1f}",
            f"{ratios[point]:.2f}",
        ]
        for point in sorted(ratios, key=lambda point: -ratios[point])[:_WORST_POINTS]
    ]
    return [
        f"Sweep: the time of {name} over that of Humming's default (below 1, ours is faster)",
        *aligned(
            [["Tokens", "points", "geometric mean", "best", "worst", f"over {_SLOWEST_RATIO}"], *summaries]
        ),
        "",
        *aligned([["Worst points", "groups", "largest M", "N", "K", "us", "Humming", "ratio"], *worst]),
    ]


def _alone(name: str, points: Sequence[SweepTiming]) -> list[str]:
    times = {(point.gemm, point.routing, point.tokens): f"{point.ours_us[name]:.1f}" for point in points}
    token_counts = sorted({point.tokens for point in points})
    rows = [
        [f"  {gemm}, {routing}", *(times.get((gemm, routing, tokens), "-") for tokens in token_counts)]
        for gemm, routing in dict.fromkeys((point.gemm, point.routing) for point in points)
    ]
    return [f"Sweep: microseconds of {name}, cold L2", *aligned([["Tokens", *map(str, token_counts)], *rows])]


def aligned(rows: Sequence[Sequence[str]], left_columns: int = 1) -> list[str]:
    """Pad cells into columns. A row of one cell is a heading, and may be of any length."""
    full_rows = [row for row in rows if len(row) > 1]
    columns = max(map(len, full_rows), default=0)
    widths = [max(len(row[i]) for row in full_rows if i < len(row)) for i in range(columns)]

    def line(row: Sequence[str]) -> str:
        cells = enumerate(zip(row, widths, strict=False))
        return "  ".join(cell.ljust(w) if i < left_columns else cell.rjust(w) for i, (cell, w) in cells)

    return [(line(row) if len(row) > 1 else row[0]).rstrip() for row in rows]
