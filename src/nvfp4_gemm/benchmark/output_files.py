"""The files that a run writes: refused before it starts, or else written without losing its results."""

import json
import os
import sys
from pathlib import Path

from nvfp4_gemm.benchmark.results import Report


def check_outputs(json_path: Path | None, chart_path: Path | None) -> None:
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


def write_outputs(report: Report, json_path: Path | None, chart_path: Path | None) -> bool:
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
