"""vLLM's dense layers through the plugin, on the GPU if there is one and otherwise on the simulator."""

from unittest import mock

import numpy as np
import pytest
import torch
from moe.layers import BFLOAT16
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm_plugin.layers import (
    PLACE,
    after_rounding,
    as_rank,
    each_format,
    finish,
    half,
    load_linear,
    part_of,
    quant_config,
    random_matrix,
    simulated_only,
    to_numpy,
    to_torch,
)

import nvfp4_gemm as nv
from nvfp4_gemm import reference
from nvfp4_gemm.vllm import methods

K = 64
X = np.random.default_rng(0).standard_normal((5, K)).astype(BFLOAT16)
W = random_matrix(32, K, seed=0)

each_rank = pytest.mark.parametrize("rank", [0, 1])


def new(kind, format, *sizes, is_w4a4=False, bias=False):
    options = {"bias": bias, "return_bias": False, "quant_config": quant_config(format, is_w4a4)}
    with PLACE:
        return kind(K, *sizes, prefix="model.layers.0.proj", **options)


def product(x, matrix):
    operands = x.astype(np.float64), reference.decode(matrix.data, matrix.scales), matrix.global_scale
    return reference.gemm(*operands), reference.error_bound(*operands, dtype=x.dtype)


def assert_products(y, x, matrices, bias=None):
    truth, bound = (np.hstack(each) for each in zip(*(product(x, w) for w in matrices), strict=True))
    if bias is not None:  # which is added after the product's rounding
        truth, bound = truth + bias, after_rounding(truth + bias, bound)
    assert y.dtype == torch.bfloat16 and y.shape == truth.shape
    assert reference.within_bound(to_numpy(y), truth, bound).all()


@each_format
@each_rank
def test_q_k_and_v_keep_their_own_scales(format, rank):
    """Both ranks hold the one head of k and v."""
    q, k, v = (random_matrix(rows, K, seed=seed) for seed, rows in enumerate([32, 16, 16]))
    with as_rank(rank, 2):
        layer = load_linear(new(QKVParallelLinear, format, 16, 2, 1), format, {"q": q, "k": k, "v": v})
        assert_products(finish(layer)(to_torch(X)), X, [part_of(q, rows=half(rank, 32)), k, v])


@each_format
@pytest.mark.parametrize("shares_scale", [False, True])
def test_gate_and_up_are_one_gemm_if_they_share_a_scale(format, shares_scale):
    up = random_matrix(32, K, seed=1)
    if shares_scale:
        up = nv.NVFP4Tensor(up.data, up.scales, W.global_scale, scale_layout="rows")
    with as_rank(1, 2):
        layer = finish(load_linear(new(MergedColumnParallelLinear, format, [32, 32]), format, {0: W, 1: up}))
        assert_products(layer(to_torch(X)), X, [part_of(each, rows=half(1, 32)) for each in (W, up)])
    assert len(layer.nvfp4_gemm) == (1 if shares_scale else 2)
    assert sum(each.untyped_storage().nbytes() for each in layer.parameters()) <= 16


@each_format
@each_rank
def test_only_the_first_rank_adds_a_row_parallel_bias(format, rank):
    bias, x = np.linspace(-1, 1, 32).astype(BFLOAT16), X[:, half(rank, K)]
    with as_rank(rank, 2):
        layer = new(RowParallelLinear, format, 32, bias=True)
        y = finish(load_linear(layer, format, {None: W}, biases={None: to_torch(bias)}))(to_torch(x))
    assert_products(y, x, [part_of(W, columns=half(rank, K))], None if rank else bias.astype(np.float64))


@each_format
def test_the_output_head(format):
    """vLLM pads the vocabulary to 64 rows, so the second rank has 8 and some zeros."""
    w = random_matrix(40, K, seed=0)
    with as_rank(1, 2):
        with PLACE:
            head = ParallelLMHead(40, K, quant_config=quant_config(format), prefix="lm_head")
        y = finish(load_linear(head, format, {None: w})).quant_method.apply(head, to_torch(X))
    assert_products(y[:, :8], X, [part_of(w, rows=slice(32, 40))])
    assert y.shape == (5, 32) and not y[:, 8:].any()


@each_format
def test_latent_attention_can_read_the_weights_back(format):
    with as_rank():
        layer = finish(load_linear(new(ColumnParallelLinear, format, 32), format, {None: W}))
        found = get_and_maybe_dequant_weights(layer, torch.bfloat16)
    assert_products(found.T, np.eye(K, dtype=BFLOAT16), [W])


@simulated_only
@each_format
@pytest.mark.parametrize("kernel", ["portable", "blackwell_rtx"])
def test_w4a4_needs_fp4_tensor_cores(format, kernel):
    with as_rank(kernel=kernel):
        layer = load_linear(new(ReplicatedLinear, format, 32, is_w4a4=True), format, {None: W}, 2**-9)
        y = finish(layer)(to_torch(X))
    x = X if kernel == "portable" else nv.dequantize(nv.quantize(X, global_scale=2**-9)).astype(BFLOAT16)
    assert_products(y, x, [W])


@pytest.mark.parametrize("setting", ["0", "1"])
def test_batch_invariance_is_passed_on(setting, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", setting)
    with as_rank(), mock.patch.object(methods, "Linear", wraps=methods.Linear) as made:
        finish(load_linear(new(ReplicatedLinear, "modelopt", 32), "modelopt", {None: W}))
    assert made.call_args.kwargs["batch_invariant"] is (setting == "1")


def test_it_is_traced_whole():
    with as_rank():
        layer = new(MergedColumnParallelLinear, "modelopt", [32, 16])
        matrices = {0: W, 1: random_matrix(16, K, seed=1)}
        finish(load_linear(layer, "modelopt", matrices))
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
        with torch.inference_mode():
            assert_products(compiled(to_torch(X)), X, matrices.values())


@each_format
def test_weights_that_were_never_loaded_are_refused(format):
    with as_rank():
        layer = load_linear(new(MergedColumnParallelLinear, format, [32, 32]), format, {0: W})
        with pytest.raises(ValueError, match=r"model.layers.0.proj has block scales that .* never loaded"):
            finish(layer)
