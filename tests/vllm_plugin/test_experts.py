"""vLLM's MoE layer through the plugin, on the GPU if there is one and otherwise on the simulator."""

import numpy as np
import pytest
import torch
from moe.layers import BFLOAT16, assert_right, random_inputs
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm_plugin.layers import (
    EXPERTS,
    HIDDEN,
    INPUT_SCALES,
    PLACE,
    PREFIX,
    TOKENS,
    WIDTH,
    after_rounding,
    as_rank,
    each_format,
    expert_arguments,
    finish,
    load_experts,
    load_linear,
    new_experts,
    quant_config,
    random_experts,
    random_matrix,
    run_experts,
    share_of,
    simulated_only,
    to_numpy,
)

import nvfp4_gemm as nv
from nvfp4_gemm import reference

WEIGHTS = random_experts()
INPUTS = random_inputs(TOKENS, 2, EXPERTS, HIDDEN, BFLOAT16)


def result_of(config, format, weights=WEIGHTS, inputs=INPUTS, is_w4a4=False, **options):
    layer = new_experts(quant_config(format, is_w4a4), **options)
    finish(load_experts(layer, format, weights, is_w4a4))
    return to_numpy(run_experts(layer, config, *expert_arguments(*inputs)))


@each_format
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tensor parallel", "expert parallel"])
def test_each_ranks_share(format, rank, expert_parallel):
    with as_rank(rank, 2, expert_parallel=expert_parallel) as config:
        y = result_of(config, format)
    weights, first_expert = share_of(WEIGHTS, rank, expert_parallel)
    assert y.any()
    assert_right(y, INPUTS, weights, first_expert=first_expert)


@each_format
def test_a_w4a4_checkpoint_keeps_16_bit_activations_without_fp4_tensor_cores(format):
    if PLACE.type == "cuda" and torch.cuda.get_device_capability() >= (10, 0):
        pytest.skip("this GPU has them")
    inputs = random_inputs(TOKENS, 2, EXPERTS, HIDDEN, np.float16)
    with as_rank(dtype=torch.float16) as config:
        assert_right(result_of(config, format, inputs=inputs, is_w4a4=True), inputs, WEIGHTS)


@simulated_only
@pytest.mark.parametrize(
    "format, kernel", [("modelopt", "blackwell_1cta"), ("compressed-tensors", "blackwell_rtx")]
)
def test_w4a4_on_fp4_tensor_cores(format, kernel):
    with as_rank(1, 2, expert_parallel=True, kernel=kernel) as config:
        y = result_of(config, format, is_w4a4=True)
    scales = {name: np.float32(scale * np.array([4, 5])) for name, scale in INPUT_SCALES.items()}
    w4a4 = {"input_scale": scales["up_proj"], "hidden_scale": scales["down_proj"]}
    weights, first_expert = share_of(WEIGHTS, 1, expert_parallel=True)
    assert_right(y, INPUTS, weights, first_expert=first_expert, quantize_activations=True, **w4a4)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"swiglu_limit": 0.5}, nv.Activation(limit=0.5)),
        (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_limit": 1,
                "swiglu_alpha": 1.7,
                "swiglu_beta": 1,
            },
            nv.Activation(limit=1, alpha=1.7, up_offset=1),
        ),
        ({"activation": "swiglustep", "swiglu_limit": 0.5}, nv.Activation(limit=0.5, limit_after=True)),
        (
            {"activation": "situ", "activation_situ_beta": 1, "activation_situ_linear_beta": 2},
            nv.Activation(gate_softcap=1, up_softcap=2),
        ),
        ({"activation": "gelu_pytorch_tanh"}, "gelu_tanh"),
    ],
    ids=["clamped", "oai", "step", "situ", "gelu"],
)
def test_activations(options, expected):
    with as_rank() as config:
        assert_right(result_of(config, "modelopt", **options), INPUTS, WEIGHTS, activation=expected)


@each_format
def test_no_gate_and_the_weight_on_the_input(format):
    weights = None, *WEIGHTS[1:]
    options = {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
    with as_rank() as config:
        y = result_of(config, format, weights, apply_router_weight_on_input=True, **options)
    assert_right(y, INPUTS, weights, activation="relu2", weight_on_input=True)


class SharedExpert(torch.nn.Module):
    def __init__(self, format, gate, up, down):
        super().__init__()
        options = {
            "bias": False,
            "return_bias": False,
            "quant_config": quant_config(format),
            "prefix": PREFIX,
        }
        with PLACE:
            self.first = MergedColumnParallelLinear(HIDDEN, [WIDTH, WIDTH], **options)
            self.second = RowParallelLinear(WIDTH, HIDDEN, reduce_results=False, **options)
        load_linear(self.first, format, {0: gate, 1: up})
        load_linear(self.second, format, {None: down})

    def forward(self, x):
        gate, up = self.first(x).chunk(2, dim=-1)
        return self.second(torch.nn.functional.silu(gate) * up)


@each_format
@pytest.mark.parametrize("rank", [0, 1])
def test_shared_experts(format, rank):
    """On a GPU, vLLM runs them on a second stream. The linears' own results are tested with the linears."""
    shared_weights = [random_matrix(*stack.shape[1:], seed=9 + seed) for seed, stack in enumerate(WEIGHTS)]
    with as_rank(rank, 2) as config:
        shared = SharedExpert(format, *shared_weights)
        layer = finish(
            load_experts(new_experts(quant_config(format), shared_experts=shared), format, WEIGHTS)
        )
        arguments = expert_arguments(*INPUTS)
        results = [run_experts(layer, config, *arguments)]
        if PLACE.type == "cuda":
            graph, inputs = torch.cuda.CUDAGraph(), [torch.zeros_like(each) for each in arguments]
            with torch.cuda.graph(graph):
                results.append(run_experts(layer, config, *inputs))
            torch._foreach_copy_(inputs, arguments)
            graph.replay()
        shared_result = to_numpy(shared(arguments[0])).astype(np.float64)

    x = INPUTS[0].astype(np.float64)
    gate, up, down = (nv.dequantize(each) for each in share_of(shared_weights, rank)[0])
    hidden = (x @ gate.T) / (1 + np.exp(-x @ gate.T)) * (x @ up.T)
    # Five roundings to bfloat16 lie between x and this result, each of at most 2^-8.
    assert (abs(shared_result - hidden @ down.T) <= 5 * 2**-8 * (abs(hidden) @ abs(down).T)).all()
    routed, bound = reference.moe(*INPUTS, *share_of(WEIGHTS, rank)[0])
    truth = routed + shared_result
    for y in results:
        assert reference.within_bound(to_numpy(y), truth, after_rounding(truth, bound)).all()


@each_format
def test_only_our_copy_of_the_weights_is_kept(format):
    weights = random_experts(width=1024)
    with as_rank():
        layer = load_experts(new_experts(quant_config(format), width=1024), format, weights)
        loaded = list(layer.parameters())
        loaded_bytes = sum(each.untyped_storage().nbytes() for each in loaded)
        finish(layer)
    assert (
        sum(each.untyped_storage().nbytes() for each in {*loaded, *layer.parameters()}) < loaded_bytes / 1000
    )
    assert loaded_bytes * 0.99 < sum(each.nbytes for each in layer.buffers())


def test_reloading_is_refused():
    with as_rank():
        layer = finish(load_experts(new_experts(quant_config("modelopt")), "modelopt", WEIGHTS))
        with pytest.raises(RuntimeError, match="cannot reload weights"):
            finish(layer)
