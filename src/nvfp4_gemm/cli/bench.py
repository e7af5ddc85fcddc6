"""Time the kernels on this GPU, beside its measured floor and every installed peer.

Results go to standard output and progress to standard error. The exit status is 1 if one of our own
kernels fails or is wrong, or a file cannot be written. A peer that fails is only reported.
"""

import argparse
import contextlib
import itertools
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import cupy

from nvfp4_gemm.benchmark import (
    comparison,
    host_time,
    leaderboard,
    linear,
    model,
    moe,
    quantizer,
    routings,
    scaling,
    stacked,
    sweep,
)
from nvfp4_gemm.benchmark.contenders import FORMS, Request, Setting
from nvfp4_gemm.benchmark.problems import HEADLINE, SHAPES, VALUE_BYTES, release_memory
from nvfp4_gemm.benchmark.results import Progress, Report, hardware, versions
from nvfp4_gemm.benchmark.sweep import LAYERS, TOKENS
from nvfp4_gemm.benchmark.table import render
from nvfp4_gemm.checking.models import MODELS
from nvfp4_gemm.kernels.dispatch import KERNELS, refusal
from nvfp4_gemm.planning.problem import PRECISIONS
from nvfp4_gemm.runtime.cuda import cuda_device
from nvfp4_gemm.runtime.device import Device, DeviceFacts
from nvfp4_gemm.runtime.driver import why_no_gpu

