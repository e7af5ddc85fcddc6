"""Care that the kernels take where the manual promises nothing, and the simulator has no rule."""

from collections import Counter

import pytest
from blackwell.running import CTAS, run, simulator

from nvfp4_gemm.checking import Case
from nvfp4_gemm.planning.problem import Form
from nvfp4_gemm.simulator.machine.global_memory import Traffic
from nvfp4_gemm.simulator.machine.history import Kind
from nvfp4_gemm.simulator.machine.knowledge import PREVIOUS_GRID_DONE, Scope
from nvfp4_gemm.simulator.machine.tensor_memory import TensorMemory
from nvfp4_gemm.simulator.machine.warp import Warp

pytestmark = pytest.mark.parametrize("kernel", CTAS)


@pytest.mark.parametrize("form", [Form.OFFSETS, Form.COUNTS], ids=lambda form: form.name)
def test_sizes_that_are_read_before_the_wait_follow_an_acquire(monkeypatch, kernel, form):
    acquired, early_reads = set(), Counter()
    fence, read = Warp.fence, Traffic.read

    def noted_fence(warp, scope, acquires, releases):
        if acquires and scope == Scope.GPU:
            acquired.add(warp)
        fence(warp, scope, acquires, releases)

    def noted_read(traffic, access, allocation, *place):
        if not allocation.is_read_only and not access.warp.known.finished & PREVIOUS_GRID_DONE:
            early_reads[access.warp in acquired] += 1
        read(traffic, access, allocation, *place)

    monkeypatch.setattr(Warp, "fence", noted_fence)
    monkeypatch.setattr(Traffic, "read", noted_read)
    run(Case("early", (3, 9), 8, 64, scale_layout="rows"), kernel, simulator(kernel, 2), form)
    assert set(early_reads) == {True}


def test_no_mma_reads_scales_across_a_multiple_of_eight_columns(monkeypatch, kernel):
    spans, touch = set(), TensorMemory.touch

    def noted_touch(memory, access, is_write, column, count, *lanes):
        if access.kind is Kind.TENSOR_MMA and not is_write:
            spans.add((column % 8, count))
        touch(memory, access, is_write, column, count, *lanes)

    monkeypatch.setattr(TensorMemory, "touch", noted_touch)
    run(Case("columns", (256, 384), 8, 528), kernel, simulator(kernel, 1))
    assert spans == {(0, 4), (4, 4), (0, 6), (2, 6), (0, 8)}
