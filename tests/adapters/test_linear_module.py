"""`nvfp4_gemm.torch.Linear`, on CPU tensors through the simulator, and on a GPU."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from moe.layers import BFLOAT16, device_at, each_device
from torch.fx.experimental.proxy_tensor import make_fx

import nvfp4_gemm as nv
from nvfp4_gemm import reference
from nvfp4_gemm.torch import Linear, ops

pytestmark = pytest.mark.slow


def random_matrix(n=40, k=48, seed=0):
    return nv.quantize(np.random.default_rng(seed).standard_normal((n, k), np.float32))


W, OTHER = random_matrix(), random_matrix(seed=1)
BIAS = np.random.default_rng(0).standard_normal(40, np.float32)
W4A4_GIVEN = {"quantize_activations": True, "input_scale": 0.002}


def linear_at(place, w=W, bias=BIAS, **keywords):
    return Linear(w, bias, device=device_at(place), **keywords)


def input_for(layer, *leading, seed=0):
    x = torch.randn(*leading, layer.in_features, generator=torch.Generator().manual_seed(seed))
    return x.bfloat16().to(layer.packed.device)


def assert_result(y, x, w=W, bias=BIAS, quantize_activations=False, input_scale=None):
    assert type(y) is torch.Tensor
    assert (y.shape, y.dtype, y.device) == ((*x.shape[:-1], w.shape[0]), x.dtype, x.device)
    y, a = (each.detach().reshape(-1, each.shape[-1]).cpu().float().numpy() for each in (y, x))
    factor = float(w.global_scale)
    if quantize_activations:
        q = nv.quantize(a, global_scale=input_scale)
        a, factor = reference.decode(q.data, q.scales), factor * float(q.global_scale)
    operands = a, reference.decode(w.data, w.scales), factor, bias
    bound = reference.error_bound(*operands, "bfloat16")
    assert reference.within_bound(y.astype(BFLOAT16), reference.gemm(*operands), bound).all()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@each_device
@pytest.mark.parametrize("leading", [(), (6,), (2, 3), (1, 1), (0, 3)], ids=str)
def test_any_leading_dimensions(leading, place):
    layer = linear_at(place)
    x = input_for(layer, *leading)
    assert_result(layer(x), x)


@each_device
def test_any_strides_and_prepared_weights_without_a_bias(place):
    layer = Linear(W.prepared(device=device_at(place)))
    x = input_for(layer, 2, 3)
    misaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    for rows in (x.transpose(0, 1), x.mT.contiguous().mT, x[:, -1:], misaligned):
        assert_result(layer(rows), rows, bias=None)


@pytest.mark.parametrize("place", ["sm_80", "sm_100a", "sm_120", "gpu"])
@pytest.mark.parametrize("mode", [W4A4_GIVEN, {"quantize_activations": True}], ids=["given", "computed"])
def test_quantized_activations(mode, place):
    layer = Linear(W, BIAS, device=None if place == "gpu" else nv.Simulator(place, sm_count=2), **mode)
    for tokens in (0, 9, 10):  # the last two share a plan
        x = input_for(layer, tokens, seed=tokens)
        assert_result(layer(x), x, **mode)


def test_bad_input_is_refused():
    layer = linear_at("simulator")
    x = input_for(layer, 3)
    with pytest.raises(ValueError, match="x has K=32 and w has K=48"):
        layer(x[:, :32])
    with pytest.raises(TypeError, match="x has dtype float32"):
        layer(x.float())
    with pytest.raises(ValueError, match="x has no axes"):
        layer(x[0, 0])
    for keywords, message in [
        ({"w": x}, "w is a Tensor; weights must be an NVFP4Tensor"),
        ({"w": nv.quantize(np.ones((2, 40, 48), np.float32))}, r"it must be \[N, K\]"),
        ({"bias": BIAS[1:]}, r"bias has shape \(39,\)"),
        ({"bias": BIAS * np.nan}, r"bias\[0\] is nan"),
        ({"input_scale": 1.0}, "only quantized activations have a scale"),
        ({**W4A4_GIVEN, "input_scale": 0.0}, "input_scale is 0.0; it must be positive"),
        ({"kernel": "hopper"}, "kernel='hopper' cannot run"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            linear_at("simulator", **keywords)


@each_device
def test_opcheck_and_tracing(place):
    layer = linear_at(place)
    x = input_for(layer, 2, 3)
    report = torch.library.opcheck(ops.linear, (x, layer.packed, layer._layer, 40))
    assert len(report) >= 4 and set(report.values()) == {"SUCCESS"}
    assert_result(make_fx(layer)(x)(-x), -x)


@each_device
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_it_compiles_whole(mode, place):
    layer = linear_at(place)
    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = torch.compile(lambda x: -layer(-x), fullgraph=True, mode=mode)
    for seed, tokens in enumerate((6, 6, 6, 19, 19, 19, 6)):
        x = input_for(layer, tokens, seed=seed)
        with torch.no_grad():
            assert_result(-compiled(-x), x)
    assert place == "simulator" or not counters["inductor"]["cudagraph_skips"]


@each_device
def test_only_a_backward_pass_raises(place):
    layer = linear_at(place)
    x = input_for(layer, 3).requires_grad_()
    assert_result(y := layer(x), x)
    with pytest.raises(RuntimeError, match="have no backward pass"):
        y.sum().backward()


@pytest.mark.parametrize("architecture", ["sm_80", "sm_100a"])
def test_the_state_dict_has_modelopts_names_and_the_given_bytes(architecture):
    """Later releases must load exactly this."""
    state = Linear(W, BIAS, device=nv.Simulator(architecture), **W4A4_GIVEN).state_dict()
    assert state["weight_scale"].dtype == torch.float8_e4m3fn
    state["weight_scale"] = state["weight_scale"].view(torch.uint8)
    values = W.data, W.scales, W.global_scale, BIAS, np.array(0.002, np.float32)
    expected = dict(
        zip(("weight", "weight_scale", "weight_scale_2", "bias", "input_scale"), values, strict=True)
    )
    assert list(state) == list(expected)
    for key, tensor in state.items():
        assert tensor.is_contiguous()
        np.testing.assert_array_equal(tensor.numpy(), expected[key], strict=True)


@each_device
@pytest.mark.parametrize("how", ["file", "on the device", "key by key"])
def test_loading_replaces_the_weights_in_place(how, place):
    layer, state = linear_at(place), linear_at("simulator", OTHER, -BIAS).state_dict()
    address = layer.packed.data_ptr()
    if how == "file":
        torch.save(state, file := io.BytesIO())
        layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    elif how == "on the device":
        layer.load_state_dict({key: each.to(layer.packed.device) for key, each in state.items()})
    else:
        for key in state:
            layer.load_state_dict({key: state[key]}, strict=False)
    x = input_for(layer, 3)
    assert layer.packed.data_ptr() == address
    assert_result(layer(x), x, OTHER, -BIAS)


@pytest.mark.parametrize(
    "key, change, message",
    [
        ("bias", lambda tensor: tensor / 0, r"bias\[0\] is -?inf"),
        ("weight_scale", lambda tensor: torch.full_like(tensor, torch.nan), "NaN or negative"),
        ("weight_scale_2", lambda tensor: tensor.repeat(2), "it must hold one value"),
    ],
)
def test_a_bad_state_dict_changes_nothing(key, change, message):
    layer, state = linear_at("simulator"), linear_at("simulator", OTHER).state_dict()
    before = layer.packed.clone()
    with pytest.raises(RuntimeError, match=f"Linear was left as it was: .*{message}"):
        layer.load_state_dict(state | {key: change(state[key])})
    with pytest.raises(RuntimeError, match=r"These weights are \(40, 32\) with w, bias, but the layer's"):
        layer.load_state_dict(linear_at("simulator", random_matrix(k=32)).state_dict())
    assert torch.equal(layer.packed, before)


@each_device
def test_it_is_an_ordinary_module_but_for_pickling(place):
    layer = linear_at(place)
    assert "in_features=48, out_features=40, bias=True" in repr(layer)
    twin = copy.deepcopy(layer).to(torch.bfloat16)
    layer.load_state_dict(linear_at("simulator", OTHER).state_dict())
    with torch.inference_mode():
        assert_result(twin(x := input_for(twin, 3)), x)
    with pytest.raises(TypeError, match=r"Store its state_dict\(\)"):
        pickle.dumps(layer)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "mode", [{}, W4A4_GIVEN, {"batch_invariant": True}], ids=["W4A16", "W4A4", "invariant"]
)
def test_after_warming_up_any_count_is_captured_in_torchs_memory_alone(mode, monkeypatch):
    w, other, device = random_matrix(2304, 1024), random_matrix(2304, 1024, seed=1), device_at("gpu")
    layer, captured = Linear(other, **mode), []
    layer.warm_up(torch.bfloat16)
    loaded = set(device._kernels)
    with monkeypatch.context() as patch:
        for method in ("allocate", "borrow", "borrow_counters", "allocate_lasting"):
            patch.setattr(device, method, None)
        for tokens in (1, 7, 33, 300, 2500):
            x = input_for(layer, tokens)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured.append((graph, x, layer(x)))
    assert set(device._kernels) == loaded
    layer.load_state_dict(Linear(w, **mode).state_dict())
    for graph, x, y in captured * 2:
        y.fill_(torch.nan)
        graph.replay()
        assert_result(y, x, w, None, **(mode if mode is W4A4_GIVEN else {}))


@pytest.mark.gpu
def test_host_tensors_and_a_module_moved_to_the_host_are_refused():
    layer = linear_at("gpu")
    x = input_for(layer, 3)
    with pytest.raises(ValueError, match="x is on cpu, but the layer runs on cuda:0"):
        layer(x.cpu())
    with pytest.raises(ValueError, match="packed is on the host, but the layer is on GPU 0"):
        layer.cpu()(x)


def test_casting_a_whole_model_leaves_the_packed_weights_alone():
    layer = linear_at("simulator")
    x = input_for(layer, 2)
    assert_result(torch.nn.Sequential(layer).type(torch.bfloat16)(x), x)
