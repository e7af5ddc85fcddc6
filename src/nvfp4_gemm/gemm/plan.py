"""A GEMM that is bound once to its arrays, and then run many times."""

from typing import Any, NoReturn

from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.execution.binding import BoundPlan
from nvfp4_gemm.execution.first_use import check_on_first_use
from nvfp4_gemm.execution.launch import new_results
from nvfp4_gemm.execution.plan_cache import Call, plan_for
from nvfp4_gemm.planning.views import COUNTER_SLOT, SCRATCH_SLOT


class Plan:
    """A GEMM whose checks, compilation and allocation are done. Only the `plan_` functions make one.

    It keeps its arrays and its scratch alive, and every run reads the arrays' current contents.
    Keep it for as long as a graph that captured it.

    Attributes
    ----------
    out
        What the one-shot call would return: a list of `[M_i, N_i]`, or a `[T, N]` or `[E, capacity, N]`.
    kernel
        The name of the kernel that runs.
    staged
        The operands, such as "b[0].scales", that each run first copies into a layout the kernel takes.
    scratch_bytes
        The device memory that the plan holds besides its arrays.
    """

    def __init__(self, call: Call, out: Any, is_listed: bool, requested_stream: Any) -> None:
        arrays, device, plan = call.arrays, call.device, plan_for(call).plan
        arrays.refresh()  # what a run would refuse is refused now
        remedy = "Plan before the capture, and capture plan.run()."
        with arrays.queue_uncaptured(device, requested_stream, "planning", remedy) as stream:
            check_on_first_use(plan, device, stream)
            results = new_results(arrays.results, arrays.bases, 0, arrays, device, stream)
            memory = arrays.place_host_copies(lambda nbytes: device.allocate(nbytes, stream))
            if plan.scratch_bytes:
                memory.append(device.allocate(plan.scratch_bytes, stream))
                arrays.bases[SCRATCH_SLOT] = memory[-1].address
            if plan.uses_counters:
                memory.append(device.new_counters(device.allocate, stream))
                arrays.bases[COUNTER_SLOT] = memory[-1].address
            self._bound = BoundPlan(plan, device)
            self._bound.bind(arrays.bases)
            self._bound.set_up_scratch(stream)
            device.synchronize(stream)  # a graph on any stream may be the first to use the scratch
        if out is None:
            out = results if is_listed else results[0]
        self.out: Any = out
        self.kernel: str = plan.kernel
        self.staged: tuple[str, ...] = plan.staged
        self.scratch_bytes: int = plan.scratch_bytes
        self._arrays, self._device = arrays, device
        self._owners = (*arrays.owners, *results, *memory)
        self._home_stream = self._last_stream = stream

    def run(self, stream: Any = None) -> Any:
        """Queue the GEMM and return `out`. With device arrays, this neither allocates nor synchronizes.

        Runs share the scratch, so one on another stream than the last first waits for that stream.
        A stream that is a bare handle, or an `ExternalStream`, must therefore outlive the plan.
        """
        arrays, device = self._arrays, self._device
        if (
            stream is None
            and not arrays.on_host
            and device.sole_stream(arrays.libraries) is self._last_stream
        ):
            self._bound.launch(self._last_stream)  # as below, where there is nothing to order or copy
            return self.out
        with device.queue(stream, arrays.libraries, self._owners) as resolved:
            if resolved is not self._last_stream and not device.is_capturing(resolved):
                device.order(self._last_stream, resolved)
                self._last_stream = resolved
            if arrays.on_host:
                arrays.upload(device, resolved)
            self._bound.launch(resolved)
            if arrays.on_host:
                arrays.download(device, resolved)
        return self.out

    def __repr__(self) -> str:
        return f"Plan(kernel={self.kernel!r}, staged={self.staged}, scratch_bytes={self.scratch_bytes})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A plan holds device addresses, so it cannot be copied or stored. Plan again instead."
        )

    def __del__(self) -> None:
        # CuPy's pool hands the scratch to the next work on the stream that allocated it.
        if getattr(self, "_last_stream", None) is not getattr(self, "_home_stream", None):
            with self._device.activated():
                self._device.order(self._last_stream, self._home_stream)


def variants_of(plan: Plan) -> tuple[Variant, ...]:
    """Return what each of the plan's launches runs."""
    return plan._bound.variants
