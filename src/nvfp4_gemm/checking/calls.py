"""Turns a case into the arguments of a call, in one of the three forms, with its operands on a device."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm import formats, gemm
from nvfp4_gemm.checking.case import Case, Way
from nvfp4_gemm.checking.placement import Placed, poisoned, poisoned_output
from nvfp4_gemm.checking.products import Matrix, products_of
from nvfp4_gemm.gemm.plan import Plan, variants_of
from nvfp4_gemm.kernels.dispatch import forced_builds
from nvfp4_gemm.planning.problem import SCALE_K, Form
from nvfp4_gemm.runtime.arrays import Array, numpy_dtype
from nvfp4_gemm.runtime.device import Device
from nvfp4_gemm.tensor import NVFP4Tensor

_FUNCTIONS: dict[Form, Any] = {
    Form.LISTED: (gemm.grouped_gemm, gemm.plan_grouped_gemm),
    Form.OFFSETS: (gemm.expert_gemm, gemm.plan_expert_gemm),
    Form.COUNTS: (gemm.masked_gemm, gemm.plan_masked_gemm),
}


class PlacedCall:
    """A case, ready to run.

    Attributes
    ----------
    outputs
        Poisoned, and between guard bands.
    regions
        For each of `products`, which output holds its result, and the index of its rows there.
    """

    def __init__(self, case: Case, way: Way, device: Device) -> None:
        self.case, self.way, self.device = case.in_form(way.form), way, device
        self.products = products_of(self.case)
        self.outputs: list[Placed] = []
        self.regions: list[tuple[int, Any]] = []
        self.arguments, self.keywords = self._listed() if way.form == Form.LISTED else self._stacked()
        self.keywords["alpha"] = self._factor([product.factors.alpha for product in self.products])
        self.keywords["precision"] = case.precision

    def run(self, **keywords: Any) -> None:
        """Make the one-shot call."""
        _FUNCTIONS[self.way.form][0](*self.arguments, device=self.device, **self.keywords, **keywords)

    def plan(self, **keywords: Any) -> Plan:
        return _FUNCTIONS[self.way.form][1](*self.arguments, device=self.device, **self.keywords, **keywords)

    def plans_by_build(self, kernel: str) -> dict[str, Plan]:
        """Return a plan for each of the kernel's builds that takes this call, by its forced name."""
        plans: dict[str, Plan] = {}
        for build in forced_builds(kernel):
            plan = self.plan(kernel=build)
            if variants_of(plan) not in map(variants_of, plans.values()):
                plans[build] = plan
        return plans

    def linear_calls(self, **keywords: Any) -> list[Callable[[], object]]:
        """Return a call of `linear` for each group of the listed form."""
        operands = zip(*self.arguments, self.keywords["bias"], self.keywords["out"], strict=True)
        keywords["precision"] = self.case.precision
        return [
            partial(
                gemm.linear, *each, alpha=self._factor(product.factors.alpha), device=self.device, **keywords
            )
            for each, product in zip(operands, self.products, strict=True)
        ]

    def poison(self) -> None:
        for output in self.outputs:
            output.write(poisoned(output.array.shape, numpy_dtype(self.case.out_type)))

    def results(self) -> list[NDArray[Any]]:
        """Return each group's result."""
        outputs = [output.read() for output in self.outputs]
        return [outputs[output][rows] for output, rows in self.regions]

    def _listed(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        a, b, biases = [], [], []
        for product in self.products:
            a.append(self._operand(product.a, self._factor(product.factors.activation_global)))
            b.append(self._weights(product.b, self._factor(product.factors.weight_global)))
            biases.append(None if product.bias is None else self._small(product.bias))
        self.regions = [(group, slice(None)) for group in range(len(self.products))]
        return (a, b), {"out": [self._output((m, n)) for m, n, _ in self.case.shapes], "bias": biases}

    def _stacked(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        case, products = self.case, self.products
        n, k = case.expert_shape
        experts = range(len(products))
        rows: Sequence[Any]
        tokens: tuple[int, ...]
        if self.way.form == Form.OFFSETS:
            offsets = (0, *itertools.accumulate(case.m))
            sizes, tokens = case.offsets or offsets, (offsets[-1] + case.spare_rows,)
            rows = list(itertools.starmap(slice, itertools.pairwise(offsets)))
        else:
            sizes, tokens = case.counts or case.m, (len(products), max(case.m, default=0) + case.spare_rows)
            rows = [(expert, slice(case.m[expert])) for expert in experts]
        self.regions = [(0, index) for index in rows]

        a = _gathered([product.a for product in products], rows, (*tokens, k), case.activation_type)
        b = _gathered([product.b for product in products], experts, (len(products), n, k), "nvfp4")
        bias = None
        if case.bias_type is not None:
            biases = np.array([product.bias for product in products])
            bias = self._small(biases[0] if case.shares_factors else biases)
        arguments = (
            self._operand(a, self._factor([product.factors.activation_global for product in products])),
            self._weights(b, self._factor([product.factors.weight_global for product in products])),
            self._input(np.array(sizes, np.int32)),
        )
        return arguments, {"out": self._output((*tokens, n)), "bias": bias}

    def _weights(self, matrix: Matrix, global_scale: Any) -> Any:
        weights = self._operand(matrix, global_scale)
        return weights.prepared(device=self.device) if self.way.is_prepared else weights

    def _operand(self, matrix: Matrix, global_scale: Any) -> Any:
        data, scales = matrix
        if scales is None:
            return self._input(data)
        if self.case.scale_layout == "blocked":
            scales = ~formats.to_blocked(~scales)  # which pads with NaN instead of zero
        return NVFP4Tensor(
            self._input(data), self._input(scales), global_scale, scale_layout=self.case.scale_layout
        )

    def _factor(self, values: float | list[float]) -> Any:
        if self.case.factors is None:
            return None
        if isinstance(values, list) and self.case.shares_factors:
            values = values[0]
        if isinstance(values, float) and self.case.factors == "host":
            return values
        return self._small(np.array(values, np.float32))

    def _small(self, values: NDArray[Any]) -> Any:
        return values if self.case.factors == "host" else self._input(values)

    def _input(self, values: NDArray[Any]) -> Array:
        return Placed(self.device, values, self.case.input_layout).array

    def _output(self, shape: tuple[int, ...]) -> Array:
        self.outputs.append(poisoned_output(self.device, shape, self.case.out_type, self.case.out_layout))
        return self.outputs[-1].array


def _gathered(matrices: list[Matrix], places: Sequence[Any], shape: tuple[int, ...], dtype: str) -> Matrix:
    """Put each matrix at its index of one `[..., K]`, whose other rows hold NaN."""
    *leading, k = shape
    if dtype == "nvfp4":
        parts = [poisoned((*leading, k // each), np.dtype(np.uint8)).copy() for each in (2, SCALE_K)]
    else:
        parts = [poisoned(shape, numpy_dtype(dtype)).copy()]
    for matrix, place in zip(matrices, places, strict=True):
        for whole, part in zip(parts, matrix, strict=False):
            whole[place] = part
    return Matrix(*parts)
