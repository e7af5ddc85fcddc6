"""vLLM's own layers, loaded by its own loaders. One process plays each rank in turn."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from gemm.devices import simulator_for
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

import nvfp4_gemm as nv
from nvfp4_gemm.vllm import selection

HAS_GPU = torch.cuda.is_available()
PLACE = torch.device("cuda:0" if HAS_GPU else "cpu")
FORMATS = ["modelopt", "compressed-tensors"]
EXPERTS, HIDDEN, WIDTH, TOKENS = 5, 48, 64, 6
INPUT_SCALES = {"gate_proj": 0.002, "up_proj": 0.003, "down_proj": 0.004}
PREFIX = "model.layers.0.mlp"

each_format = pytest.mark.parametrize("format", FORMATS)
simulated_only = pytest.mark.skipif(HAS_GPU, reason="there is a GPU, so vLLM's layers are on it")


def quant_config(format, is_w4a4=False, ignore=()):
    if format == "modelopt":
        algorithm = "NVFP4" if is_w4a4 else "W4A16_NVFP4"
        return ModelOptNvFp4Config.from_config({"quant_algo": algorithm, "ignore": list(ignore)})
    fp4 = {"num_bits": 4, "type": "float", "group_size": 16, "symmetric": True, "strategy": "tensor_group"}
    inputs = fp4 | {"dynamic": "local"} if is_w4a4 else None
    group = {"targets": ["Linear", "lm_head"], "weights": fp4, "input_activations": inputs}
    return CompressedTensorsConfig.from_config(
        {"format": "nvfp4-pack-quantized", "config_groups": {"group_0": group}, "ignore": list(ignore)}
    )


def vllm_config(**options):
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # no layer here needs it
        return VllmConfig(**options)


@contextlib.contextmanager
def as_rank(rank=0, ranks=1, *, expert_parallel=False, kernel="portable", dtype=torch.bfloat16, **options):
    """The all-reduce does nothing, so a layer returns this rank's share. `kernel` chooses the simulator."""

    def group(rank, ranks):
        return SimpleNamespace(rank_in_group=rank, world_size=ranks, all_reduce=lambda x: x)

    load_general_plugins()
    config = vllm_config(parallel_config=ParallelConfig(enable_expert_parallel=expert_parallel), **options)
    with contextlib.ExitStack() as stack:
        groups = {"_TP": group(rank, ranks), "_DP": group(0, 1), "_PCP": group(0, 1)}
        stack.enter_context(mock.patch.multiple(parallel_state, **groups))
        if not HAS_GPU:
            stack.enter_context(mock.patch.object(selection, "_device", return_value=simulator_for(kernel)))
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(set_default_torch_dtype(dtype))
        yield config


def random_matrix(*shape, seed):
    """Each has a global scale that is far from the others'."""
    random = np.random.default_rng(seed)
    sizes = random.uniform(0.5, 2, (*shape[:-2], 1, 1)) / shape[-1] ** 0.5
    return nv.quantize((random.standard_normal(shape) * sizes).astype(np.float32))


def random_experts(width=WIDTH):
    shapes = (width, HIDDEN), (width, HIDDEN), (HIDDEN, width)
    return [random_matrix(EXPERTS, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def part_of(matrix, experts=..., rows=slice(None), columns=slice(None)):
    """`columns` counts values, and not bytes."""
    start, stop, _ = columns.indices(matrix.shape[-1])
    return nv.NVFP4Tensor(
        matrix.data[experts][..., rows, start // 2 : stop // 2],
        matrix.scales[experts][..., rows, start // 16 : stop // 16],
        np.asarray(np.asarray(matrix.global_scale)[experts]),
        scale_layout="rows",
    )


def half(rank, size):
    return slice(rank * size // 2, (rank + 1) * size // 2)


def share_of(weights, rank, expert_parallel=False):
    """Return the gate, up and down of one of two ranks, and its first expert."""
    if expert_parallel:
        experts = [slice(0, 3), slice(3, 5)][rank]
        return [part_of(stack, experts) for stack in weights], experts.start
    (gate, up, down), width = weights, half(rank, WIDTH)
    return [part_of(gate, rows=width), part_of(up, rows=width), part_of(down, columns=width)], 0


def stored(matrix, format, input_scale=None):
    """Return a matrix as a checkpoint holds it."""
    values, scales = torch.tensor(matrix.data), torch.tensor(matrix.scales).view(torch.float8_e4m3fn)
    factors = {"weight": float(matrix.global_scale)} | ({"input": input_scale} if input_scale else {})
    factors = {name: torch.tensor(factor, dtype=torch.float32) for name, factor in factors.items()}
    if format == "modelopt":
        names = {"weight": "weight_scale_2", "input": "input_scale"}
        return {"weight": values, "weight_scale": scales} | {names[name]: factors[name] for name in factors}
    divisors = {f"{name}_global_scale": 1 / factor[None] for name, factor in factors.items()}
    return {"weight_packed": values, "weight_scale": scales} | divisors


def load_linear(layer, format, matrices, input_scale=None, biases=None):
    """`matrices` and `biases` are by vLLM's shard id, which is None where nothing is joined."""
    for shard, matrix in matrices.items():
        bias = {"bias": biases[shard]} if biases else {}
        for name, tensor in (stored(matrix, format, input_scale) | bias).items():
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, tensor, *([] if shard is None else [shard]))
    return layer


def new_experts(config, width=WIDTH, **options):
    """The router gives what `run_experts` is told to."""

    def router(gating_output, **_):
        ids, weights = gating_output.chunk(2, dim=1)
        return weights.contiguous(), ids.int()

    options = {"custom_routing_function": router, "prefix": f"{PREFIX}.experts"} | options
    with PLACE:
        return FusedMoEFactory(EXPERTS, 2, HIDDEN, width, quant_config=config, **options)


def load_experts(layer, format, weights, is_w4a4=False):
    tensors = [
        (f"{expert}.{name}.{suffix}", tensor)
        for (name, scale), stack in zip(INPUT_SCALES.items(), weights, strict=True)
        for expert in range(EXPERTS if stack else 0)
        for suffix, tensor in stored(part_of(stack, expert), format, is_w4a4 * scale * (expert + 1)).items()
    ]
    assert list(layer.load_weights(tensors))
    return layer


def finish(layer):
    with mock.patch("vllm.model_executor.model_loader.utils.maybe_retie_word_embeddings"):
        process_weights_after_loading(layer, None, PLACE)
    return layer


def to_torch(array):
    dtype = getattr(torch, array.dtype.name)
    return torch.tensor(array.astype(np.float32), dtype=dtype, device=PLACE)


def to_numpy(tensor):
    return tensor.cpu().float().numpy().astype(str(tensor.dtype).removeprefix("torch."))


def expert_arguments(x, ids, weights):
    return to_torch(x), to_torch(np.concatenate([ids.astype(np.float32), weights], axis=1))


def run_experts(layer, config, *arguments):
    with set_forward_context(None, config), torch.inference_mode():
        return layer(*arguments)


def after_rounding(truth, bound):
    """Widen a bound for a sum that torch rounds to bfloat16."""
    return bound + 2**-8 * (abs(truth) + bound)
