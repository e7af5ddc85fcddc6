"""The vLLM plugin. It uses only the public API of `nvfp4_gemm`, and its torch modules.

vLLM calls `register` in each of its processes, whether or not the plugin is switched on.
"""

import logging
import os
from importlib.metadata import version

_SWITCH = "NVFP4_GEMM_VLLM"
_KNOWN_RELEASE = "0.36"

# vLLM prints only the loggers under its own.
_logger = logging.getLogger("vllm.nvfp4_gemm")


def register() -> None:
    """Offer our kernels to vLLM's layers, if the environment variable NVFP4_GEMM_VLLM is 1 or fp8."""
    setting = os.environ.get(_SWITCH, "")
    if setting in ("", "0"):
        return
    if setting not in ("1", "fp8"):
        raise ValueError(
            f"{_SWITCH} is {setting!r}. Set it to 1 for the plugin, to fp8 for that precision, or to 0."
        )
    release = version("vllm")
    if release.split(".")[:2] != _KNOWN_RELEASE.split("."):
        _logger.warning("nvfp4-gemm steps aside: it knows vLLM %s, and this is %s.", _KNOWN_RELEASE, release)
        return

    from vllm import envs

    from nvfp4_gemm.vllm import selection

    # vLLM keys its compiled models on the variables in this table, and passes them on to Ray's workers.
    envs.environment_variables[_SWITCH] = lambda: setting
    selection.install("fp8" if setting == "fp8" else "exact")
    # vLLM may not have set up its logging yet, and until then only warnings are printed.
    _logger.warning("nvfp4-gemm is switched on, and leaves all but NVFP4 layers to vLLM.")
