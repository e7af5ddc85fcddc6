"""Two processes on the simulator, between which vLLM itself sends the tokens and sums the results."""

from unittest import mock

import numpy as np
import pytest
import torch
from gemm.devices import simulator_for
from moe.layers import BFLOAT16, random_inputs
from vllm.config import ParallelConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.forward_context import set_forward_context
from vllm.plugins import load_general_plugins
from vllm_plugin import layers

from nvfp4_gemm import reference
from nvfp4_gemm.vllm import selection

WEIGHTS = layers.random_experts()
INPUTS = random_inputs(layers.TOKENS, 2, layers.EXPERTS, layers.HIDDEN, BFLOAT16)
OWN_TOKENS = slice(0, 2), slice(2, 6)


def all_gatherv(communicator, tensors, dim, sizes):
    """vLLM has this collective and the next only for GPUs."""
    gathered = [None, None]
    torch.distributed.all_gather_object(gathered, tensors)
    return [torch.cat(each, dim) for each in zip(*gathered, strict=True)]


def reduce_scatterv(communicator, tensor, dim, sizes):
    return communicator.all_reduce(tensor).split(sizes, dim)[communicator.rank_in_group]


def run_rank(rank, folder, format, tensor_ranks, data_ranks, expert_parallel):
    torch.set_num_threads(1)  # a fork has none of its parent's threads
    load_general_plugins()
    torch.set_default_dtype(torch.bfloat16)
    config = layers.vllm_config(parallel_config=ParallelConfig(enable_expert_parallel=expert_parallel))
    with set_current_vllm_config(config), mock.patch.object(selection, "_device") as device:
        device.return_value = simulator_for("portable")
        init_distributed_environment(2, rank, f"file://{folder}/store", rank, backend="gloo")
        vars(config.parallel_config).update(
            data_parallel_size=data_ranks, data_parallel_rank=rank // tensor_ranks
        )
        initialize_model_parallel(tensor_ranks)
        layer = layers.finish(
            layers.load_experts(layers.new_experts(layers.quant_config(format)), format, WEIGHTS)
        )
        tokens = OWN_TOKENS[rank] if data_ranks == 2 else slice(None)
        x, routing = layers.expert_arguments(*(each[tokens] for each in INPUTS))
        with set_forward_context(None, config, len(x), torch.tensor([2, 4])):
            np.save(folder / f"{rank}.npy", layer(x, routing).float().numpy())


@layers.simulated_only
@pytest.mark.parametrize(
    "format, tensor_ranks, data_ranks, expert_parallel",
    [("modelopt", 2, 1, False), ("compressed-tensors", 2, 1, True), ("modelopt", 1, 2, True)],
    ids=["tensor", "expert", "data and expert"],
)
def test_the_shares_add_up(format, tensor_ranks, data_ranks, expert_parallel, tmp_path, monkeypatch):
    monkeypatch.setattr(CpuCommunicator, "all_gatherv", all_gatherv)
    monkeypatch.setattr(CpuCommunicator, "reduce_scatterv", reduce_scatterv)
    arguments = tmp_path, format, tensor_ranks, data_ranks, expert_parallel
    torch.multiprocessing.start_processes(run_rank, arguments, nprocs=2, start_method="fork")

    shares = [
        reference.moe(*INPUTS, *weights, first_expert=first)
        for weights, first in (layers.share_of(WEIGHTS, rank, expert_parallel) for rank in (0, 1))
    ]
    truth, bound = np.sum(shares, axis=0)
    for rank in (0, 1):
        tokens = OWN_TOKENS[rank] if data_ranks == 2 else slice(None)
        y = np.load(tmp_path / f"{rank}.npy").astype(BFLOAT16)
        assert reference.within_bound(y, truth[tokens], layers.after_rounding(truth, bound)[tokens]).all()
