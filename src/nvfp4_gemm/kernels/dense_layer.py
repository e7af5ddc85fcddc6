"""Plans a dense layer whose weights lie in one buffer, and that needs no other memory but its scratch."""

from collections.abc import Iterator
from typing import NamedTuple

from nvfp4_gemm.formats.layouts import scales_shape
from nvfp4_gemm.kernels.dispatch import default_kernels, forced_builds, prepared_layout
from nvfp4_gemm.kernels.linear import SPLIT_K_BUILD, SPLITTING_KERNEL, plan_linear
from nvfp4_gemm.kernels.moe.weights import WEIGHT_SLOT, WeightStore
from nvfp4_gemm.kernels.quantize.plan import Tensors, add_quantization
from nvfp4_gemm.planning.launch_plan import LaunchPlan, PlanBuilder
from nvfp4_gemm.planning.limits import check_sizes
from nvfp4_gemm.planning.problem import Form, Group, Problem, Quantized
from nvfp4_gemm.planning.validation import completed
from nvfp4_gemm.planning.views import ALIGNMENT, Address, View, dense_view, round_up
from nvfp4_gemm.runtime.device import DeviceFacts


class DenseLayer(NamedTuple):
    weights: Quantized
    bias: View | None
    input_scale: View | None
    quantizes: bool
    is_batch_invariant: bool
    kernel: str | None
    precision: str = "exact"

    @property
    def optional_parts(self) -> dict[str, View]:
        parts = {"bias": self.bias, "input_scale": self.input_scale}
        return {name: view for name, view in parts.items() if view is not None}


def lay_out(
    shape: tuple[int, ...], has_bias: bool, has_input_scale: bool, facts: DeviceFacts
) -> tuple[Quantized, View | None, View | None, int]:
    """Return the parts of the buffer, and its size."""
    check_sizes("w", shape)
    store = WeightStore(prepared_layout(facts))
    stack = store.stack(1, *shape)
    assert isinstance(stack.global_scale, View)
    weights = Quantized(shape, stack.layout, stack.data.at(0), stack.scales.at(0), stack.global_scale.at(0))
    bias = store.floats(shape[0]) if has_bias else None
    input_scale = store.floats(1).at(0) if has_input_scale else None
    return weights, bias, input_scale, store.nbytes


def plan_dense_layer(layer: DenseLayer, x: View, out: View, facts: DeviceFacts) -> LaunchPlan:
    group = Group("", x, layer.weights, out, 1.0, layer.bias, ("x", "w"))
    problem = completed(Problem(Form.LISTED, (group,), None, None, layer.kernel, precision=layer.precision))

    def planned(builder: PlanBuilder) -> LaunchPlan:
        a = _quantized(x, layer.input_scale, builder) if layer.quantizes else x
        groups = (group._replace(a=a),)
        return plan_linear(problem._replace(groups=groups), facts, layer.is_batch_invariant, builder)

    plan = planned(PlanBuilder())
    if not plan.uses_counters:
        return plan
    # A graph would otherwise allocate the counters itself, outside the caller's memory.
    builder = PlanBuilder()
    builder.counters = builder.scratch(facts.counter_bytes, zeroed=True)
    return planned(builder)


def plan_contiguous(layer: DenseLayer, dtype: str, tokens: int, facts: DeviceFacts) -> LaunchPlan:
    n, k = layer.weights.shape
    x = dense_view(Address(WEIGHT_SLOT + 1, 0), dtype, 2, (tokens, k))
    return plan_dense_layer(layer, x, dense_view(Address(WEIGHT_SLOT + 2, 0), dtype, 2, (tokens, n)), facts)


def plans_of_every_build(
    layer: DenseLayer, dtype: str, facts: DeviceFacts
) -> Iterator[tuple[LaunchPlan, bool]]:
    """Yield plans that launch all that any token count could, each with whether its checks are a call's."""
    activation_type = "nvfp4" if layer.quantizes else dtype
    unsplit = layer._replace(is_batch_invariant=True)
    for kernel in (
        [layer.kernel] if layer.kernel else default_kernels(facts, activation_type, layer.precision)
    ):
        for build in dict.fromkeys([*forced_builds(kernel), kernel]):
            yield plan_contiguous(unsplit._replace(kernel=build), dtype, 1, facts), build == kernel
        # Many rows have a pass of their own to FP8.
        yield plan_contiguous(unsplit._replace(kernel=kernel), dtype, 2**14, facts), False
        if kernel == SPLITTING_KERNEL and not layer.is_batch_invariant and layer.precision == "exact":
            yield plan_contiguous(layer._replace(kernel=SPLIT_K_BUILD), dtype, 1, facts), True


def _quantized(x: View, given_scale: View | None, builder: PlanBuilder) -> Quantized:
    tokens, k = x.shape
    data = builder.scratch(tokens * round_up(k // 2, ALIGNMENT))
    (scale_bytes,) = scales_shape(x.shape, "blocked")
    packed = Quantized(
        x.shape,
        "blocked",
        dense_view(data, "uint8", 1, (tokens, k // 2), ALIGNMENT),
        dense_view(builder.scratch(scale_bytes), "uint8", 1, (scale_bytes,)),
        given_scale or dense_view(builder.scratch(4), "float32", 4, ()),
    )
    add_quantization(Tensors(x, packed, None), given_scale is None, builder)
    return packed
