"""From a call of a MoE layer to its launches: sort, gather, two GEMMs and sum.

Some GEMMs do the sort or the gather themselves.

The sort clears all that must be zero, so a run depends on nothing that an earlier one left in the scratch.
"""

from typing import Any, NamedTuple

from nvfp4_gemm.kernels.dispatch import choose_kernel, kernel_named
from nvfp4_gemm.kernels.layout.operands import row_stride
from nvfp4_gemm.kernels.layout.staging import Stager
from nvfp4_gemm.kernels.moe.passes import AMAX_BYTES, Passes, packed_bytes, packed_rows
from nvfp4_gemm.kernels.moe.weights import Projection
from nvfp4_gemm.planning.gemm_kernel import Fusion, GemmKernel
from nvfp4_gemm.planning.launch_plan import FirstUseCheck, LaunchPlan, PlanBuilder, precision_option
from nvfp4_gemm.planning.problem import Form, FusedActivation, Group, Problem, Unsorted
from nvfp4_gemm.planning.validation import LARGEST_SIZE, check_element_alignment, check_float_type
from nvfp4_gemm.planning.views import ALIGNMENT, NULL, View, dense_view, round_up
from nvfp4_gemm.runtime.device import DeviceFacts

ID_TYPES = ("int32", "int64")


class Layer(NamedTuple):
    """All that is fixed when a layer is made. Layers of one shape share their launch plans."""

    up: Projection
    down: Projection
    activation: FusedActivation
    experts: range
    quantizes: bool
    weight_on_input: bool
    kernel: str | None
    precision: str = "exact"

    @property
    def hidden_size(self) -> int:
        return self.down.weights.shape[1]

    @property
    def expert_width(self) -> int:
        return self.down.weights.shape[2]


class LayerCall(NamedTuple):
    x: View
    expert_ids: View
    expert_weights: View
    out: View


def plan_layer(layer: Layer, call: LayerCall, facts: DeviceFacts) -> LaunchPlan:
    """Validate a call and plan its launches. No address and no array's contents play a part."""
    _check_call(layer, call)
    builder = PlanBuilder()
    kernels = _LayerPlanner(layer, call, facts, builder).plan() if call.x.size else ()
    options = ("dtype", call.x.dtype), ("quantizes", layer.quantizes), *precision_option(layer.precision)
    return builder.finish(checks=[FirstUseCheck(kernel, True, options) for kernel in kernels])


