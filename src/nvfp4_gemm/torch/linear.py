"""A dense layer with NVFP4 weights, as a torch module."""

from typing import Any

import torch

from nvfp4_gemm import FunctionalLinear, NVFP4Tensor, PreparedWeights
from nvfp4_gemm.torch import ops
from nvfp4_gemm.torch.module import PackedModule


class Linear(PackedModule):
    """`nvfp4_gemm.linear` with torch's weights, scratch and results. It works with torch.compile and graphs.

    The arguments are those of `FunctionalLinear`. It copies them and keeps no reference. A `Simulator` as
    `device` gives a module for CPU tensors. It is for inference: a backward pass through it raises.
    """

    def __init__(
        self,
        w: NVFP4Tensor | PreparedWeights,
        bias: Any = None,
        *,
        quantize_activations: bool = False,
        input_scale: Any = None,
        batch_invariant: bool = False,
        kernel: str | None = None,
        device: Any = None,
        precision: str = "exact",
    ) -> None:
        functional = FunctionalLinear(
            w,
            bias,
            quantize_activations=quantize_activations,
            input_scale=input_scale,
            batch_invariant=batch_invariant,
            kernel=kernel,
            device=device,
            precision=precision,
        )
        n, k = functional.shape
        description = f"in_features={k}, out_features={n}, bias={bias is not None}"
        description += f", quantize_activations={quantize_activations}"
        if precision != "exact":
            description += f", precision={precision!r}"
        super().__init__(functional, description)
        functional.pack(w, bias, input_scale=input_scale, out=self.packed)
        self.out_features, self.in_features = n, k

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Take float16 or bfloat16 `[..., in_features]`, and return `[..., out_features]` of that dtype."""
        if ops.needs_op(x):
            return ops.linear(x, self.packed, self._layer, self.out_features)
        return ops.run_linear(x, self._buffers["packed"], self._layer, self.out_features)
