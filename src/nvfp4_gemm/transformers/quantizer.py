"""transformers' quantizer hooks. It loads what is not quantized, and we fill in the rest afterwards.

To transformers this is a quantizer that works while loading, and finds nothing to quantize. So the other
weights are renamed and cast just as in a 16-bit checkpoint.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from nvfp4_gemm import CheckpointError, open_checkpoint
from nvfp4_gemm.transformers.dequantizing import Dequantizer
from nvfp4_gemm.transformers.modules import Replacer
from nvfp4_gemm.transformers.placement import find_places, hide_from_loading

_METHOD = "nvfp4_gemm"


@dataclass
class Loading:
    """One call of `load_model`. `unplaced` receives the quantized modules that the model does not have."""

    folder: Path
    filler: Replacer | Dequantizer
    key_mapping: dict[str, str] | None
    expert_options: list[str]  # the arguments given that only experts can use
    unplaced: list[str] = field(default_factory=list)


@register_quantization_config(_METHOD)
class Nvfp4GemmConfig(QuantizationConfigMixin):
    """It takes a `Loading` to the quantizer. That is no setting, so it is neither printed nor copied."""

    __slots__ = ("loading",)

    def __init__(self, loading: Loading | None = None) -> None:
        self.quant_method = _METHOD  # type: ignore[misc]  # the base class has a __dict__
        self.loading = loading

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)()


@register_quantizer(_METHOD)
class Nvfp4GemmQuantizer(HfQuantizer):
    is_compileable = True
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        loading = self.quantization_config.loading
        self._checkpoint = open_checkpoint(loading.folder)
        self._places, loading.unplaced = find_places(model, self._checkpoint, loading.key_mapping)
        if not self._places and not loading.unplaced:
            raise CheckpointError(
                f"{loading.folder}: nothing in it is quantized. Load it with from_pretrained, or run "
                "`nvfp4-gemm quantize` on it first."
            )
        if loading.expert_options and all(place.layer is None for place in self._places):
            name = loading.expert_options[0]
            raise ValueError(f"{name} was given, but {loading.folder} has no quantized experts. Omit it.")
        hide_from_loading(model, self._places)
        self._shapes = _shapes(model)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        loading = self.quantization_config.loading
        filler = loading.filler
        with self._checkpoint as checkpoint:
            # Under a quantizer, transformers 5.17 takes tensors of any shape.
            for name, shape in _shapes(model).items():
                if shape != self._shapes.get(name, shape):
                    raise CheckpointError(
                        f"{loading.folder}: {name} has shape {shape}, but config.json gives it "
                        f"{self._shapes[name]}. Check that they belong to one model."
                    )
            for place in tqdm(self._places, desc="Loading FP4 weights"):
                fill = filler.fill_linear if place.layer is None else filler.fill_experts
                fill(model, place, checkpoint)
        # The model keeps its quantizer, and must stay easy to copy.
        del self._checkpoint, self._places, self._shapes
        self.quantization_config.loading = None
        return model.eval()


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