class _LayerPlanner:
    def __init__(self, layer: Layer, call: LayerCall, facts: DeviceFacts, builder: PlanBuilder) -> None:
        self._layer, self._facts, self._builder = layer, facts, builder
        self._stager = stager = Stager(builder)
        self._x = stager.in_rows("x", call.x, ALIGNMENT)
        self._ids = stager.dense("expert_ids", call.expert_ids)
        self._weights = stager.dense("expert_weights", call.expert_weights)
        self._out = call.out
        stager.flush()
        self._passes = Passes(self._ids, layer.experts, facts, builder)
        self._input_weights = self._weights if layer.weight_on_input else None

    def plan(self) -> tuple[str, ...]:
        layer, out = self._layer, self._out
        results = self._new_rows(self._ids.size, layer.hidden_size)
        hidden = self._new_rows(self._ids.size, layer.expert_width)
        sums = out if out.has_dense_rows and out.is_aligned(ALIGNMENT) else self._new_rows(*out.shape)
        # The gathered rows are dead before the second GEMM writes, so they borrow `results`.
        first = self._problem(results, layer.up, hidden, layer.activation)
        second = self._problem(hidden, layer.down, results, None)
        unsorted = Unsorted(self._ids, layer.experts, None)
        fusions = Fusion.NONE
        if self._ids.size and not layer.quantizes and not layer.weight_on_input:
            fusions = self._kernel(first).fusions(first._replace(unsorted=unsorted), self._facts)

        kernels: tuple[str, ...] = ()
        if Fusion.SORT in fusions:
            kernel = self._kernel(first)
            first = _with_group(first, a=self._x)._replace(unsorted=unsorted)
            second = _with_group(second, out=sums)._replace(unsorted=unsorted._replace(weights=self._weights))
            kernel.plan(first, self._facts, self._builder)
            kernel.plan(second, self._facts, self._builder)
            kernels = (kernel.name,)
        else:
            if self._ids.size:
                kernels = self._run_sorted(first, second, hidden, results, Fusion.GATHER in fusions)
            self._passes.sum(results, sums, None if layer.weight_on_input else self._weights)
        if sums is not out:
            self._stager.copy(sums, out)
            self._stager.flush()
        return kernels

    def _run_sorted(
        self, first: Problem, second: Problem, hidden: View, results: View, gemm_gathers: bool
    ) -> tuple[str, str]:
        layer, x, source_rows = self._layer, self._x, None
        if gemm_gathers:
            source_rows = dense_view(self._builder.scratch(4 * self._ids.size), "int32", 4, (self._ids.size,))
        input_amax, hidden_amax = self._sort(source_rows)
        if gemm_gathers:
            # It still has a row for each pair. With no pass between it and the sort, nothing is settled.
            rows = x._replace(shape=results.shape, strides=(row_stride(x.as_stack()), x.item_bytes))
            first = _with_group(first, a=rows)._replace(source_rows=source_rows, is_settled=False)
        elif not layer.quantizes:
            self._passes.gather(x, results, self._input_weights)
        elif input_amax is not None:
            self._passes.find_amax(x, input_amax, self._input_weights)
        first = first._replace(activation=layer.activation._replace(amax=hidden_amax))
        return (
            self._multiply(first, results, input_amax, layer.up),
            self._multiply(second, hidden, hidden_amax, layer.down),
        )

    def _sort(self, source_rows: View | None) -> list[View | None]:
        """Return the amax of each GEMM whose activations' scales are to be computed."""
        layer = self._layer
        computes = [layer.quantizes and part.input_scales is None for part in (layer.up, layer.down)]
        amax_bytes = AMAX_BYTES * len(layer.experts)
        counter_bytes = round_up(self._facts.counter_bytes, AMAX_BYTES)
        cleared_bytes = counter_bytes + sum(computes) * amax_bytes
        cleared = self._builder.counters = self._builder.scratch(cleared_bytes)
        self._passes.sort(cleared, cleared_bytes, source_rows)
        starts = counter_bytes, cleared_bytes - amax_bytes
        shape = (len(layer.experts),)
        amax = [View(*cleared.plus(start), "float32", 4, shape, (AMAX_BYTES,)) for start in starts]
        return [view if is_used else None for view, is_used in zip(amax, computes, strict=True)]

    def _problem(
        self, rows: View, projection: Projection, out: View, activation: FusedActivation | None
    ) -> Problem:
        """Describe a GEMM as `expert_gemm` would, for the choice of its kernel, which reads no address."""
        a = packed_rows(NULL, rows.shape, 1.0) if self._layer.quantizes else rows
        group = Group("", a, projection.weights, out, 1.0, projection.bias)
        offsets, named = self._passes.offsets, self._layer.kernel
        # The offsets are settled: the launch before a GEMM starts its dependents only after the sort.
        return Problem(
            Form.OFFSETS,
            (group,),
            offsets,
            out.dtype,
            named,
            activation,
            is_settled=True,
            precision=self._layer.precision,
        )

    def _kernel(self, problem: Problem) -> GemmKernel:
        return kernel_named(choose_kernel(problem, self._facts))

    def _multiply(self, problem: Problem, rows: View, amax: View | None, projection: Projection) -> str:
        kernel, (group,) = self._kernel(problem), problem.groups
        if self._layer.quantizes:
            group = self._quantize(group, rows, amax, projection, packs=kernel.is_native("nvfp4"))
            problem = problem._replace(groups=(group,))
        kernel.plan(problem, self._facts, self._builder)
        out_amax = problem.activation and problem.activation.amax
        if group.out and out_amax and Fusion.AMAX not in kernel.fusions(problem, self._facts):
            self._passes.find_hidden_amax(group.out, out_amax)
        return kernel.name

    def _quantize(
        self, group: Group, rows: View, amax: View | None, projection: Projection, packs: bool
    ) -> Group:
        """Give a GEMM its quantized activations, in the place of `rows` where they can be.

        A kernel that would only dequantize NVFP4 again gets the same values as float16.
        """
        experts, address = len(self._layer.experts), rows.address
        is_hidden = projection is self._layer.down
        if packs and is_hidden:  # packing in place would overwrite rows that are yet to be read
            address = self._builder.scratch(packed_bytes(*rows.shape))
        scales = projection.input_scales or dense_view(
            self._builder.scratch(4 * experts), "float32", 4, (experts,)
        )
        a = packed_rows(address, rows.shape, scales) if packs else rows._replace(dtype="float16")
        source, weights = (rows, None) if is_hidden else (self._x, self._input_weights)
        self._passes.quantize(source, a, scales, amax, weights, is_hidden)
        return group._replace(a=a, alpha=1.0 if packs else scales)

    def _new_rows(self, rows: int, width: int) -> View:
        return dense_view(self._builder.scratch(2 * rows * width), self._x.dtype, 2, (rows, width))


def _with_group(problem: Problem, **changes: Any) -> Problem:
    return problem._replace(groups=(problem.groups[0]._replace(**changes),))


def _check_call(layer: Layer, call: LayerCall) -> None:
    x, ids, weights, out = call
    if x.dtype not in ("float16", "bfloat16"):
        raise TypeError(f"x has dtype {x.dtype}; it must be float16 or bfloat16. Cast it.")
    if len(x.shape) != 2 or x.shape[1] != layer.hidden_size:
        raise ValueError(
            f"x has shape {x.shape}; it must be [tokens, {layer.hidden_size}], the layer's hidden size. "
            "Join any batch axes with reshape(-1, hidden_size)."
        )
    if ids.dtype not in ID_TYPES:
        raise TypeError(f"expert_ids has dtype {ids.dtype}; it must be {' or '.join(ID_TYPES)}. Cast it.")
    if len(ids.shape) != 2 or ids.shape[0] != x.shape[0]:
        raise ValueError(
            f"expert_ids has shape {ids.shape}; for the {x.shape[0]} tokens of x it must be "
            f"[{x.shape[0]}, top_k]. Reshape it."
        )
    if max(ids.size, *ids.shape) > LARGEST_SIZE:
        raise ValueError(
            f"expert_ids has shape {ids.shape}; it may hold 2^31 - 1 ids. Split the tokens among calls."
        )
    check_float_type("expert_weights", weights)
    if weights.shape != ids.shape:
        raise ValueError(
            f"expert_weights has shape {weights.shape} and expert_ids has {ids.shape}; they must be equal. "
            "Pass only the chosen experts' weights."
        )
    if out.dtype != x.dtype:
        raise TypeError(f"out has dtype {out.dtype}; it must be {x.dtype}, as x is. Omit it for a new array.")
    if out.shape != x.shape:
        raise ValueError(f"out has shape {out.shape}; it must be {x.shape}, as x is. Pass that shape.")
    for name, view in zip(call._fields, call, strict=True):
        check_element_alignment(name, view)
