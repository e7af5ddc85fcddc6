"""Tiny checkpoints, each with a twin in float32 from a decoder that shares no code with the library."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import torch
import transformers
from export.models import quantize, read_checkpoint, read_config, read_tensors
from export.tiny_models import tiny_model
from safetensors.numpy import save_file

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PROMPT = torch.tensor([[5, 81, 17], [40, 3, 66]])
# With weights of this size every layer matters to the logits, which the default of 0.02 would hide.
SETTINGS = {"initializer_range": 0.125}
# Of the largest logit. Each of a few dozen steps rounds to 11 bits in float16, or to 8 in bfloat16.
TOLERANCES = {torch.float16: 2**-8, torch.bfloat16: 2**-5}


def decoded(data, scales, global_scale):
    values = E2M1[np.stack([data & 15, data >> 4], axis=-1)].reshape(*data.shape[:-1], -1)
    block_scales = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return values * block_scales.repeat(values.shape[-1] // scales.shape[-1], axis=-1) * global_scale


def write_checkpoint(root, family, *options, **settings):
    """Return the folder. The 16-bit model is beside it, as "source"."""
    tiny_model(family, **SETTINGS | settings).save_pretrained(root / "source")
    return quantize(root / "source", root / "fp4", *options)


def expanded_model(folder):
    """Put the decoded matrices back into the source's tensors, and let transformers load those."""
    quantized, _ = read_checkpoint(folder)
    matrices = {module: decoded(*arrays) for module, arrays in quantized.items()}
    alternates = read_config(folder)["model_type"] == "gpt_oss"

    def stack(prefix, name, experts):
        parts = ("gate", "up") if name in ("gate_up_proj", "input_linear") else ("down",)
        found = np.array([[matrices[f"{prefix}.experts.{e}.{part}_proj"] for part in parts] for e in experts])
        return (found.swapaxes(1, 2) if alternates else found).reshape(len(found), -1, found.shape[-1])

    tensors = {}
    for name, values in read_tensors(folder.with_name("source")).items():
        if found := re.fullmatch(r"(.*)\.experts\.(gate_up_proj|down_proj)", name):  # gpt-oss and Llama-4
            values = stack(*found.groups(), range(len(values))).swapaxes(1, 2)
        elif found := re.fullmatch(r"(.*)\.(input_linear|output_linear)\.weight", name):  # Granite
            values = stack(*found.groups(), range(len(values)))
        tensors[name] = matrices.get(name.removesuffix(".weight"), values)
    return plain_model(folder.with_name("source"), tensors)


def plain_model(source, tensors):
    folder = source.with_name("expanded")
    folder.mkdir(exist_ok=True)
    shutil.copy(source / "config.json", folder)
    save_file(
        {name: np.array(each, np.float32, order="C") for name, each in tensors.items()},
        folder / "model.safetensors",
    )
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, use_kernels=False
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(read_config(folder) | changes))


@torch.no_grad()
def logits_of(model, prompt=PROMPT):
    return model(prompt.to(model.device)).logits.float().cpu()


def error_of(found, expected):
    return float((found - expected).abs().max() / expected.abs().max())


def assert_same_logits(model, expected_model, prompt=PROMPT):
    error = error_of(logits_of(model, prompt), logits_of(expected_model, prompt))
    print(f"The logits are off by {error:.2%} of the largest.")
    assert error < TOLERANCES[model.dtype]
