"""`dequantize=True`: gives a model's quantized modules their weights as floats, with none of our kernels."""

from typing import Any

import numpy as np
import torch

import nvfp4_gemm as nv
from nvfp4_gemm.transformers.placement import Place, layout_of, read_experts, read_linear


class Dequantizer:
    """torch does the arithmetic, on the model's device, which is far quicker than NumPy on the host."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, activation: nv.Activation | str | None
    ) -> None:
        self._device, self._dtype, self._activation = device, dtype, activation
        every_byte, ones = np.arange(256, dtype=np.uint8)[None], np.full((1, 32), 0x38, np.uint8)
        pairs = nv.dequantize(nv.NVFP4Tensor(every_byte, ones, scale_layout="rows"))
        self._pairs = self._tensor(pairs).view(256, 2)

    def fill_linear(self, model: Any, place: Place, checkpoint: nv.Checkpoint) -> None:
        w, bias = read_linear(place, checkpoint)
        self._set(place, "weight", self._matrix(w.data, w.scales, w.global_scale))
        if bias is not None:
            self._set(place, "bias", self._tensor(bias))

    def fill_experts(self, model: Any, place: Place, checkpoint: nv.Checkpoint) -> None:
        arguments = read_experts(place, checkpoint, quantize_activations=False, activation=self._activation)
        layout = layout_of(place.module)

        def joined(parts: list[torch.Tensor]) -> torch.Tensor:
            return torch.stack(parts, 1 if layout.is_concatenated else 2).flatten(1, 2)

        for names in (["gate", "up"] if layout.has_gate else ["up"], ["down"]):
            key = "_".join([*names, "proj"])
            weights = joined([self._stack(arguments[name]) for name in names])
            self._set(place, key, weights.mT if layout.is_transposed else weights)
            if layout.has_bias:
                self._set(
                    place, f"{key}_bias", joined([self._tensor(arguments[f"{name}_bias"]) for name in names])
                )

    def _stack(self, w: nv.NVFP4Tensor) -> torch.Tensor:
        return torch.stack(
            [self._matrix(*each) for each in zip(w.data, w.scales, w.global_scale, strict=True)]
        )

    def _matrix(self, data: Any, scales: Any, global_scale: Any) -> torch.Tensor:
        blocks = self._pairs.index_select(0, self._tensor(data).flatten().int()).view(*scales.shape, -1)
        blocks *= self._tensor(scales).view(torch.float8_e4m3fn).float().unsqueeze(-1)
        return blocks.mul_(float(global_scale)).flatten(1).to(self._dtype)

    def _tensor(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def _set(self, place: Place, key: str, values: torch.Tensor) -> None:
        setattr(place.module, key, torch.nn.Parameter(values.to(self._dtype).contiguous()))
