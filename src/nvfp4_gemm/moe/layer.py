"""The expert layer: its arguments, its memory and its calls."""

from dataclasses import asdict
from typing import Any, NoReturn

from nvfp4_gemm.execution.arguments import flag, precision_name, whole_number
from nvfp4_gemm.execution.launch import GraphMemory, read_and_launch
from nvfp4_gemm.execution.operands import Arrays, DeviceLike, read_array
from nvfp4_gemm.execution.plan_cache import Call
from nvfp4_gemm.execution.signature import Fixed
from nvfp4_gemm.kernels.dispatch import choose_kernel, refusal, runnable_kernels
from nvfp4_gemm.kernels.moe.plan import Layer
from nvfp4_gemm.moe.activation import Activation, as_activation
from nvfp4_gemm.moe.functional import FunctionalMoE, read_call
from nvfp4_gemm.moe.weights import GivenWeights
from nvfp4_gemm.planning.problem import Form, FusedActivation, Problem
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.runtime.device import DeviceFacts
from nvfp4_gemm.tensor import Weights


class MoE(Fixed):
    """The routed experts of one layer. It copies its weights to the device, and keeps no other state.

    Parameters
    ----------
    gate, up, down
        `NVFP4Tensor`s or prepared weights, `[E, I, H]`, `[E, I, H]` and `[E, H, I]`. `gate` may be None.
    activation
        An `Activation`, or the name of its function.
    quantize_activations
        Whether the inputs of both GEMMs are quantized to NVFP4 (W4A4), or used exactly (W4A16).
    input_scale, hidden_scale
        W4A4's multiplying global scales of x and of the activation's result: a number, or one for each
        expert. By default each call computes them, for each expert from its own rows, as `quantize` does.
    gate_bias, up_bias, down_bias
        float16, bfloat16 or float32 `[E, I]`, `[E, I]` and `[E, H]`.
    weight_on_input
        Whether the router's weight multiplies an expert's input, as in Llama-4, instead of its output.
    first_expert, total_experts
        For expert parallelism: the model's id of the first expert here, and how many the model has.
    kernel
        The name of the GEMM kernel. The default is the best one that the device runs.
    device
        A GPU's number or a `Simulator`. The default is where the weights are, else the current GPU.
    stream
        The stream that copies the weights. The constructor waits for it.
    precision
        "exact", or "fp8" to round both GEMMs' weights and 16-bit rows to E4M3, as in `grouped_gemm`.
    """

    def __init__(
        self,
        gate: Weights | None,
        up: Weights,
        down: Weights,
        *,
        activation: Activation | str = "silu",
        quantize_activations: bool = False,
        input_scale: Any = None,
        hidden_scale: Any = None,
        gate_bias: Any = None,
        up_bias: Any = None,
        down_bias: Any = None,
        weight_on_input: bool = False,
        first_expert: int = 0,
        total_experts: int | None = None,
        kernel: str | None = None,
        device: DeviceLike = None,
        stream: Any = None,
        precision: str = "exact",
    ) -> None:
        self._activation = chosen = as_activation(activation, is_gated=gate is not None)
        quantizes = flag(quantize_activations, "quantize_activations")
        precision = precision_name(precision, quantizes)
        weight_on_input = flag(weight_on_input, "weight_on_input")
        scales = {"input_scale": input_scale, "hidden_scale": hidden_scale}
        for name, scale in scales.items():
            if scale is not None and not quantizes:
                raise ValueError(
                    f"{name} was given, but only quantized activations have a scale. "
                    "Omit it, or pass quantize_activations=True."
                )
        given = GivenWeights(
            {"gate": gate, "up": up, "down": down},
            {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias},
            scales,
        )
        experts, self._total_experts = _expert_range(given.experts, first_expert, total_experts)
        found = given.device(device)
        _check_kernel(kernel, quantizes, precision, found.facts)
        first, second, nbytes = given.layout(found.facts)
        fused = FusedActivation(**asdict(chosen), up_global_scales=first.up_global_scales)
        self._layer = Layer(first, second, fused, experts, quantizes, weight_on_input, kernel, precision)
        self._functional = FunctionalMoE(self._layer, self._total_experts, nbytes, found)
        self._weights = given.copy_to(None, found, stream)
        self._fix(self._functional, self._weights)
        self._graph_memory: GraphMemory = {}

    @property
    def experts(self) -> range:
        """The model's ids of the experts that this layer holds."""
        return self._layer.experts

    @property
    def total_experts(self) -> int:
        """How many experts the model's layer has, here and elsewhere."""
        return self._total_experts

    @property
    def hidden_size(self) -> int:
        """H, the width of `x` and of the result."""
        return self._layer.hidden_size

    @property
    def expert_width(self) -> int:
        """I, the width between an expert's two GEMMs."""
        return self._layer.expert_width

    @property
    def activation(self) -> Activation:
        """What an expert computes between its two GEMMs."""
        return self._activation

    @property
    def quantize_activations(self) -> bool:
        """True for W4A4, and False for W4A16."""
        return self._layer.quantizes

    @property
    def precision(self) -> str:
        """The arithmetic of both GEMMs: "exact" or "fp8"."""
        return self._layer.precision

    @property
    def weight_on_input(self) -> bool:
        """Whether the router's weight multiplies an expert's input instead of its output."""
        return self._layer.weight_on_input

    @property
    def functional(self) -> FunctionalMoE:
        """The same layer without its weights, to run on a buffer that `copy_weights` fills."""
        return self._functional

    def __call__(
        self,
        x: Any,
        expert_ids: Any,
        expert_weights: Any,
        *,
        out: Any = None,
        stream: Any = None,
        scratch: Any = None,
    ) -> Any:
        """Return each token's weighted sum of its experts' results, `[T, H]` in the dtype of `x`.

        With device arrays the host never waits, and the call can be captured in a CUDA graph. The layer
        must then be kept for as long as the graph.

        Parameters
        ----------
        x
            float16 or bfloat16 `[T, H]`.
        expert_ids
            int32 or int64 `[T, top_k]`. An id of -1, or of an expert held elsewhere, adds nothing.
        expert_weights
            float32, float16 or bfloat16 `[T, top_k]`.
        out
            An array to fill and return. A new one is CuPy's if `x` is on a GPU, and otherwise NumPy's.
        stream
            The default is the current stream of CuPy or torch.
        scratch
            A contiguous device array of at least `scratch_bytes(T, top_k)` bytes, which the call overwrites.
            Without it a call borrows its scratch, and a captured call leaves that with the layer.
        """
        arguments = x, expert_ids, expert_weights, out, scratch, self
        results = read_and_launch(_read_call, arguments, stream, 4, self._graph_memory)
        return results[0] if out is None else out

    def scratch_bytes(self, tokens: int, top_k: int) -> int:
        """Return the scratch that serves calls on contiguous arrays with up to this many tokens."""
        return self._functional.scratch_bytes(tokens, top_k)

    def warm_up(self, dtype: Any) -> None:
        """Compile, load and check every kernel that a call on `x` of this dtype could need."""
        self._functional.warm_up(dtype)

    def copy_weights(self, out: Any, *, stream: Any = None) -> Any:
        """Copy the packed weights to a buffer of `functional.weight_bytes`, wait, and return the buffer."""
        arrays, buffer, device = Arrays(), self._functional._buffer(out, "out"), self._functional._device
        arrays.add(buffer, "out", is_output=True)
        remedy = "Copy them before the capture."
        with arrays.queue_uncaptured(device, stream, "a copy of the weights", remedy) as resolved:
            if buffer.place is None:
                buffer.on_host()[...] = read_array(self._weights, device, resolved)
            else:
                device.copy(buffer.address, self._weights.address, buffer.shape[0], resolved)
                device.synchronize(resolved)  # any stream may be the first to use them
        return out

    def __repr__(self) -> str:
        precision = "" if self.precision == "exact" else f", precision={self.precision!r}"
        return (
            f"MoE(experts={self.experts}, hidden_size={self.hidden_size}, expert_width={self.expert_width}, "
            f"activation={self.activation}, quantize_activations={self.quantize_activations}{precision})"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A MoE holds device memory in a private layout, so it cannot be copied or stored. "
            "Keep its weights, and make another from them."
        )


