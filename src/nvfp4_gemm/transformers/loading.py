"""`load_model`: its arguments, and the call of `from_pretrained`."""

import copy
import os
import re
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers.utils import cached_file

from nvfp4_gemm import Activation, CheckpointError, NoGpuError, Simulator
from nvfp4_gemm.transformers.dequantizing import Dequantizer
from nvfp4_gemm.transformers.errors import reading
from nvfp4_gemm.transformers.modules import Replacer
from nvfp4_gemm.transformers.quantizer import Loading, Nvfp4GemmConfig

_MODEL_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HALF_TYPES = (torch.bfloat16, torch.float16)
_HUB_KEYWORDS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_PARALLEL_KEYWORDS = ("tp_plan", "tp_size", "distributed_config", "device_mesh")
_ONE_DEVICE = "load_model puts the whole model on one device. Name that with device= instead."


def load_model(
    path: str | os.PathLike[str],
    device: Any = None,
    dequantize: bool = False,
    *,
    quantize_activations: bool | Literal["computed"] | None = None,
    activation: Activation | str | None = None,
    experts: range | None = None,
    tensor_parallel: tuple[int, int] | None = None,
    kernel: str | None = None,
    precision: str = "exact",
    **keywords: Any,
) -> Any:
    """Load an NVFP4 or MXFP4 checkpoint as a transformers model whose FP4 modules run on our kernels.

    Parameters
    ----------
    path
        A folder, or a model's name on Hugging Face.
    device
        A GPU's number or name, by default torch's current one. With a `Simulator`, the model is on the CPU.
    dequantize
        Expand the weights to the model's dtype instead, which needs none of our kernels. `device` may then be
        any of torch's, and is the CPU by default if there is no GPU.
    quantize_activations
        As in `load_moe`, for dense layers too. But None is W4A16 on a GPU that has no FP4 tensor cores.
    activation, kernel, precision
        As in `load_moe`.
    experts, tensor_parallel
        As in `load_moe`. Each `Experts` then returns this rank's share, which the caller must sum over ranks.
    **keywords
        Those of `from_pretrained`.

    Returns
    -------
    transformers.PreTrainedModel
        It is in evaluation mode.

    Raises
    ------
    CheckpointError
        If the checkpoint is damaged, or the model has a quantized module that we cannot run.
    """
    if quantize_activations not in (None, False, True, "computed"):
        raise ValueError(
            f'quantize_activations={quantize_activations!r} must be None, False, True or "computed". '
            "Omit it for the faster that the checkpoint allows."
        )
    device = _device(device, dequantize, keywords)
    torch_device = torch.device("cpu") if isinstance(device, Simulator) else device
    shares = {"experts": experts, "tensor_parallel": tensor_parallel}
    options = {"kernel": kernel, "precision": precision}  # of both `MoE` and `Linear`
    if dequantize:
        for name, value in {
            "quantize_activations": quantize_activations or None,
            **shares,
            **options,
            "precision": None if precision == "exact" else precision,
        }.items():
            if value is not None:
                raise ValueError(f"{name} is for our kernels, which dequantize=True does not use. Omit one.")

    path = folder_or_name(path)
    hub = {name: value for name in _HUB_KEYWORDS if (value := keywords.pop(name, None)) is not None}
    dtype = keywords.pop("dtype", None) or keywords.pop("torch_dtype", None) or "auto"
    wants_report = keywords.pop("output_loading_info", False)
    folder = _folder(path, hub)
    config, keywords = _config(path, hub, keywords)
    _check_generation_config(path, hub)
    dtype = _dtype(dtype, config, dequantize)
    if dequantize:
        filler: Dequantizer | Replacer = Dequantizer(torch_device, dtype, activation)
    else:
        filler = Replacer(device, dtype, quantize_activations, {"activation": activation, **shares}, options)
    for_experts = [name for name, value in {"activation": activation, **shares}.items() if value is not None]
    loading = Loading(folder, filler, keywords.get("key_mapping"), for_experts)
    try:
        model, report = _auto_class(config).from_pretrained(
            path,
            config=config,
            dtype=dtype,
            device_map={"": torch_device},
            quantization_config=Nvfp4GemmConfig(loading),
            output_loading_info=True,
            # Kernels from the hub may replace a whole block with code that reads its 16-bit weights.
            **{"use_kernels": False, **hub, **keywords},
        )
    except KeyError as error:
        raise CheckpointError(
            f"{folder}: transformers looked up {error} and did not find it. "
            "Check config.json and model.safetensors.index.json."
        ) from error
    # transformers would go on with random numbers.
    if missing := sorted(report["missing_keys"]):
        unplaced = (
            f" The model has no place for its quantized {loading.unplaced[0]}." if loading.unplaced else ""
        )
        raise CheckpointError(
            f"{folder}: {type(model).__name__} needs {missing[0]}, which the checkpoint lacks "
            f"({len(missing)} missing in all).{unplaced} Check the download, or pass key_mapping=."
        )
    if dequantize:
        model.hf_quantizer.remove_quantization_config(model)
    return (model, report) if wants_report else model


