"""What the kernels do for speed, counted: stages, boxes, prefetches and parameters."""

import contextlib
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from blackwell.editing import EditedSimulator
from blackwell.running import CTAS, run, simulator

from nvfp4_gemm.checking import Case, Way
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.table import GPU_PROOFS, PROOF
from nvfp4_gemm.kernels.blackwell.schedule import reciprocal
from nvfp4_gemm.kernels.dispatch import KERNELS
from nvfp4_gemm.planning.problem import Form
from nvfp4_gemm.simulator import SimulationError
from nvfp4_gemm.simulator.machine.history import Kind
from nvfp4_gemm.simulator.machine.tensor_map import TensorMap
from nvfp4_gemm.simulator.machine.tensor_memory import TensorMemory

PAGE = (Path(__file__).parents[2] / "docs" / "dev" / "blackwell.md").read_text(encoding="utf-8")
each_kernel = pytest.mark.parametrize("kernel", CTAS)


def without(instruction, replacement=""):
    return lambda ptx: re.sub(instruction + r"[^;]*;", replacement, ptx)


NO_PREFETCH = without(r"cp\.async\.bulk\.prefetch")
SCALE_BOX = (2048, 1, 1)  # in bytes


@pytest.fixture
def boxes(monkeypatch):
    """Counts each box that is loaded or prefetched, by its shape, its tensor and its coordinates."""
    uses, overlap = Counter(), TensorMap.overlap

    def counted_overlap(tensor_map, coordinates):
        uses[tensor_map.box, tensor_map.address, tuple(coordinates)] += 1
        return overlap(tensor_map, coordinates)

    monkeypatch.setattr(TensorMap, "overlap", counted_overlap)
    return uses


def stages_ahead(kernel, tokens, boxes, monkeypatch):
    """Return how many stages are loaded and how many multiplied if no MMA is ever seen to end."""
    mmas, touch = [], TensorMemory.touch

    def noted_touch(memory, access, is_write, *place):
        mmas.append(access.kind is Kind.TENSOR_MMA and is_write)
        touch(memory, access, is_write, *place)

    device = EditedSimulator(kernel, lambda ptx: without(r"tcgen05\.commit")(NO_PREFETCH(ptx)))
    boxes.clear()
    with monkeypatch.context() as patch, pytest.raises(SimulationError, match=r"\[deadlock\]"):
        patch.setattr(TensorMemory, "touch", noted_touch)
        run(Case("stalled", (tokens,), 8, 12 * 256), kernel, device)
    return len({place[0] for box, _, place in boxes if box == SCALE_BOX}), sum(mmas) // (4 * CTAS[kernel])


def test_a_pair_has_eight_stages_of_128_tokens_and_multiplies_four_ahead(boxes, monkeypatch):
    assert stages_ahead("blackwell_2cta", 128, boxes, monkeypatch) == (8, 4)


@pytest.mark.slow
@each_kernel
def test_the_documented_stages(kernel, boxes, monkeypatch):
    found = [stages_ahead(kernel, tokens, boxes, monkeypatch) for tokens in (16, 64, 128, 192, 256)]
    assert f"| `{kernel}`: stages | {' | '.join(str(loaded) for loaded, _ in found)} |" in PAGE
    assert f"| Stages of MMAs in flight | {' | '.join(str(ahead) for _, ahead in found)} |" in PAGE


@pytest.mark.slow
@each_kernel
@pytest.mark.parametrize("form", Form, ids=lambda form: form.name)
def test_a_stage_has_one_box_of_tokens_or_in_a_stack_two(kernel, form, boxes):
    widths, ctas = range(16, 257, 16), CTAS[kernel]
    # Enough work for one worker that no tile is narrowed.
    run(Case("widths", tuple(widths), 8, 64), kernel, EditedSimulator(kernel, NO_PREFETCH), form)
    heights = [box[1] * ctas for box, _, _ in boxes.elements() if box != SCALE_BOX]
    weight_boxes = len(widths) * ctas
    assert sum(heights) - weight_boxes * 128 * ctas == sum(widths) * ctas
    in_two_boxes = 0 if form == Form.LISTED else len(set(widths) - {16, 32, 48, 64, 128, 192})
    assert len(heights) - weight_boxes == (len(widths) + in_two_boxes) * ctas


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "form", "heights"),
    [
        ("blackwell_1cta", Form.LISTED, {192: 1, 176: 1}),
        ("blackwell_1cta", Form.COUNTS, {192: 1, 128: 1, 48: 1}),
        ("blackwell_2cta", Form.LISTED, {32: 10, 24: 2}),
        ("blackwell_2cta", Form.COUNTS, {96: 2, 32: 4, 24: 2}),
    ],
)
def test_the_boxes_of_a_group_with_a_split_tile(kernel, form, heights, boxes):
    run(Case("split", (368,), 8, 64), kernel, EditedSimulator(kernel, NO_PREFETCH), form)
    found = Counter(box[1] for box, _, _ in boxes.elements() if box != SCALE_BOX)
    assert found == Counter(heights) + Counter({128: 2 * CTAS[kernel]})  # the last are the weights'


