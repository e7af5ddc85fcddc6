"""`nvfp4-gemm generate`, the whole-model benchmark's parts and the Granite example, on tiny models."""

import functools
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from adapters.whole_models import SETTINGS, expanded_model, write_checkpoint
from cli.sample_reports import timed_report
from export.tiny_models import tiny_model

import nvfp4_gemm as nv
from nvfp4_gemm.benchmark import model_runner, model_timing
from nvfp4_gemm.benchmark.problems import WrongResultError
from nvfp4_gemm.benchmark.results import ModelMemory, ModelTiming
from nvfp4_gemm.benchmark.table import render
from nvfp4_gemm.cli import main
from nvfp4_gemm.transformers import load_model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/granite_model.py"


def save_tokenizer(folder):
    """Each printable character is a token, and a chat puts its message between angle brackets."""
    vocabulary = {chr(32 + index): index for index in range(95)} | {"\n": 95}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = "<{{ messages[0].content }}>"
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe", num_hidden_layers=1)


@pytest.mark.parametrize(
    "options, prompt, where",
    [
        (["--simulate", "sm_80"], "<Hi>", "the sm_80 simulator"),
        (["--dequantize", "--raw"], "Hi", r"\S+, dequantized"),
        pytest.param([], "<Hi>", "cuda:0", marks=pytest.mark.gpu),
    ],
    ids=["simulated", "dequantized", "gpu"],
)
def test_generate_streams_the_text_and_then_gives_the_rate(options, prompt, where, folder, capsys):
    tokenizer = save_tokenizer(folder)
    ids = expanded_model(folder).generate(torch.tensor([tokenizer.encode(prompt)]), max_new_tokens=3)
    capsys.readouterr()
    assert main(["generate", str(folder), "Hi", "--max-new-tokens", "3", *options]) == 0
    output = capsys.readouterr()
    assert output.out == tokenizer.decode(ids[0, -3:]) + "\n"
    summary = (
        rf"On {where}: .* after a prompt of {len(prompt)}, and 2 more came at [\d.]+ tokens a second\.\n$"
    )
    assert re.search(summary, output.err) and "Loading FP4 weights" in output.err


def test_generate_says_what_it_lacks(folder, tmp_path, capsys, monkeypatch):
    def refusal(*arguments):
        assert main(["generate", *map(str, arguments)]) == 1
        return capsys.readouterr().err

    save_tokenizer(folder)
    assert "there is no such folder" in refusal(tmp_path / "mistyped", "Hi")
    assert "PROMPT has no tokens" in refusal(folder, "", "--raw")
    shutil.copytree(
        folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tokenizer*", "*.jinja")
    )
    assert "tokenizer" in refusal(tmp_path, "Hi").partition("error:")[2]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "With --dequantize" in refusal(folder, "Hi")
    monkeypatch.setitem(sys.modules, "nvfp4_gemm.transformers.generation", None)
    assert "pip install 'nvfp4-gemm[transformers]'" in refusal(folder, "Hi")


@pytest.mark.parametrize(
    "prompt, name, contents, message",
    [
        ("caf\udce9", "other", "", "PROMPT is not UTF-8 at character 4"),
        ("Hi", "chat_template.jinja", "{{ raise_exception('no system') }}", "failed: no system. --raw"),
        ("Hi", "tokenizer.json", "version https://git-lfs", "check config.json, tokenizer.json"),
    ],
    ids=["Latin-1", "template", "LFS pointer"],
)
def test_generate_names_bad_input(prompt, name, contents, message, folder, tmp_path, capsys):
    save_tokenizer(shutil.copytree(folder, tmp_path, dirs_exist_ok=True))
    (tmp_path / name).write_text(contents)
    assert main(["generate", str(tmp_path), prompt, "--dequantize"]) == 1
    assert message in capsys.readouterr().err


