"""Capture into CUDA graphs, and replay."""

import gc

import cupy
import numpy as np
import pytest
from operands import (
    SCALE_TWO,
    TWOS,
    assert_equal,
    edge_case,
    filled,
    moved,
    nans,
    random_tensor,
    routed_product,
)

import nvfp4_gemm as nv
from nvfp4_gemm.checking import Way
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.verdict import verify
from nvfp4_gemm.planning.problem import Form


def captured(work):
    """Return a function that replays the work, on another stream than the one that captured it."""
    gc.collect()  # a graph or a stream that died during the capture could end it
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()

    def replay():
        graph.launch()
        cupy.cuda.runtime.deviceSynchronize()

    return replay


@pytest.mark.parametrize("is_planned", [True, False], ids=["plan", "one shot"])
@pytest.mark.parametrize(
    "name, form",
    [
        ("ragged groups", Form.LISTED),
        ("host factors", Form.OFFSETS),
        ("misaligned arrays", Form.COUNTS),
        ("tiles by cost", Form.OFFSETS),
        ("tiles on demand", Form.LISTED),  # hundreds of groups, whose table is not in the parameters
    ],
)
def test_replay_after_other_work_has_had_the_memory(name, form, is_planned, kernel, gpu):
    call = PlacedCall(edge_case(name, gpu), Way(form, False), gpu)
    call.run(kernel=kernel)
    call.poison()
    plan = call.plan(kernel=kernel) if is_planned else None
    replay = captured(plan.run if is_planned else lambda: call.run(kernel=kernel))
    assert all(np.isnan(result.astype(np.float32)).all() for result in call.results())
    replay()
    verify(call)

    larger = PlacedCall(edge_case("every token width", gpu), Way(form, False), gpu)
    larger.run(kernel=kernel)
    verify(larger)
    del larger
    cupy.get_default_memory_pool().free_all_blocks()
    bystanders = [cupy.asarray(np.full(1 << bits, 0xFF, np.uint8)) for bits in range(9, 26)]
    for _ in range(2):
        call.poison()
        replay()
        verify(call)
    assert all((bystander.get() == 0xFF).all() for bystander in bystanders)


@pytest.mark.parametrize("is_planned", [True, False], ids=["plan", "one shot"])
def test_replay_follows_offsets_activations_and_weights(is_planned, kernel):
    a, b = random_tensor(200, 272), random_tensor(3, 264, 272)
    on_gpu, weights = moved(a, cupy.asarray), moved(b, cupy.asarray).prepared()
    offsets, out = cupy.asarray(np.int32([0, 200, 200, 200])), cupy.asarray(nans(200, 264))
    plan = nv.plan_expert_gemm(on_gpu, weights, offsets, out=out, kernel=kernel)
    replay = captured(
        plan.run if is_planned else lambda: nv.expert_gemm(on_gpu, weights, offsets, out=out, kernel=kernel)
    )

    def check(routing):
        offsets.set(np.int32(routing))
        out.set(nans(200, 264))
        replay()
        assert_equal(out.get(), routed_product(a, b, routing))

    for routing in ([0, 200, 200, 200], [0, 1, 4, 200], [0, 0, 0, 0], [7, 7, 150, 181]):
        check(routing)
    a = random_tensor(200, 272, seed=1)
    on_gpu.data.set(a.data)
    on_gpu.scales.set(a.scales)
    check([0, 60, 130, 200])
    b = random_tensor(3, 264, 272, seed=1, global_scale=np.float32([0.5, 2, 0.25]))
    weights.copy_from(b)
    check([0, 60, 130, 200])


def test_replay_follows_counts_and_raw_scales(kernel):
    a, b = moved(filled(2, 4, 128), cupy.asarray), moved(filled(2, 8, 128), cupy.asarray)
    counts, out = cupy.asarray(np.int32([4, 0])), cupy.asarray(nans(2, 4, 8))
    plan = nv.plan_masked_gemm(a, b, counts, out=out, kernel=kernel)
    replay = captured(plan.run)
    counts.set(np.int32([1, 3]))
    a.data.set(np.full(a.data.shape, TWOS, np.uint8))
    b.scales.set(np.full(b.scales.shape, SCALE_TWO, np.uint8))
    replay()
    expected = nans(2, 4, 8)
    expected[0, :1] = expected[1, :3] = 512
    assert_equal(out.get(), expected)


def test_copy_from_can_be_captured(kernel):
    ones, source = moved(filled(8, 128), cupy.asarray), moved(filled(8, 128), cupy.asarray)
    weights = source.prepared()
    plan = nv.plan_grouped_gemm([ones], [weights], kernel=kernel)
    replay = captured(lambda: (weights.copy_from(source), plan.run()))
    source.scales.set(np.full(source.scales.shape, SCALE_TWO, np.uint8))
    replay()
    assert (plan.out[0].get() == 256).all()


@pytest.mark.parametrize(
    "work, remedy",
    [
        (lambda q: nv.grouped_gemm([q], [q]), "Pass out="),
        (lambda q: nv.grouped_gemm([q], [q], out=[nans(8, 8)]), "Pass device arrays"),
        (lambda q: nv.plan_grouped_gemm([q], [q]), "Plan before the capture"),
        (lambda q: q.prepared(), "before the capture"),
        (lambda q: q.with_scale_layout("blocked"), "before the capture"),
    ],
    ids=["new outputs", "host outputs", "planning", "preparing", "converting"],
)
def test_what_a_graph_cannot_hold_is_refused_with_a_remedy(work, remedy):
    ones = moved(filled(8, 128), cupy.asarray)
    with pytest.raises(ValueError, match=f"being captured.*{remedy}"):
        captured(lambda: work(ones))
    assert (nv.grouped_gemm([ones], [ones])[0].get() == 128).all()