@pytest.mark.slow
@each_kernel
@pytest.mark.parametrize(("workers", "early"), [(6, 0), (8, 2), (10, 1)])
def test_early_workers_prefetch_what_all_then_load_until_the_previous_kernel_ends(
    kernel, workers, early, boxes
):
    """There are six wide tiles or nine narrow ones, and the SMs left over stand for the early workers."""
    case = Case("prefetch", (9, 140), 3 * 128 * CTAS[kernel], 512)

    def fetched(edit):
        boxes.clear()
        run(case, kernel, EditedSimulator(kernel, edit, workers=workers))
        return Counter(boxes)

    def ended_for_ctas_from(first):
        return without(
            r"mbarrier\.test_wait", f".reg .b32 x; mov.u32 x, %ctaid.x; setp.ge.u32 p, x, {first};"
        )

    loaded = fetched(NO_PREFETCH)
    assert fetched(ended_for_ctas_from(0)) == loaded
    # With no early worker, each prefetches for itself.
    prefetched = fetched(ended_for_ctas_from((early or workers) * CTAS[kernel])) - loaded
    assert prefetched.keys() == loaded.keys()


@pytest.mark.slow
@each_kernel
def test_every_box_of_a_split_tile_is_prefetched(kernel, boxes):
    def fetched(edit):
        boxes.clear()
        run(Case("split", (368,), 8, 64), kernel, EditedSimulator(kernel, edit, workers=2))
        return Counter(boxes)

    loaded, never_ended = fetched(NO_PREFETCH), without(r"mbarrier\.test_wait", "setp.eq.u32 p, 0, 1;")
    assert (fetched(never_ended) - loaded).keys() == loaded.keys()


@each_kernel
def test_the_end_of_the_previous_kernel_is_signalled(kernel):
    """The prefetching warp is made to wait for the signal, which would be a deadlock if it never came."""
    wait = r"again: mbarrier.try_wait\1; @!p bra again;"
    device = EditedSimulator(kernel, lambda ptx: re.sub(r"mbarrier\.test_wait([^;]*);", wait, ptx))
    run(Case("signal", (9,), 8, 64), kernel, device)


@pytest.mark.parametrize(
    ("groups", "nbytes"), [(1, 2048), (2, 2048), (3, 3712), (8, 7168), (9, 256), (None, 1536)]
)
def test_parameters_grow_with_the_groups(groups, nbytes, monkeypatch):
    device, sizes = simulator("blackwell_2cta", 1), []
    monkeypatch.setattr(device, "load", lambda variant: None)
    monkeypatch.setattr(device, "launch", lambda kernel, shape, parameters, *_: sizes.append(len(parameters)))
    with contextlib.suppress(RuntimeError):  # nothing ran, so the results are wrong
        run(Case("sizes", (9,) * (groups or 8), 8, 64), "blackwell_2cta", device, Form(not groups))
    assert set(sizes) == {nbytes} and f"| {nbytes:,} |" in PAGE


@each_kernel
def test_the_first_use_check_on_a_gpu_reaches_every_build(kernel, monkeypatch):
    device, loaded = simulator(kernel), set()
    monkeypatch.setattr(device, "load", loaded.add)
    for case, form in [*((PROOF, form) for form in Form), *((case, Form.LISTED) for case in GPU_PROOFS)]:
        PlacedCall(replace(case, n=8), Way(form, False), device).plan(kernel=kernel)
    assert loaded >= set(KERNELS[kernel].variants)


def test_reciprocals_divide_exactly():
    for divisor in [*range(1, 300), 2**23 - 1, 2**23 + 1, 2**24]:
        factor, shift = reciprocal(divisor)
        multiples = np.array([1, 2, (2**31 - 1) // divisor], np.uint64) * divisor
        numbers = np.concatenate([multiples, multiples - 1, np.array([2**31 - 1], np.uint64)])
        assert factor < 2**32 and (numbers * factor >> shift == numbers // divisor).all()
