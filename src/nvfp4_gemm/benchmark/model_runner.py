"""The random model of `--whole-model`, and one contender's runs of it."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from nvfp4_gemm.transformers import load_model

# Qwen3-30B-A3B's widths, with an eighth of its layers and about an eighth of its words.
SIZES = {
    "num_hidden_layers": 6,
    "vocab_size": 19200,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
PROMPT_TOKENS, UNTIMED_STEPS, CACHE_TOKENS = 64, 3, 128
OURS = "nvfp4-gemm"
# transformers' implementations of experts that need no other package.
PEERS = ("grouped_mm", "batched_mm")


class Case(NamedTuple):
    name: str
    batch: int
    steps: int  # of decoding, or none for a prefill
    prompt_tokens: int = PROMPT_TOKENS
    is_compiled: bool = False


def write_checkpoint(folder: Path) -> int:
    """Write ModelOpt's weight-only format, and return its bytes. The weights' deviation is about 0.02."""
    config = transformers.Qwen3MoeConfig(**SIZES, norm_topk_prob=True, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {
            name: each.shape for name, each in transformers.Qwen3MoeForCausalLM(config).state_dict().items()
        }
    torch.manual_seed(0)
    shards: dict[str, dict[str, torch.Tensor]] = {}
    made: dict[str, dict[str, torch.Tensor]] = {}

    def matrix(module: str, n: int, k: int) -> dict[str, torch.Tensor]:
        """Every layer gets the same values, which saves time. Each still has its own memory and router."""
        if (role := module.split(".", 3)[3]) not in made:
            words = torch.empty(n, k // 16, dtype=torch.int64).random_(-(2**63), None)
            scales = torch.randint(0x30, 0x40, words.shape, dtype=torch.uint8).view(torch.float8_e4m3fn)
            made[role] = {
                "weight": words.view(torch.uint8),
                "weight_scale": scales,
                "weight_scale_2": torch.tensor(0.006),
            }
        return {f"{module}.{key}": tensor for key, tensor in made[role].items()}

    for name, shape in shapes.items():
        module, _, last = name.rpartition(".")
        layer = name.split(".")[2] if ".layers." in name else "rest"
        tensors = shards.setdefault(f"model-{layer}.safetensors", {})
        if module.endswith("experts"):
            for part in (parts := last.removesuffix("_proj").split("_")):
                for expert in range(shape[0]):
                    tensors |= matrix(f"{module}.{expert}.{part}_proj", shape[1] // len(parts), shape[2])
        elif module.endswith("_proj"):
            tensors |= matrix(module, *shape)
        elif "norm" in module:
            tensors[name] = torch.ones(shape, dtype=torch.bfloat16)
        else:
            # Large embeddings keep tokens unlike each other, so that they choose different experts.
            tensors[name] = torch.randn(shape).mul_(4 if "embed" in module else 0.02).bfloat16()
    config.save_pretrained(folder)
    index = {"metadata": {}, "weight_map": {name: file for file in shards for name in shards[file]}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A16_NVFP4"}}))
    for file, tensors in shards.items():
        save_file(tensors, folder / file, {"format": "pt"})
    return sum((folder / file).stat().st_size for file in shards)


class _Clock:
    """A logits processor that notes the time before and after the timed steps.

    transformers reads a processor's signature in every step. For a plain function, that takes over 0.1 ms.
    """

    def __init__(self, now: Callable[[], float], first_length: int, steps: int) -> None:
        self._now, self._lengths = now, (first_length, first_length + steps)
        self.times: list[float] = []

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if ids.shape[1] in self._lengths:
            self.times.append(self._now())
        return scores


class Runner:
    """`contender` is `OURS`, or the implementation with which the same weights decode in bfloat16."""

    def __init__(self, folder: Path, contender: str, device: Any = None) -> None:
        transformers.logging.disable_progress_bar()
        self.model = load_model(folder, device, dequantize=contender != OURS)
        self._caches: dict[Case, Any] = {}
        if contender != OURS:
            # `generate` swaps `grouped_mm` for `batched_mm` unless it goes by another name. Prompts always
            # take `grouped_mm`, because `batched_mm` copies an expert's weights for each of its tokens.
            for_prompts, for_steps = ALL_EXPERTS_FUNCTIONS["grouped_mm"], ALL_EXPERTS_FUNCTIONS[contender]

            def experts(module: Any, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
                return (for_steps if len(x) < PROMPT_TOKENS else for_prompts)(module, x, *routing)

            ALL_EXPERTS_FUNCTIONS.register(f"decode_by_{contender}", experts)
            self.model.set_experts_implementation(f"decode_by_{contender}")

    @torch.no_grad()
    def logits(self) -> torch.Tensor:
        return self.model(self._prompts(1, PROMPT_TOKENS)).logits[0].float()

    @torch.no_grad()
    def tokens_per_second(self, case: Case) -> float:
        prompts = self._prompts(case.batch, case.prompt_tokens)
        if not case.steps:
            for _ in range(2):  # the first follows another contender's turn
                start = self._now()
                self.model(prompts, logits_to_keep=1)
            return prompts.numel() / (self._now() - start)

        clock = _Clock(self._now, case.prompt_tokens + UNTIMED_STEPS, case.steps)
        self.model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=UNTIMED_STEPS + case.steps + 1,
            logits_processor=[clock],
            past_key_values=self._static_cache(case) if case.is_compiled else None,
        )
        start, end = clock.times
        return case.batch * case.steps / (end - start)

    def _static_cache(self, case: Case) -> Any:
        """For a new one, torch would record its graph again."""
        if case not in self._caches:
            self._caches[case] = transformers.StaticCache(self.model.config, CACHE_TOKENS)
        cache = self._caches[case]
        cache.reset()
        return cache

    def _prompts(self, batch: int, tokens: int) -> torch.Tensor:
        random = torch.Generator().manual_seed(0)
        return torch.randint(self.model.config.vocab_size, (batch, tokens), generator=random).to(
            self.model.device
        )

    def _now(self) -> float:
        if self.model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()
