"""Care that the kernels take where the manual promises nothing, and the simulator has no rule."""

import re

import pytest
from blackwell.running import CTAS, run, simulator

from nvfp4_gemm.checking import Case
from nvfp4_gemm.simulator import SimulationError
from nvfp4_gemm.simulator.machine.history import Kind
from nvfp4_gemm.simulator.machine.tensor_memory import TensorMemory

pytestmark = pytest.mark.parametrize("kernel", CTAS)


def test_no_mma_reads_scales_across_a_multiple_of_eight_columns(monkeypatch, kernel):
    spans, touch = set(), TensorMemory.touch

    def noted_touch(memory, access, is_write, column, count, *lanes):
        if access.kind is Kind.TENSOR_MMA and not is_write:
            spans.add((column % 8, count))
        touch(memory, access, is_write, column, count, *lanes)

    monkeypatch.setattr(TensorMemory, "touch", noted_touch)
    run(Case("columns", (256, 384, 368, 100), 8, 528), kernel, simulator(kernel, 1))
    assert spans == {(0, 4), (4, 4), (0, 6), (2, 6), (2, 2), (0, 8)}


def test_only_maps_in_the_parameters_are_prefetched(monkeypatch, kernel):
    device = simulator(kernel, 1)
    load_ptx = device.load_ptx

    def load_trapping(ptx, entry):
        return load_ptx(re.sub(r"prefetch\.tensormap[^;]*", "trap", ptx), entry)

    monkeypatch.setattr(device, "load_ptx", load_trapping)
    run(Case("table in memory", (1,) * 12, 8, 32), kernel, device)
    with pytest.raises(SimulationError, match=r"\[trap\]"):
        run(Case("table in the parameters", (1,), 8, 32), kernel, device)