def test_generate_refuses_an_empty_tokenizer_and_another_models(folder, tmp_path, capsys):
    tokenizer = save_tokenizer(shutil.copytree(folder, tmp_path, dirs_exist_ok=True))
    tokenizer.add_tokens(["Hi"])
    tokenizer.save_pretrained(tmp_path)
    assert main(["generate", str(tmp_path), "Hi", "--dequantize"]) == 1
    assert "gives token 96, but the model has only 96" in capsys.readouterr().err
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    assert main(["generate", str(tmp_path), "Hi", "--dequantize"]) == 1
    assert "has no vocabulary" in capsys.readouterr().err


@pytest.mark.parametrize("page", ["README.md", "docs/transformers.md"])
def test_the_manuals_example(page, folder, tmp_path, monkeypatch):
    save_tokenizer(shutil.copytree(folder, tmp_path / "Qwen3-30B-A3B-NVFP4"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "nvfp4_gemm.transformers.load_model", functools.partial(load_model, device="cpu", dequantize=True)
    )
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    (example,) = (each for each in examples if "load_model" in each)
    exec(example, names := {"prompt_ids": torch.tensor([[5, 81, 17]])})
    assert names["ids"].shape[1] > 3


def test_the_example_of_precisions(tmp_path, capsys, monkeypatch):
    tiny_model("granitemoe", num_hidden_layers=1, **SETTINGS).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    example = str(EXAMPLE.with_name("granite_precisions.py"))
    monkeypatch.setattr(sys, "argv", [example, example, "--model", str(tmp_path), "--layers", "0"])
    runpy.run_path(example, run_name="__main__")
    _, w4a16, fp8, w4a4 = map(float, capsys.readouterr().out.splitlines()[-1].replace("%", "").split())
    # NVFP4 is about 9.5% from normal values, and a layer has three such matrices.
    assert 12 < w4a16 < fp8 < w4a16 + 2 < w4a4 < 30


def test_the_granite_example(tmp_path, capsys, monkeypatch):
    tiny_model("granitemoe", num_hidden_layers=1, **SETTINGS).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--model", str(tmp_path)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    assert ("There is no GPU" in output) != torch.cuda.is_available()
    original, quantized = map(
        float, re.search(r"([\d.]+) originally, and ([\d.]+) in NVFP4", output).groups()
    )
    assert original != quantized and quantized == pytest.approx(original, rel=0.1)


def test_the_benchmarks_contenders_run_the_same_model(tmp_path, monkeypatch):
    sizes = {
        "num_hidden_layers": 1,
        "vocab_size": 96,
        "hidden_size": 64,
        "moe_intermediate_size": 32,
        "head_dim": 16,
    }
    monkeypatch.setattr(
        model_runner, "SIZES", sizes | {"num_experts": 4, "num_experts_per_tok": 2, "num_attention_heads": 4}
    )
    assert model_runner.write_checkpoint(tmp_path) > 0
    ours = model_runner.Runner(tmp_path, model_runner.OURS, nv.Simulator("sm_80", sm_count=2)).logits()
    for name in model_runner.PEERS:
        peer = model_runner.Runner(tmp_path, name, "cpu")
        model_timing._compare(ours, peer.logits())
        assert all(
            peer.tokens_per_second(case._replace(steps=min(case.steps, 2))) > 0 for case in model_timing.CASES
        )
    with pytest.raises(WrongResultError, match="differ from those of bfloat16"):
        model_timing._compare(ours * 1.1, peer.logits())


def test_the_benchmarks_table_compares_with_the_faster_peer():
    report = timed_report()
    rates = {"ours": (1200.0, 1500.0, 900.0), "slow": (500.0,), "fast": (1000.0,)}
    report.model = [ModelTiming("batch 1", name, name == "ours", each, 0) for name, each in rates.items()]
    report.model_memory = ModelMemory(2_000_000_000, 2_100_000_000)
    assert re.search(r"batch 1 +ours +1,500 +1\.50 +0\n(.*\n){2}.* 1\.05 times as much", render(report))
