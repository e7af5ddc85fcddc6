"""Streams a model's answer to standard output, for `nvfp4-gemm generate`."""

import time
from typing import Any, NamedTuple

import jinja2
import transformers

from nvfp4_gemm import CheckpointError
from nvfp4_gemm.transformers.errors import reading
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
    tokenizer = _tokenizer(folder_or_name(path))
    inputs = _tokenized(prompt, tokenizer, is_raw)
    model, streamer = load_model(path, **options), _TimingStreamer(tokenizer)
    largest, rows = int(inputs["input_ids"].max()), len(model.get_input_embeddings().weight)
    if largest >= rows:
        raise CheckpointError(
            f"{path}: its tokenizer gives token {largest}, but the model has only {rows}. "
            "Check that they belong together."
        )
    model.generate(**inputs.to(model.device), max_new_tokens=max_new_tokens, streamer=streamer)
    start, *times = streamer.times
    return Generation(str(model.device), inputs["input_ids"].numel(), [each - start for each in times])


def _tokenizer(path: str) -> Any:
    with reading(path, "config.json, tokenizer.json and tokenizer_config.json"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    # For some families, transformers makes an empty tokenizer when the files are missing.
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        raise CheckpointError(f"{path}: its tokenizer has no vocabulary. Check that tokenizer.json is there.")
    return tokenizer


def _tokenized(prompt: str, tokenizer: Any, is_raw: bool) -> Any:
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"PROMPT is not UTF-8 at character {error.start + 1}. Convert it.") from None
    if tokenizer.chat_template and not is_raw:
        messages = [{"role": "user", "content": prompt}]
        try:
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        except jinja2.TemplateError as error:
            raise ValueError(f"The model's chat template failed: {error}. --raw leaves it out.") from None
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    if not inputs["input_ids"].numel():
        raise ValueError("PROMPT has no tokens. Give some text.")
    return inputs
