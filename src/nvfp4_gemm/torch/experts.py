"""The routed experts of one layer, as a torch module."""

import torch

from nvfp4_gemm import MoE
from nvfp4_gemm.torch import ops
from nvfp4_gemm.torch.module import PackedModule


class Experts(PackedModule):
    """A `MoE` whose weights, scratch and results are torch's. It works with torch.compile and CUDA graphs.

    It copies the layer's weights and keeps no reference to it. A layer on a `Simulator` gives a module
    for CPU tensors. It is for inference: a backward pass through it raises.
    """

    def __init__(self, moe: MoE) -> None:
        if not isinstance(moe, MoE):
            raise TypeError(f"moe is a {type(moe).__name__}; it must be a MoE. Make one, or use load_moe.")
        super().__init__(moe.functional, repr(moe).removeprefix("MoE(").removesuffix(")"))
        moe.copy_weights(self.packed)

    def forward(
        self, x: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor
    ) -> torch.Tensor:
        """Return each token's weighted sum of its experts' results, with the shape and dtype of `x`.

        `x` is `[..., H]`. The other two are `[..., top_k]`, or `[tokens, top_k]`, with the dtypes of `MoE`.
        """
        shape = expert_ids.shape
        if expert_weights.shape != shape or (len(shape) != 2 and shape[:-1] != x.shape[:-1]):
            raise ValueError(
                f"x has shape {tuple(x.shape)}, expert_ids {tuple(expert_ids.shape)} and expert_weights "
                f"{tuple(expert_weights.shape)}; the last two must both be [..., top_k] for x's [..., H]. "
                "Reshape them."
            )
        if ops.needs_op(x, expert_weights):
            return ops.experts(x, expert_ids, expert_weights, self.packed, self._layer)
        return ops.run_experts(x, expert_ids, expert_weights, self._buffers["packed"], self._layer)
