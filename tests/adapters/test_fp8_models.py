"""`precision="fp8"` reaches the torch modules through `load_model` and `generate`."""

import numpy as np
import pytest
import torch
from adapters.test_model_commands import save_tokenizer
from adapters.whole_models import write_checkpoint
from moe.layers import assert_right, device_at, each_device, random_inputs

import nvfp4_gemm as nv
from nvfp4_gemm import reference
from nvfp4_gemm.cli import main
from nvfp4_gemm.transformers import load_model

pytestmark = pytest.mark.slow

FP8 = {"precision": "fp8"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe", num_hidden_layers=1)


@each_device
def test_a_models_modules_multiply_in_fp8(place, folder):
    device = device_at(place, "hopper")
    if device.facts.architecture != "sm_90a":
        pytest.skip("this GPU has no FP8 kernel")
    model = load_model(folder, device if device.gpu is None else None, dtype="float16", **FP8)
    with nv.open_checkpoint(folder) as checkpoint:
        w, layer = checkpoint.weights("model.layers.0.self_attn.q_proj"), checkpoint.moe_arguments(0)
    inputs = random_inputs(2, 2, layer["total_experts"], w.shape[1])
    on_device = [torch.from_numpy(each).to(model.device) for each in inputs]

    dense, experts = model.model.layers[0].self_attn.q_proj, model.model.layers[0].mlp.experts
    assert "precision='fp8'" in repr(dense) and "precision='fp8'" in repr(experts)
    y, product = (
        dense(on_device[0]).cpu().numpy(),
        (inputs[0], reference.decode(w.data, w.scales), w.global_scale),
    )
    bound = reference.error_bound(*product, dtype=np.float16, **FP8)
    assert reference.within_bound(y, reference.gemm(*product, **FP8), bound).all()
    assert not reference.within_bound(y, reference.gemm(*product), bound).all()
    weights = [layer[name] for name in ("gate", "up", "down")]
    assert_right(experts(*on_device).cpu().numpy(), inputs, weights, **FP8)


def test_what_has_no_fp8_is_refused(folder, capsys):
    with pytest.raises(ValueError, match="precision is for our kernels"):
        load_model(folder, dequantize=True, **FP8)
    with pytest.raises(ValueError, match="quantize_activations asks for NVFP4"):
        load_model(folder, nv.Simulator("sm_90a"), quantize_activations=True, **FP8)
    save_tokenizer(folder)
    assert main(["generate", str(folder), "Hi", "--simulate", "sm_100a", "--precision", "fp8"]) == 1
    assert "precision='fp8' needs the hopper kernel" in capsys.readouterr().err