def folder_or_name(path: str | os.PathLike[str]) -> str:
    """transformers would take a mistyped folder for a model's name, and complain of its form."""
    path = os.path.expanduser(path)
    if not os.path.isdir(path) and (os.path.lexists(path) or not _MODEL_NAME.fullmatch(path)):
        raise CheckpointError(
            f"{path}: there is no such folder. Give the model's folder, or its name on Hugging Face."
        )
    return path


def _device(device: Any, dequantize: bool, keywords: dict[str, Any]) -> Any:
    """Return a `Simulator` or one of torch's devices. A `device_map` will do if it means a single device."""
    for name in _PARALLEL_KEYWORDS:
        if keywords.get(name) is not None:
            raise ValueError(f"{name} was given, but {_ONE_DEVICE}")
    if (device_map := keywords.pop("device_map", None)) is not None:
        places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
        is_automatic = places <= {"auto", "balanced", "balanced_low_0", "sequential"}
        if device is not None or len(places) > 1 or (is_automatic and torch.cuda.device_count() > 1):
            raise ValueError(f"device_map={device_map!r} was given, but {_ONE_DEVICE}")
        device = None if is_automatic else places.pop()
    if isinstance(device, Simulator):
        return device
    if device is None:
        device = "cpu" if dequantize and not torch.cuda.is_available() else "cuda"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        if not dequantize:
            raise ValueError(
                f"device is {device}, where our kernels do not run. Use a GPU, or dequantize=True."
            )
        return device
    if not torch.cuda.is_available():
        raise NoGpuError("torch sees none. With dequantize=True, the model runs on the CPU in 16 bits")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _folder(path: str, hub: dict[str, Any]) -> Path:
    """For a model's name, this is where transformers will put the weights. It reads neither other file."""
    for name in ("hf_quant_config.json", "quantization_config.json"):
        cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub)
    config = cached_file(path, "config.json", **hub)
    if config is None:
        raise CheckpointError(
            f"{path}: there is no config.json. Give a model's folder in transformers' layout."
        )
    return Path(config).parent


def _config(path: str, hub: dict[str, Any], keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the config without its quantization, so that ours is the only one, and the other keywords."""
    if isinstance(given := keywords.pop("config", None) or path, transformers.PreTrainedConfig):
        config, others = copy.deepcopy(given), keywords
    else:
        with reading(given, "config.json"):
            config, others = transformers.AutoConfig.from_pretrained(
                given, return_unused_kwargs=True, **hub, **keywords
            )
        others = {
            name: value for name, value in keywords.items() if name in others or name == "trust_remote_code"
        }
    for level in (config, config.get_text_config(decoder=True)):
        vars(level).pop("quantization_config", None)
    return config, others


def _check_generation_config(path: str, hub: dict[str, Any]) -> None:
    """transformers would pass over a file that it cannot read, and so lose the model's stop tokens."""
    name = "generation_config.json"
    if cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub):
        with reading(path, name):
            transformers.GenerationConfig.from_pretrained(path, **hub)


def _dtype(given: Any, config: Any, dequantize: bool) -> torch.dtype:
    if given == "auto":
        stated = config.dtype or config.get_text_config(decoder=True).dtype
        return stated if stated in _HALF_TYPES or (dequantize and stated) else torch.bfloat16
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if dtype not in _HALF_TYPES and not (dequantize and isinstance(dtype, torch.dtype)):
        raise ValueError(
            f"dtype={given!r} must be bfloat16 or float16, or with dequantize=True any of torch's."
        )
    return dtype


def _auto_class(config: Any) -> Any:
    """Some models that also take images have no class for text alone."""
    kind = type(config)
    if (
        kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
