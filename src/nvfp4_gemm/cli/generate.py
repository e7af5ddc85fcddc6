"""Run an FP4 checkpoint on a prompt, stream its text, and give the tokens a second.

The text goes to standard output, and all else to standard error. It needs the `transformers` extra.
"""

import argparse
import sys

from nvfp4_gemm.cli.bench import positive
from nvfp4_gemm.compiler.architectures import ARCHITECTURES
from nvfp4_gemm.planning.problem import PRECISIONS
from nvfp4_gemm.runtime.driver import NoGpuError
from nvfp4_gemm.simulator import Simulator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint's folder, or its name on Hugging Face")
    parser.add_argument(
        "prompt", metavar="PROMPT", help="a user's message, or for a base model the text to go on from"
    )
    parser.add_argument("--max-new-tokens", type=positive, default=256, metavar="N", help="default: 256")
    parser.add_argument(
        "--raw", action="store_true", help="do not put the prompt into the model's chat template"
    )
    parser.add_argument("--precision", choices=PRECISIONS, default="exact", help="fp8 needs an H100 or H200")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--dequantize",
        action="store_true",
        help="expand the weights and use none of our kernels, as a CPU can",
    )
    instead.add_argument(
        "--simulate",
        choices=ARCHITECTURES,
        metavar="ARCH",
        help="run the kernels in the simulator, for a tiny model",
    )


def run(args: argparse.Namespace) -> int:
    try:
        from nvfp4_gemm.transformers.generation import generate
    except ImportError as error:
        raise RuntimeError(
            f"It needs transformers ({error}). Run: pip install 'nvfp4-gemm[transformers]'"
        ) from None

    options = {"device": args.simulate and Simulator(args.simulate), "dequantize": args.dequantize}
    try:
        device, prompt_tokens, seconds = generate(
            args.model, args.prompt, args.max_new_tokens, args.raw, precision=args.precision, **options
        )
    except NoGpuError as error:
        cause = error.reason.partition(". ")[0]  # the remedies after it are for Python
        raise RuntimeError(
            f"No GPU can be used: {cause}. With --dequantize, the model runs on the CPU."
        ) from None
    where = f"the {args.simulate} simulator" if args.simulate else device + ", dequantized" * args.dequantize
    summary = f"On {where}: the first token took {seconds[0]:.2f} s after a prompt of {prompt_tokens}"
    if later := len(seconds) - 1:
        summary += f", and {later} more came at {later / (seconds[-1] - seconds[0]):.1f} tokens a second"
    print(f"{summary}.", file=sys.stderr)
    return 0
