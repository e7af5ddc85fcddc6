"""Print what W4A16, FP8 and W4A4 cost in accuracy, on the expert layers of IBM's Granite 3.1 1B-A400M.

    python examples/granite_precisions.py TEXT_FILE  # downloads 2.7 GB; needs transformers, and no GPU

The unquantized model reads the text in float32. Each layer's real inputs and routing then go through
`reference.moe` with NVFP4 weights, so these are the errors of each arithmetic's roundings, with exact sums.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
import transformers

import nvfp4_gemm as nv

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODES: dict[str, dict[str, Any]] = {
    "W4A16": {},
    "FP8": {"precision": "fp8"},
    "W4A4": {"quantize_activations": True},
}


def print_errors(label: str, experts: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    x, expert_ids, expert_weights = (each.numpy() for each in inputs)
    stacks = *experts.gate_up_proj.chunk(2, dim=1), experts.down_proj
    weights = [nv.quantize(stack.detach().numpy(), scale_layout="rows") for stack in stacks]
    original, errors = output.numpy(), []
    for keywords in MODES.values():
        y, _ = nv.reference.moe(
            x.astype(ml_dtypes.bfloat16), expert_ids, expert_weights, *weights, **keywords
        )
        errors.append(np.mean(np.linalg.norm(y - original, axis=1) / np.linalg.norm(original, axis=1)))
    print(f"{label:<6}", *(f"{error:>7.1%}" for error in errors), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a file for the model to read")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a local folder")
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 8, 16, 23], help="default: 0 8 16 23")
    parser.add_argument(
        "--tokens", type=int, default=256, help="how many of the text's to read (default: 256)"
    )
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids[:, : args.tokens]
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for layer in args.layers:
        experts = model.model.layers[layer].block_sparse_moe.experts
        experts.register_forward_hook(functools.partial(print_errors, str(layer)))
    print(f"The mean over {ids.numel()} tokens of |y - original| / |original|, in the L2 norm")
    print("layer ", *(f"{name:>7}" for name in MODES))
    with torch.no_grad():
        model(ids)


if __name__ == "__main__":
    main()
