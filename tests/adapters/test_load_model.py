"""`load_model` on tiny models of each family, through the simulator and on a GPU."""

import codecs
import copy
import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from adapters.whole_models import (
    E2M1,
    PROMPT,
    SETTINGS,
    TOLERANCES,
    assert_same_logits,
    change_config,
    decoded,
    error_of,
    expanded_model,
    logits_of,
    plain_model,
    write_checkpoint,
)
from checkpoint.writing import E4M3, save
from export.models import FORMATS, read_config, read_tensors
from export.tiny_models import FAMILIES, tiny_model
from moe.layers import each_device
from torch.utils._python_dispatch import TorchDispatchMode

import nvfp4_gemm as nv
from nvfp4_gemm.torch import Experts, Linear
from nvfp4_gemm.transformers import load_model

pytestmark = pytest.mark.slow

SIMULATOR = nv.Simulator("sm_80", sm_count=2)
Q_PROJ = "model.layers.0.self_attn.q_proj"


def device_at(place):
    return SIMULATOR if place == "simulator" else None


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(family="qwen3_moe", file_format="modelopt", *options):
        return write_checkpoint(tmp_path_factory.mktemp(family), family, "--format", file_format, *options)

    return make


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A Qwen3-MoE that a test may change."""
    return shutil.copytree(checkpoint().parent, tmp_path, dirs_exist_ok=True) / "fp4"


def change_tensors(folder, changes):
    """A tensor that is changed to None is removed."""
    tensors = {
        name: values.view(E4M3) if name.endswith("weight_scale") else values
        for name, values in read_tensors(folder).items()
    }
    save(folder, {name: each for name, each in (tensors | changes).items() if each is not None}, None)


def modules_of(model, kind):
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


@each_device
@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_the_expanded_weights(family, file_format, place, checkpoint):
    folder = checkpoint(family, file_format)
    model, report = load_model(folder, device_at(place), dtype="float16", output_loading_info=True)
    expected = expanded_model(folder)
    assert type(model) is type(expected) and not model.training and not any(report.values())
    plain = {name for name, module in expected.named_modules() if type(module) is torch.nn.Linear}
    assert set(modules_of(model, Linear)) == plain - {"lm_head"}
    assert set(modules_of(model, Experts)) == {
        name for name, _ in expected.named_modules() if name.endswith(".experts")
    }
    assert_same_logits(model, expected)
    # The comparison is far finer than what quantizing changes.
    assert (
        error_of(logits_of(tiny_model(family, **SETTINGS).eval()), logits_of(expected))
        > 8 * TOLERANCES[model.dtype]
    )


@pytest.mark.parametrize("place", ["cpu", "gpu"])
@pytest.mark.parametrize("family", FAMILIES)
def test_dequantizing_gives_an_ordinary_model_with_those_weights(family, place, checkpoint, tmp_path):
    folder = checkpoint(family)
    model = load_model(folder, "cpu" if place == "cpu" else None, dequantize=True, dtype=torch.float32)
    assert model.device.type == ("cpu" if place == "cpu" else "cuda")
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in read_config(tmp_path)
    expected = expanded_model(folder).state_dict()
    torch.testing.assert_close(model.cpu().state_dict(), expected, rtol=0, atol=0)


@each_device
def test_gpt_oss_from_mxfp4(place, tmp_path):
    tiny_model("gpt_oss", **SETTINGS).save_pretrained(tmp_path / "source")
    random, stored, expanded = np.random.default_rng(0), {}, read_tensors(tmp_path / "source")
    for name, values in expanded.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, k, n = values.shape
            blocks = stored[f"{name}_blocks"] = random.integers(
                256, size=(experts, n, k // 32, 16), dtype=np.uint8
            )
            exponents = stored[f"{name}_scales"] = random.integers(121, 124, (experts, n, k // 32), np.uint8)
            codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(experts, n, -1, 32)
            expanded[name] = (
                (E2M1[codes] * 2.0 ** (exponents[..., None] - 127.0)).reshape(experts, n, k).swapaxes(1, 2)
            )
        else:
            stored[name] = values
    config = read_config(tmp_path / "source") | {"quantization_config": {"quant_method": "mxfp4"}}
    model = load_model(save(tmp_path / "fp4", stored, config), device_at(place), dtype=torch.float16)
    assert len(modules_of(model, Experts)) == 2 and not modules_of(model, Linear)
    assert_same_logits(model, plain_model(tmp_path / "source", expanded))


@each_device
def test_it_generates_in_bfloat16_and_keeps_unquantized_layers(place, checkpoint):
    folder = checkpoint("qwen3_moe", "modelopt", "--experts-only")
    model = copy.deepcopy(load_model(folder, device_at(place)))
    assert (
        model.dtype == torch.bfloat16 and not modules_of(model, Linear) and "nvfp4_gemm" in repr(model.config)
    )
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(PROMPT[:1].to(model.device), **options)
    expected = logits_of(expanded_model(folder), result.sequences.cpu())[:, -4:-1]
    assert error_of(torch.stack(result.logits, dim=1).cpu(), expected) < TOLERANCES[model.dtype]


def test_the_whole_model_is_one_graph(checkpoint):
    model = load_model(checkpoint(), SIMULATOR, dtype=torch.float16)
    assert model.hf_quantizer.is_compileable
    assert_same_logits(torch.compile(model, fullgraph=True, backend="eager"), expanded_model(checkpoint()))


@pytest.mark.gpu
def test_generating_with_a_static_cache_compiles_whole(checkpoint):
    model, counters = load_model(checkpoint(), dtype=torch.float16), torch._dynamo.utils.counters
    torch.compiler.reset()
    counters.clear()
    options = {
        "min_new_tokens": 6,
        "max_new_tokens": 6,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    result = model.generate(PROMPT.cuda(), cache_implementation="static", **options)
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]
    assert not counters["inductor"]["cudagraph_skips"]
    expected = logits_of(expanded_model(checkpoint()), result.sequences.cpu())[:, -7:-1]
    assert error_of(torch.stack(result.logits, dim=1).cpu(), expected) < TOLERANCES[model.dtype]


def test_no_float_tensor_of_the_experts_size_is_ever_made(tmp_path):
    width, sizes = 208, []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                sizes.append(result.numel())
            return result

    folder = write_checkpoint(tmp_path, "qwen3_moe", moe_intermediate_size=width, num_hidden_layers=1)
    with Watching():
        load_model(folder, SIMULATOR)
        assert 0 < max(sizes) < width * 64  # one matrix of one expert
        load_model(folder, dequantize=True)
        assert max(sizes) >= width * 64


@pytest.mark.parametrize(
    "architecture, keywords, is_w4a4, has_scales",
    [
        ("sm_90a", {}, False, False),
        ("sm_100a", {}, True, True),
        ("sm_120", {}, True, True),
        ("sm_100a", {"kernel": "portable"}, False, False),
        ("sm_100a", {"quantize_activations": False}, False, False),
        ("sm_90a", {"quantize_activations": True}, True, True),
        ("sm_90a", {"quantize_activations": "computed"}, True, False),
    ],
)
def test_w4a4_is_the_default_only_where_it_is_faster(architecture, keywords, is_w4a4, has_scales, folder):
    scales = [name for name in read_tensors(folder) if name.endswith("weight_scale_2")]
    change_tensors(
        folder, {name.replace("weight_scale_2", "input_scale"): np.float32(0.25) for name in scales}
    )
    # As in ModelOpt's older exports, only this file says that the model is quantized.
    change_config(folder, quantization_config=None, num_hidden_layers=1)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    model = load_model(folder, nv.Simulator(architecture, sm_count=2), **keywords)
    modules = modules_of(model, Experts | Linear).values()
    assert len(modules) == 5
    for module in modules:
        found = [each for key, each in module.state_dict().items() if key.endswith("input_scale")]
        assert f"quantize_activations={is_w4a4}" in repr(module)
        assert bool(found) == has_scales and all((each == 0.25).all() for each in found)


@pytest.mark.parametrize(
    "option, shares", [("experts", [range(1), range(1, 4)]), ("tensor_parallel", [(0, 2), (1, 2)])]
)
def test_the_ranks_shares_sum_to_the_model(option, shares, checkpoint):
    first, second = (
        load_model(checkpoint(), SIMULATOR, dtype="float16", **{option: each}) for each in shares
    )
    for name, experts in modules_of(first, Experts).items():
        other = second.get_submodule(name)
        experts.register_forward_hook(lambda _, inputs, y, other=other: y + other(*inputs))
    assert_same_logits(first, expanded_model(checkpoint()))


def test_a_name_is_found_in_the_hubs_cache(checkpoint, tmp_path):
    commit, repository = "0" * 40, tmp_path / "models--tiny--qwen"
    shutil.copytree(checkpoint(), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    model = load_model(
        "tiny/qwen",
        SIMULATOR,
        cache_dir=tmp_path,
        local_files_only=True,
        attn_implementation="eager",
        num_hidden_layers=1,
    )
    assert (model.name_or_path, model.config._attn_implementation) == ("tiny/qwen", "eager")
    assert len(modules_of(model, Experts)) == 1


def test_a_quantized_head_is_not_tied(folder):
    q = nv.quantize(np.random.default_rng(0).standard_normal((96, 64), np.float32))
    parts = {"weight": q.data, "weight_scale": q.scales.view(E4M3), "weight_scale_2": q.global_scale}
    expected = expanded_model(folder)
    expected.lm_head.weight.data = torch.from_numpy(decoded(q.data, q.scales, q.global_scale))
    change_tensors(folder, {f"lm_head.{name}": each for name, each in parts.items()})
    change_config(folder, tie_word_embeddings=True)
    assert_same_logits(load_model(folder, SIMULATOR, dtype="float16"), expected)


def fp8(module):
    parts = {"weight": np.ones((64, 64), E4M3), "weight_scale": np.float32(1), "weight_scale_2": None}
    return {f"{module}.{name}": each for name, each in parts.items()}


def renamed_q_proj(folder, name):
    old = {key: each for key, each in read_tensors(folder).items() if key.startswith(Q_PROJ)}
    return {
        key.replace(Q_PROJ, name): each.view(E4M3) if key.endswith("scale") else each
        for key, each in old.items()
    }


def test_a_draft_model_in_another_format_is_left_out(folder):
    change_tensors(folder, fp8("mtp.layers.0.self_attn.q_proj"))
    assert len(modules_of(load_model(folder, SIMULATOR), Linear)) == 8


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda folder: change_tensors(folder, fp8(Q_PROJ)), f"{Q_PROJ} cannot be loaded .*: it is FP8"),
        (
            lambda folder: change_tensors(folder, renamed_q_proj(folder, "model.embed_tokens")),
            "model.embed_tokens cannot be loaded into Embedding: that is not a plain linear layer",
        ),
        (
            lambda folder: change_tensors(
                folder, renamed_q_proj(folder, "q") | dict.fromkeys(renamed_q_proj(folder, Q_PROJ))
            ),
            f"needs {Q_PROJ}.weight, which the checkpoint lacks .* no place for its quantized q\\.",
        ),
        (
            lambda folder: change_config(folder, attention_bias=True),
            r"_proj .* bias are \(\(64, 64\), False\), but",
        ),
        (
            lambda folder: change_config(folder, moe_intermediate_size=48),
            r"experts .* are \(\(4, 64, 32\), True, False\)",
        ),
        (
            lambda folder: shutil.copytree(folder.with_name("source"), folder, dirs_exist_ok=True),
            "nothing in it is quantized",
        ),
        (lambda folder: (folder / "config.json").unlink(), "there is no config.json"),
    ],
    ids=["FP8", "embeddings", "misnamed", "bias", "width", "16-bit", "no config"],
)
def test_a_module_that_cannot_be_run_is_refused_by_name(damage, message, dequantize, folder):
    damage(folder)
    with pytest.raises(nv.CheckpointError, match=message):
        load_model(folder, SIMULATOR, dequantize)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda experts: setattr(experts, "act_fn", torch.nn.GELU()), "its code does not compute Activation"),
        (
            lambda experts: setattr(experts, "has_post_expert_norm", True),
            "each expert's result goes through a norm",
        ),
        (lambda experts: experts.register_buffer("gains", torch.ones(4)), "its experts also use gains"),
        (lambda experts: delattr(experts, "has_gate"), "that class does not have transformers' standard"),
    ],
    ids=["activation", "norm", "more tensors", "interface"],
)
def test_experts_that_compute_something_else_are_refused_by_name(change, message, checkpoint, monkeypatch):
    folder, kind = checkpoint(), transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts
    original = kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda self, config: original(self, config) or change(self))
    with pytest.raises(
        nv.CheckpointError, match=f"0.mlp.experts cannot be loaded into Qwen3MoeExperts: {message}"
    ):
        load_model(folder, SIMULATOR)


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"device": "cpu"}, "Use a GPU, or dequantize=True"),
        ({"device_map": "cpu"}, "Use a GPU, or dequantize=True"),
        ({"device_map": {"model": 0, "lm_head": 1}}, "the whole model on one device"),
        ({"device": SIMULATOR, "tp_plan": "auto"}, "the whole model on one device"),
        ({"device": SIMULATOR, "dtype": torch.float32}, "must be bfloat16 or float16"),
        ({"device": SIMULATOR, "quantize_activations": "yes"}, "must be None, False, True or"),
        ({"dequantize": True, "quantize_activations": True}, "quantize_activations is for our kernels"),
    ],
)
def test_bad_arguments_are_refused(keywords, message, checkpoint):
    with pytest.raises(ValueError, match=message):
        load_model(checkpoint(), **keywords)


def with_mark(name):
    return lambda folder: (folder / name).write_bytes(codecs.BOM_UTF8 + (folder / name).read_bytes())


def with_config(**changes):
    return lambda folder: (folder / "config.json").write_text(json.dumps(read_config(folder) | changes))


@pytest.mark.parametrize(
    "damage, message",
    [
        (with_mark("config.json"), "check config.json, .* UTF-8 BOM"),
        (with_mark("generation_config.json"), "check generation_config.json, .* UTF-8 BOM"),
        (with_config(rms_norm_eps=None), "(?s)check config.json, .*rms_norm_eps"),
        (with_config(hidden_act="no such"), "no such"),
    ],
    ids=["config", "generation config", "type", "activation"],
)
def test_a_file_that_transformers_cannot_use_is_named(damage, message, folder):
    damage(folder)
    with pytest.raises(nv.CheckpointError, match=message):
        load_model(folder, SIMULATOR)


def test_an_unquantized_tensor_of_another_shape_is_refused(folder):
    """It would broadcast. transformers 5.17 leaves this to us, and later ones raise for themselves."""
    change_tensors(folder, {"model.norm.weight": np.ones(1, np.float32)})
    with pytest.raises((nv.CheckpointError, RuntimeError), match=r"has shape \(1,\)|mismatched_sizes"):
        load_model(folder, SIMULATOR)


def test_a_dense_model_has_no_shares(checkpoint):
    with pytest.raises(ValueError, match=r"tensor_parallel was given, but .* has no quantized experts"):
        load_model(checkpoint("llama"), SIMULATOR, tensor_parallel=(0, 2))


def test_none_is_the_default_of_from_pretrained(checkpoint):
    model = load_model(checkpoint(), SIMULATOR, config=None, subfolder=None, revision=None)
    assert_same_logits(model, expanded_model(checkpoint()))


def test_without_a_gpu_nothing_is_dequantized_unasked(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(nv.NoGpuError, match="With dequantize=True"):
        load_model(checkpoint())