def _read_call(x: Any, expert_ids: Any, expert_weights: Any, out: Any, scratch: Any, layer: MoE) -> Call:
    return read_call(x, expert_ids, expert_weights, out, scratch, layer._weights, layer._functional)


def _expert_range(count: int, first_expert: Any, total_experts: Any) -> tuple[range, int]:
    first = whole_number(first_expert, "first_expert", 0, LARGEST_SIZE - count)
    total = (
        first + count
        if total_experts is None
        else whole_number(total_experts, "total_experts", 1, LARGEST_SIZE)
    )
    if total < first + count:
        raise ValueError(
            f"total_experts={total} is too few for {count} experts from first_expert={first} on. "
            "Pass the number in the whole model."
        )
    return range(first, first + count), total


def _check_kernel(kernel: str | None, quantizes: bool, precision: str, facts: DeviceFacts) -> None:
    activation_type = "nvfp4" if quantizes else "float16"
    if kernel is not None and (reason := refusal(kernel, facts, activation_type)):
        raise ValueError(
            f"kernel={kernel!r} cannot run a layer with quantize_activations={quantizes}: {reason}. "
            f"Use {' or '.join(runnable_kernels(facts, activation_type))}."
        )
    if precision != "exact":
        choose_kernel(Problem(Form.LISTED, (), None, None, kernel, precision=precision), facts)