# In the order in which they run. Each module has `run(request, device, progress)`.
_SECTIONS = {
    "compare": comparison,
    "routings": routings,
    "scaling": scaling,
    "sweep": sweep,
    "moe": moe,
    "linear": linear,
    "leaderboard": leaderboard,
    "host": host_time,
    "quantizer": quantizer,
    "whole_model": model,
}
# --sweep runs these too.
_PARTS_OF_THE_SWEEP = ("routings", "scaling")
# The others record CUDA graphs, which the default stream cannot.
_ON_THE_DEFAULT_STREAM = ("leaderboard", "host", "whole_model")
# The activation types of the sections that do not default to nvfp4.
_DEFAULT_TYPES = {
    **{section: list(VALUE_BYTES) for section in ("sweep", *_PARTS_OF_THE_SWEEP)},
    "moe": ["float16", "nvfp4"],
    "linear": ["bfloat16"],
    "quantizer": ["bfloat16"],
}
_DEFAULT_KERNEL = "default"
_FP8_METHOD = (
    "Times include the rounding of the 16-bit activations. Results are checked against the product of the "
    "rounded operands. The floor is still that of the float16 rate. In the comparison, Humming multiplies "
    "MXFP4 weights with the same codes, and the same activations limited to 7 and rounded beforehand, so "
    "that its own rounding changes nothing. In the other sections the peers stay in 16 bits."
)
# The sections that use each of these options.
_USERS = {
    "shapes": ("compare", "leaderboard", "host"),
    "form": ("compare", "host"),
    "models": ("sweep",),
    "tokens": ("sweep", "moe", "linear", "quantizer"),
    "computed-scales": ("moe",),
    "precision": ("compare", "moe", "linear"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sections = parser.add_argument_group("what to measure (any of these; with none, --compare)")
    sections.add_argument("--compare", action="store_true", help="GPU time, beside the floor and the peers")
    sections.add_argument(
        "--sweep",
        action="store_true",
        help="expert_gemm on real models' shapes beside Humming, with --routings and --scaling",
    )
    sections.add_argument(
        "--routings", action="store_true", help="routings that are hard to schedule, beside Humming"
    )
    sections.add_argument(
        "--scaling", action="store_true", help="GPU and host time of ten times the groups or the tokens"
    )
    sections.add_argument("--moe", action="store_true", help="whole MoE layers, beside the floor and Humming")
    sections.add_argument(
        "--leaderboard", action="store_true", help="custom_kernel, with the GPU MODE task's timing method"
    )
    sections.add_argument("--host", action="store_true", help="host time of plan.run and of one-shot calls")
    sections.add_argument("--quantizer", action="store_true", help="quantize and dequantize, beside a copy")
    sections.add_argument("--linear", action="store_true", help="dense layers, beside Humming and torch")
    sections.add_argument(
        "--whole-model",
        action="store_true",
        help="load_model's tokens a second, beside transformers in bfloat16",
    )

    cases = parser.add_argument_group("cases (every combination of the values given is measured)")
    for option, choices, default in (
        ("--shapes", list(SHAPES), "all"),
        ("--kernel", [_DEFAULT_KERNEL, *KERNELS], "the library's choice"),
        (
            "--activations",
            list(VALUE_BYTES),
            "nvfp4; for --sweep and its parts, all; for --moe, float16 and nvfp4; for --linear and "
            "--quantizer, and beside FP8, bfloat16",
        ),
        ("--precision", list(PRECISIONS), "exact; only --compare, --moe and --linear have fp8"),
        ("--form", list(FORMS), "grouped"),
    ):
        help_text = f"one or more of {', '.join(choices)} (default: {default})"
        cases.add_argument(
            option, action="extend", nargs="+", choices=choices, metavar="NAME", help=help_text
        )
    cases.add_argument("--raw", action="store_true", help="use blocked-scale weights without prepared()")
    cases.add_argument(
        "--models",
        action="extend",
        nargs="+",
        type=_layer,
        metavar="NAME",
        help=f"for --sweep: any of {', '.join(MODELS)}, with /2, /4 or /8 for a tensor-parallel slice "
        "(default: one model of each size, and four slices)",
    )
    cases.add_argument(
        "--tokens",
        action="extend",
        nargs="+",
        type=positive,
        metavar="N",
        help=f"for --sweep (default: {' '.join(map(str, TOKENS))}), --moe, "
        f"--linear (default: {' '.join(map(str, linear.TOKENS))}) and --quantizer "
        f"(default: {quantizer.TOKENS})",
    )
    cases.add_argument(
        "--computed-scales", action="store_true", help="for --moe: W4A4 computes its scales on each call"
    )

    parser.add_argument("--no-peers", action="store_true", help="import neither Humming nor torch")
    parser.add_argument(
        "--rounds",
        type=positive,
        metavar="N",
        help=f"bursts for each contender (default: {comparison.ROUNDS}; for --sweep and its parts, "
        f"{stacked.ROUNDS}; for --moe, {moe.ROUNDS}; for --linear, {linear.ROUNDS}; "
        f"for --quantizer, {quantizer.ROUNDS}; "
        f"for --whole-model, {model.ROUNDS})",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample, and the method")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    implied = _PARTS_OF_THE_SWEEP if args.sweep else ()
    sections = [name for name in _SECTIONS if getattr(args, name) or name in implied] or ["compare"]
    shapes = [SHAPES[name] for name in dict.fromkeys(args.shapes or SHAPES)]
    _refuse_unused_options(args, sections)
    _check_outputs(args.json, args.chart)
    if reason := why_no_gpu():
        raise RuntimeError(
            f"There is no GPU to time: {reason}. `nvfp4-gemm demo` runs a kernel in the simulator instead."
        )
    device = cuda_device()
    report = Report(hardware(device.facts), versions())

    def request(section: str) -> Request:
        precisions = (args.precision if section in _USERS["precision"] else None) or ["exact"]
        types = args.activations or (
            ["bfloat16"] if "fp8" in precisions else _DEFAULT_TYPES.get(section, ["nvfp4"])
        )
        forms = (args.form or FORMS[:1]) if section in _USERS["shapes"] else ["expert"]
        if section == "linear":
            forms = ["linear"]
        exact = _settings(args, types, forms, device.facts, report)
        settings = exact if "exact" in precisions else []
        if "fp8" in precisions:
            settings = settings + _fp8_settings(exact, device.facts, report)
        tokens = args.tokens and list(dict.fromkeys(args.tokens))
        return Request(
            settings, shapes, args.rounds, not args.no_peers, args.models, tokens, args.computed_scales
        )

    requests = {section: request(section) for section in sections}
    try:
        _measure(requests, device, Progress(report))
    except BaseException as error:
        report.notes.append(f"The run ended early, with {type(error).__name__}.")
        raise
    finally:
        # Files first: printing fails if the reader of a pipe has left.
        is_written = _write_outputs(report, args.json, args.chart)
        print(render(report), flush=True)
    return 0 if is_written and not any(failure.is_ours for failure in report.failures) else 1


def _measure(requests: Mapping[str, Request], device: Device, progress: Progress) -> None:
    with device.activated():
        stream = cupy.cuda.Stream()
        for section, request in requests.items():
            with contextlib.nullcontext() if section in _ON_THE_DEFAULT_STREAM else stream:
                _SECTIONS[section].run(request, device, progress)
                release_memory()
    progress.say("done")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number from 1 up")
    return int(text)


def _layer(text: str) -> str:
    if text not in LAYERS:
        raise argparse.ArgumentTypeError(
            f"{text!r} must be one of {', '.join(MODELS)}, with /2, /4 or /8 after it for a slice"
        )
    return text


def _refuse_unused_options(args: argparse.Namespace, sections: Sequence[str]) -> None:
    for option, users in _USERS.items():
        if getattr(args, option.replace("-", "_")) and not set(users) & set(sections):
            flags = " or ".join(f"--{user}" for user in users)
            raise ValueError(f"--{option} applies only to {flags}. Add that, or omit --{option}.")
    if args.chart is not None and "compare" not in sections:
        raise ValueError("--chart draws the times of --compare. Add that, or omit --chart.")
    if "leaderboard" in sections and not set(args.shapes or SHAPES) & set(HEADLINE):
        raise ValueError(f"--leaderboard has only the shapes {', '.join(HEADLINE)}. Add one to --shapes.")
    if args.raw and "moe" in sections:
        raise ValueError("--moe compares a layer with GEMMs on prepared weights like its own. Omit --raw.")
    if args.computed_scales and "nvfp4" not in (args.activations or ["nvfp4"]):
        raise ValueError("--computed-scales applies only to W4A4. Add nvfp4 to --activations.")
    if "quantizer" in sections and "nvfp4" in (args.activations or []):
        raise ValueError("--quantizer takes 16-bit inputs. Omit nvfp4 from --activations.")
    if list(sections) == ["quantizer"] and (args.kernel or args.raw):
        raise ValueError("--quantizer runs no GEMM. Omit --kernel and --raw.")
    if list(sections) == ["whole_model"] and (args.kernel or args.raw or args.activations):
        raise ValueError("--whole-model uses load_model's defaults. Omit --kernel, --raw and --activations.")
    if list(sections) == ["leaderboard"] and (args.activations or args.form or args.raw):
        raise ValueError("--leaderboard takes the task's own operands. Omit --activations, --form and --raw.")


def _settings(
    args: argparse.Namespace, types: Sequence[str], forms: Sequence[str], facts: DeviceFacts, report: Report
) -> list[Setting]:
    """Leave out, with a note, a kernel's activation types that it lacks. It must have one of them."""
    settings = []
    for name in dict.fromkeys(args.kernel or [_DEFAULT_KERNEL]):
        kernel = None if name == _DEFAULT_KERNEL else name
        reasons = {each: kernel and refusal(kernel, facts, each) for each in types}
        if all(reasons.values()):
            reason = next(iter(reasons.values()))
            raise ValueError(f"--kernel {name} cannot run: {reason}. `nvfp4-gemm info` lists those that can.")
        notes = [f"{name} was not run on {each}: {why}." for each, why in reasons.items() if why]
        report.notes += [note for note in notes if note not in report.notes]
        runnable = [each for each, why in reasons.items() if not why]
        for activations, form in itertools.product(runnable, dict.fromkeys(forms)):
            settings.append(Setting(kernel, activations, form, args.raw))
    return settings


def _fp8_settings(exact: Sequence[Setting], facts: DeviceFacts, report: Report) -> list[Setting]:
    """Take those of the exact settings that have FP8. There must be one."""
    reasons = [refusal(each.kernel or "hopper", facts, each.activations, "fp8") for each in exact]
    if all(reasons):
        raise ValueError(f"--precision fp8 cannot run: {reasons[0]}. Omit it.")
    report.method["fp8"] = _FP8_METHOD
    return [each._replace(precision="fp8") for each, why in zip(exact, reasons, strict=True) if not why]


def _check_outputs(json_path: Path | None, chart_path: Path | None) -> None:
    if json_path is not None:
        _check_writable("--json", json_path)
    if chart_path is None:
        return
    try:
        from nvfp4_gemm.benchmark.chart import SUFFIXES
    except ImportError as error:
        raise ValueError(
            f"--chart needs matplotlib ({error}). Run: pip install 'nvfp4-gemm[chart]'"
        ) from None
    if chart_path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"--chart {chart_path} must end in one of {', '.join(SUFFIXES)}. Rename it.")
    _check_writable("--chart", chart_path)
    if json_path is not None and json_path.resolve() == chart_path.resolve():
        raise ValueError(f"--json and --chart are both {chart_path}. Give each its own file.")


def _write_outputs(report: Report, json_path: Path | None, chart_path: Path | None) -> bool:
    """Return whether every file was written. JSON that could not be goes to standard output."""
    document = json.dumps(report.as_json(), indent=1)
    is_saved = is_whole = True
    if json_path is not None:
        try:
            json_path.write_text(document + "\n", encoding="utf-8")
        except OSError as error:
            _complain(json_path, error)
            is_saved = is_whole = False
    if chart_path is not None:
        from nvfp4_gemm.benchmark.chart import write_chart

        try:
            write_chart(report, chart_path)
        except (OSError, ValueError) as error:
            _complain(chart_path, error)
            is_whole = False
    if not is_saved:
        print(document, end="\n\n")
    return is_whole


def _check_writable(option: str, path: Path) -> None:
    """Only opening a file tells for sure. One that exists keeps its contents, and a new one is removed."""
    existed = os.path.lexists(path)
    try:
        path.open("ab").close()
    except OSError as error:
        raise ValueError(
            f"{option} {path} cannot be written ({error.strerror}). Choose another path."
        ) from None
    if not existed:
        path.unlink()


def _complain(path: Path, error: Exception) -> None:
    print(f"{path} could not be written: {error}", file=sys.stderr)
