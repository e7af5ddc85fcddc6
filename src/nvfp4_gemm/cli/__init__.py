"""The `nvfp4-gemm` command.

Each subcommand is a module of this package that `COMMANDS` names. It has `add_arguments(parser)` and
`run(args) -> int`, and the first line of its docstring is its help.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from nvfp4_gemm.benchmark.results import installed_version

COMMANDS = ("info", "demo", "check", "bench", "build", "inspect", "quantize", "generate", "report")

_PROGRAM = "nvfp4-gemm"
_FAILED = 1
_MISUSED = 2
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return the exit status."""
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        return int(args.run(args))
    # The library's refusals explain themselves, and a traceback would bury them.
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        print(f"{_PROGRAM} {args.command}: error: {error}", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=_PROGRAM, description="Grouped NVFP4 GEMM for Mixture-of-Experts models.")
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {installed_version(_PROGRAM)}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        description = module.__doc__ or ""
        subparser = subparsers.add_parser(name, help=description.partition("\n")[0], description=description)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser
