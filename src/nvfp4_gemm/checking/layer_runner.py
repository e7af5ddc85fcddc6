"""Runs the cases of the MoE layer, and judges every byte of their outputs."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm import reference
from nvfp4_gemm.checking.layer_case import LayerCase, LayerWay
from nvfp4_gemm.checking.layer_numbers import LayerNumbers, numbers_of
from nvfp4_gemm.checking.placement import Placed, poisoned, poisoned_output
from nvfp4_gemm.checking.verdict import MismatchError, fault_in, refuse_strays, tensor_core_of
from nvfp4_gemm.execution.first_use import checking_results
from nvfp4_gemm.kernels.dispatch import forced_builds
from nvfp4_gemm.moe import MoE, route
from nvfp4_gemm.runtime.device import Device

# FP8's worst-case bound says little about a wide layer. There, no one value of h that rounds the other way
# can move the result far, so its error is also limited as a whole.
_LEAST_WIDTH_FOR_A_NORM = 768
_FP8_ERROR_IN_NORM = 0.02


def run_layer_case(case: LayerCase, way: LayerWay, kernel: str, device: Device) -> None:
    """Raise `MismatchError` unless a layer on this kernel gets the case right."""
    numbers = numbers_of(case, way)
    build = kernel
    try:
        routing = _routed(case, case.scoring, numbers, device) if case.scoring else numbers[2:4]
        call = numbers.x, *routing
        truth, bound = reference.moe(*call, **numbers.layer | tensor_core_of(device))
        for build in forced_builds(kernel):
            _run(case, numbers, call, truth, bound, build, device)
    except MismatchError as error:
        raise MismatchError(f"{build} on {device.facts.name} fails {case.name!r} ({way}): {error}.") from None


def _run(
    case: LayerCase,
    numbers: LayerNumbers,
    call: tuple[NDArray[Any], ...],
    truth: NDArray[np.float64],
    bound: NDArray[np.float64],
    kernel: str,
    device: Device,
) -> None:
    layer = MoE(
        **numbers.layer, total_experts=case.experts + 2 * case.first_expert, kernel=kernel, device=device
    )
    arguments = [Placed(device, values, case.layout).array for values in call]

    def result() -> NDArray[Any]:
        layout = "padded" if case.layout == "dense" else case.layout
        out = poisoned_output(device, numbers.x.shape, numbers.x.dtype.name, layout)
        with checking_results():
            layer(*arguments, out=out.array)
        return _only_elements(out)

    found = result()
    _require("the result", found, truth, reference.within_bound(found, truth, bound))
    if layer.precision == "fp8" and case.expert_width >= _LEAST_WIDTH_FOR_A_NORM:
        error, size = (np.linalg.norm(each) for each in (found.astype(np.float64) - truth, truth))
        if not error <= _FP8_ERROR_IN_NORM * size:
            raise MismatchError(f"the result is off by {error / size:.1%} in norm")
    if known := case.known:
        hidden = float(ml_dtypes.float8_e4m3fn(known.hidden)) if layer.precision == "fp8" else known.hidden
        value = hidden * (case.expert_width if known.sums_channels else 1)
        expected = reference.round_to(np.full(found.shape, value), found.dtype)
        _require("the result", found, expected, found == expected)
    for run in range(1, case.runs):
        again = result()
        _require(f"run {run + 1}", again, found, again.view(np.uint16) == found.view(np.uint16))


def _routed(case: LayerCase, scoring: str, numbers: LayerNumbers, device: Device) -> tuple[NDArray[Any], ...]:
    outputs = [
        poisoned_output(device, (case.tokens, case.top_k), each, "dense") for each in ("int32", "float32")
    ]
    logits = Placed(device, numbers.router_logits, case.layout).array
    keywords: dict[str, Any] = {"scoring": scoring, "scale": 2.5}
    if case.groups > 1:
        bias = np.cos(np.arange(case.experts, dtype=np.float32)) / 4
        keywords |= {"bias": bias, "groups": case.groups, "top_groups": case.groups // 2}
    route(logits, case.top_k, **keywords, out=(outputs[0].array, outputs[1].array), device=device)
    ids, weights = map(_only_elements, outputs)
    true_ids, truth, bound = reference.route(numbers.router_logits, case.top_k, **keywords)
    _require("expert_ids", ids, true_ids, ids == true_ids)
    _require("expert_weights", weights, truth, reference.within_bound(weights, truth, bound))
    return ids, weights


def _only_elements(output: Placed) -> NDArray[Any]:
    memory = output.read_memory()
    elements = output.elements(memory).copy()
    output.elements(memory)[...] = poisoned((), elements.dtype)
    refuse_strays(output, memory, "the output")
    return elements


def _require(name: str, found: NDArray[Any], expected: NDArray[Any], is_right: NDArray[np.bool_]) -> None:
    if fault := fault_in(found, expected, is_right):
        raise MismatchError(f"{name} has {fault}")
