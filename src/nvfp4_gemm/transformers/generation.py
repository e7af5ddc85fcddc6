"""Streams a model's answer to standard output, for `nvfp4-gemm generate`."""

import time
from typing import Any, NamedTuple

import transformers

from nvfp4_gemm.transformers.loading import folder_or_name, load_model


class Generation(NamedTuple):
    device: str
    prompt_tokens: int
    token_seconds: list[float]  # when each new token came, from the start


class _TimingStreamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # of the prompt, and then of each token

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def generate(path: str, prompt: str, max_new_tokens: int, is_raw: bool, **options: Any) -> Generation:
    """`options` go to `load_model`. Sampling follows the model's generation_config.json."""
    # A missing tokenizer is found before the weights are read.
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_or_name(path))
    if tokenizer.chat_template and not is_raw:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    if not (prompt_tokens := inputs["input_ids"].numel()):
        raise ValueError(
            f"PROMPT has no tokens. Give some text, and check that {path} has its tokenizer's files."
        )
    model, streamer = load_model(path, **options), _TimingStreamer(tokenizer)
    model.generate(**inputs.to(model.device), max_new_tokens=max_new_tokens, streamer=streamer)
    start, *times = streamer.times
    return Generation(str(model.device), prompt_tokens, [each - start for each in times])
