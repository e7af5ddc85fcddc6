"""Models that transformers makes or that are published, against compressed-tensors' own decompression.

transformers' loading of quantized experts drops their global scales, so it is the reference for nothing here.
"""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("compressed_tensors")

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.utils.match import match_named_modules
from export.models import FORMATS, check_checkpoint, quantize, read_checkpoint, read_config, read_tensors
from export.tiny_models import FAMILIES, tiny_model
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

import nvfp4_gemm as nv
from nvfp4_gemm import cli
from nvfp4_gemm.checkpoint.reading import read_layer

pytestmark = pytest.mark.slow

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def host(tensor):
    return tensor.float().numpy()


def check_their_decompression(out):
    """Return the number of matrices. They divide where we multiply, so a float32 may differ by two units in
    its last place before they round it to bfloat16."""
    config = QuantizationConfig.model_validate(read_config(out)["quantization_config"])
    (scheme,) = config.config_groups.values()
    assert scheme == preset_name_to_scheme("NVFP4A16", ["Linear"])
    compressor = BaseCompressor.get_value_from_registry(config.format)
    stored = {name: tensor for file in out.glob("*.safetensors") for name, tensor in load_file(file).items()}
    quantized, _ = read_checkpoint(out)
    for module, arrays in quantized.items():
        state = {name: stored[f"{module}.{name}"] for name in compressor.compression_param_names(scheme)}
        theirs = host(compressor.decompress(state, scheme)["weight"])
        ours = nv.dequantize(nv.NVFP4Tensor(*arrays[:2], float(arrays[2]), scale_layout="rows"))
        low, high = ((ours * np.float32(1 + by)).astype(ml_dtypes.bfloat16) for by in (-(2**-22), 2**-22))
        assert ((theirs == low) | (theirs == high)).all(), module
    return len(quantized)


def check_targets(model, out):
    """The config must point at just those linear layers of transformers' model that are stored in NVFP4."""
    quantized, _ = read_checkpoint(out)
    stored = {re.sub("^backbone", "model", name) for name in quantized if ".experts." not in name}
    ignore = read_config(out)["quantization_config"]["ignore"]
    assert {name for name, _ in match_named_modules(model, ["Linear"], ignore)} == stored
    return stored


def check_dense_layers(model, out, names):
    with nv.open_checkpoint(out) as checkpoint:
        stored = [name for name in checkpoint.formats if name not in checkpoint.expert_layers.values()]
        assert len(stored) == len(names)
        for name in stored:
            linear, found = model.get_submodule(re.sub("^backbone", "model", name)), checkpoint.weights(name)
            expected = nv.quantize(host(linear.weight), global_scale=found.global_scale)
            assert np.array_equal(nv.dequantize(found), nv.dequantize(expected))
            assert linear.bias is None or np.array_equal(checkpoint.bias(name), host(linear.bias))


def expert_weights(model, family):
    """Return layer 1's experts as the model multiplies by them, `[E, N, K]`, and their biases."""
    module = next(module for name, module in model.named_modules() if re.search(r"\.1\..*\.experts$", name))
    found = {}
    for name, parameter in module.named_parameters():
        values = host(parameter)
        if family in ("gpt_oss", "llama4_text"):
            values = values.swapaxes(1, -1)
        name = name.replace("_proj", "")
        if name.startswith("gate_up"):
            halves = (
                (values[:, 0::2], values[:, 1::2]) if family == "gpt_oss" else np.split(values, 2, axis=1)
            )
            found[name.replace("_up", "")], found[name.removeprefix("gate_")] = halves
        else:
            found[name] = values
    return found


@pytest.mark.parametrize("as_published", [True, False], ids=["published", "stacked"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model(family, as_published, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "source", max_shard_size="40KB", save_original_format=as_published)
    modelopt, compressed = (
        quantize(tmp_path / "source", tmp_path / name, "--format", name) for name in FORMATS
    )
    assert check_their_decompression(compressed) == len(read_checkpoint(modelopt)[0]) > 0
    linears = {name for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    assert check_targets(model, compressed) == linears - {"lm_head"}
    for out in (modelopt, compressed):
        check_dense_layers(model, out, linears - {"lm_head"})
    if family == "llama":
        return

    assert not check_targets(
        model, quantize(tmp_path / "source", tmp_path / "experts", "--format", FORMATS[1], "--experts-only")
    )
    original = expert_weights(model, family)
    for out in (modelopt, compressed, tmp_path / "experts"):
        assert cli.main(["inspect", str(out)]) == 0
        layer = read_layer(out, 1)
        for name, values in original.items():
            found = getattr(layer, name)
            if name.endswith("bias"):
                assert np.array_equal(found, values)
            else:
                expected = nv.quantize(values, global_scale=found.global_scale)
                assert np.array_equal(nv.dequantize(found), nv.dequantize(expected))
        assert layer.gate is None or np.array_equal(layer.gate.global_scale, layer.up.global_scale)


def test_a_real_model_by_its_name(tmp_path):
    out = quantize(SMALL_MODEL, tmp_path / "out", "--format", "compressed-tensors")
    assert check_their_decompression(out) == 30 * 7
    original = read_tensors(Path(snapshot_download(SMALL_MODEL, allow_patterns=["model.safetensors"])))
    check_checkpoint(out, original, lambda name: name.endswith("_proj.weight"))

    # transformers does expand dense layers rightly, so the folder can be used as a whole.
    model, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    logits = model(**tokenizer("Monday, Tuesday, Wednesday, Thursday,", return_tensors="pt")).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == " Friday"
