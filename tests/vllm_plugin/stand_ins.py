"""Lets vLLM's Python run offline, without its compiled kernels, and on torch 2.11.

No stand-in touches a weight. Where vLLM is installed whole, only the environment is set.
"""

import importlib
import inspect
import operator
import os
import sys
from types import ModuleType, SimpleNamespace

import torch
import torch.fx.passes.split_module as splitting

ENVIRONMENT = {
    "NVFP4_GEMM_VLLM": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}

# vLLM's modules name these as they are imported. They have no implementation, so a call would raise.
UNUSED_OPS = [
    "rms_norm",
    "dynamic_per_token_scaled_fp8_quant",
    "dynamic_scaled_fp8_quant",
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_static_fp8_quant",
    "rotary_embedding",
    "silu_and_mul",
    "silu_and_mul_per_block_quant",
    "silu_and_mul_quant",
    "static_scaled_fp8_quant",
]

_libraries = []


def install():
    os.environ.update(ENVIRONMENT)
    if not torch.cuda.is_available():
        os.environ["VLLM_TARGET_DEVICE"] = "cpu"
        return
    if "tuple_return" not in inspect.signature(splitting.split_module).parameters:
        splitting.split_module = _returning_tuples(splitting.split_module)
        torch.accelerator.empty_host_cache = lambda: None
    try:
        importlib.import_module("vllm._C_stable_libtorch")
    except ImportError:
        _replace_extensions()


def _replace_extensions():
    for name in ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C"):
        sys.modules[name] = ModuleType(name)
    _libraries.append(library := torch.library.Library("_C", "FRAGMENT"))
    for name in UNUSED_OPS:
        library.define(f"{name}(Tensor x) -> ()")
    vars(torch.ops._C).update(
        cutlass_scaled_mm_supports_fp8=lambda capability: False,
        cutlass_scaled_mm_supports_block_fp8=lambda capability: False,
        get_cuda_view_from_cpu_tensor=_gpu_view,
        weak_ref_tensor=lambda tensor: tensor,
    )
    torch.ops._moe_C.topk_softmax = _topk_softmax


def _gpu_view(tensor):
    """A GPU reads pinned memory at the host's address."""
    assert tensor.is_pinned() and tensor.is_contiguous()
    interface = {
        "shape": (tensor.nbytes,),
        "typestr": "|u1",
        "data": (tensor.data_ptr(), False),
        "version": 2,
    }
    memory = SimpleNamespace(__cuda_array_interface__=interface, owner=tensor)
    return torch.as_tensor(memory, device="cuda").view(tensor.dtype).view(tensor.shape)


def _topk_softmax(weights, ids, sources, logits, renormalize, bias, is_padding):
    assert bias is None
    best, chosen = logits.float().softmax(dim=-1).topk(ids.shape[1])
    weights.copy_(best / best.sum(dim=-1, keepdim=True) if renormalize else best)
    ids.copy_(chosen if is_padding is None else chosen.masked_fill(is_padding[:, None], -1))


def _returning_tuples(split_module):
    """Add the option with which even a piece that has one result returns a tuple."""

    def split(*arguments, tuple_return=False, **keywords):
        whole = split_module(*arguments, **keywords)
        for call in whole.graph.find_nodes(op="call_module") if tuple_return else ():
            piece = whole.get_submodule(call.target)
            output = piece.graph.output_node()
            if isinstance(output.args[0], torch.fx.Node):
                output.args = (output.args,)
                piece.recompile()
                with whole.graph.inserting_after(call):
                    first = whole.graph.call_function(operator.getitem, (None, 0))
                call.replace_all_uses_with(first)
                first.args = call, 0
        whole.recompile()
        return whole

    return split
