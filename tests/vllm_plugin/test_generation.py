"""`vllm.LLM` on a tiny Qwen3-MoE, beside `load_model`. Each case starts vLLM, so run them with `-n 6`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from export.models import FORMATS, quantize
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from vllm_plugin.generate import MODES, NEW_TOKENS

pytestmark = pytest.mark.gpu

LAYERS, EXPERTS, HIDDEN = 2, 8, 256
# No batch has a captured size, so vLLM pads every one.
PROMPTS = [[3, 17, 99, 4, 60], [120, 8, 8, 41, 77, 15, 2, 101, 33], [64, 25]]
# bfloat16 moves this model's log-probabilities by 0.05, and the two programs round in different places.
TOLERANCE = 0.1


def save_model(folder):
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=128,
        hidden_size=HIDDEN,
        moe_intermediate_size=128,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        initializer_range=0.05,
    )
    model = Qwen3MoeForCausalLM(config).requires_grad_(False)
    # Each token names its two experts so clearly that no rounding can change the router's choice.
    embeddings = model.model.embed_tokens.weight.normal_(0, 0.5)
    embeddings[:, :EXPERTS] = 8 * (torch.rand(len(embeddings), EXPERTS).argsort() < 2)
    for shift, layer in enumerate(model.model.layers):
        layer.mlp.gate.weight.copy_(torch.eye(EXPERTS, HIDDEN).roll(shift, dims=0))
        layer.mlp.experts.down_proj *= 3  # so that the experts count for more than attention
    model.bfloat16().save_pretrained(folder)
    return folder


def generate(checkpoint, mode, folder):
    arguments = [checkpoint, mode, json.dumps(PROMPTS), folder / "results.json"]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "VLLM_CACHE_ROOT": str(folder / "cache")}
    subprocess.run([sys.executable, "-m", "vllm_plugin.generate", *arguments], env=environment, check=True)
    return json.loads(arguments[-1].read_text())


@torch.inference_mode()
def log_probabilities(model, generated):
    sequences = [prompt + tokens[:-1] for prompt, tokens in zip(PROMPTS, generated, strict=True)]
    logits = [model(torch.tensor([each], device=model.device)).logits[0, -NEW_TOKENS:] for each in sequences]
    return torch.stack(logits).float().log_softmax(dim=-1).cpu()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("format", FORMATS)
def test_log_probabilities_match_load_models(format, mode, tmp_path):
    from nvfp4_gemm.transformers import load_model

    checkpoint = quantize(save_model(tmp_path / "source"), tmp_path / "fp4", "--format", format)
    found = generate(checkpoint, mode, tmp_path)
    assert found["our_modules"] == {"Experts": LAYERS, "Linear": 2 * LAYERS}
    assert (found["compilations"] > 0) == (mode == "compiled")
    assert found["replays"] == 0 if mode == "eager" else found["replays"] >= NEW_TOKENS

    model, theirs = load_model(checkpoint), torch.tensor(found["log_probabilities"])
    error = (theirs - log_probabilities(model, found["tokens"])).abs().max()
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda module, inputs, y: torch.zeros_like(y))
    error_without_experts = (theirs - log_probabilities(model, found["tokens"])).abs().max()
    print(f"{format}, {mode}: {error:.4f}, and {error_without_experts:.2f} without the experts")
    assert error < TOLERANCE < error_without_experts / 10
