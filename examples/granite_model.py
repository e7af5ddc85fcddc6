"""Quantize IBM's Granite 3.1 1B-A400M to NVFP4, generate text, and see what that does to its perplexity.

    python examples/granite_model.py  # downloads 2.7 GB, and writes 0.8 GB to a temporary folder

It needs the `transformers` extra. With no GPU it expands the 4-bit weights again, and runs them on the CPU.
"""

import argparse
import subprocess
import sys
import tempfile
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from nvfp4_gemm.transformers import load_model

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "In two sentences, what is a mixture-of-experts model?"
TEXT = """\
A computer stores a real number as a sign, an exponent and a fraction. The more bits it gives to the \
fraction, the closer the stored number lies to the true one, and the more bits it gives to the exponent, \
the wider the range of numbers that it can hold. For many years, scientific programs used sixty-four bits \
for each number, because small errors can grow over millions of steps. Neural networks turned out to be far \
more forgiving. They are trained on noisy data, and a small error in one weight is usually hidden by the \
thousands of others that contribute to the same sum.

This matters because the speed of a language model is often limited by memory rather than by arithmetic. \
To produce a single word, the processor must read every weight that the model uses, and it does very little \
work with each one. If the weights take a quarter of the space, they can be read in a quarter of the time. \
Four bits can represent only sixteen different values, however, so the weights are divided into small \
blocks, and each block is given a scale of its own. A single large value then affects only its neighbors, \
and the rest of the matrix keeps its precision.

A mixture of experts saves time in a different way. Each layer contains many small networks, and a router \
chooses a few of them for every token. The model can therefore have a very large number of parameters while \
using only a fraction of them at each step. The price is that all of the experts must be kept in memory, \
since any of them may be needed for the next token. For this reason the two ideas work well together: the \
experts account for most of the size of the model, and storing them in four bits allows it to fit on a \
single graphics card."""


@torch.no_grad()
def perplexity(model: Any, ids: torch.Tensor) -> float:
    ids = ids.to(model.device)
    return float(model(ids, labels=ids).loss.exp())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="another chat model's name or folder")
    parser.add_argument("--experts-only", action="store_true", help="leave attention in 16 bits")
    args = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        print("There is no GPU, so this uses dequantize=True: the same weights, but none of our kernels.")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids

    with tempfile.TemporaryDirectory() as folder:
        options = ["--experts-only"] if args.experts_only else []
        subprocess.run(
            [sys.executable, "-m", "nvfp4_gemm", "quantize", args.model, folder, *options], check=True
        )
        model = load_model(folder, dequantize=not has_gpu)
    print(f"\n{QUESTION}")
    chat = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**inputs.to(model.device), max_new_tokens=80, do_sample=False, streamer=streamer)
    quantized, device = perplexity(model, ids), model.device

    del model
    original = perplexity(
        AutoModelForCausalLM.from_pretrained(args.model, device_map=device, use_kernels=False), ids
    )
    print(
        f"\nPerplexity on {ids.numel()} tokens: {original:.2f} originally, and {quantized:.2f} in NVFP4 "
        f"({quantized / original - 1:+.1%})."
    )


if __name__ == "__main__":
    main()
