"""Plans, prepared weights, and the choice of a kernel."""

import gc
import weakref

import numpy as np
import pytest
from operands import (
    SCALE_TWO,
    TWOS,
    assert_equal,
    filled,
    moved,
    nans,
    product,
    random_tensor,
    routed_product,
)

import nvfp4_gemm as nv
from nvfp4_gemm.checking import small_simulator
from nvfp4_gemm.checking.placement import Placed
from nvfp4_gemm.kernels.dispatch import KERNELS

A, B = random_tensor(5, 64), random_tensor(9, 64)


def blocked(tensor):
    return tensor.with_scale_layout("blocked")


def test_planning_launches_nothing_and_running_allocates_nothing(kernel, device, on_device, monkeypatch):
    out = Placed(device, nans(5, 9))
    a, b = moved(A, on_device), moved(B, on_device)
    plan = nv.plan_grouped_gemm([a], [b], out=[out.array], kernel=kernel)
    assert (plan.kernel, device.launches) == (kernel, [])
    with monkeypatch.context() as patch:
        for name in ("allocate", "borrow", "synchronize", "read", "write", "encode_tensor_map", "load"):
            patch.setattr(device, name, lambda *arguments, name=name: pytest.fail(f"run() called {name}"))
        assert plan.run() is plan.out
    assert_equal(out.read(), product(A, B))


def test_a_plan_sees_what_device_arrays_hold_now(kernel, device):
    a, b = random_tensor(6, 48), random_tensor(2, 9, 48)
    arrays = [a.data, a.scales, b.data, b.scales, np.int32([0, 6, 6]), np.float32([1, 1]), nans(6, 9)]
    placed = [Placed(device, np.zeros_like(array)) for array in arrays]
    a_data, a_scales, b_data, b_scales, offsets, scale, out = (each.array for each in placed)
    plan = nv.plan_expert_gemm(
        nv.NVFP4Tensor(a_data, a_scales, scale_layout="rows"),
        nv.NVFP4Tensor(b_data, b_scales, scale, scale_layout="rows"),
        offsets,
        out=out,
        kernel=kernel,
    )
    for seed, routing in enumerate([[0, 4, 4], [0, 1, 6]]):
        a = random_tensor(6, 48, seed=seed)
        b = random_tensor(2, 9, 48, seed=seed, global_scale=np.float32([2, 0.25]) * 2**seed)
        arrays = [a.data, a.scales, b.data, b.scales, routing, b.global_scale, nans(6, 9)]
        for each, values in zip(placed, arrays, strict=True):
            each.write(values)
        plan.run()
        assert_equal(placed[-1].read(), routed_product(a, b, routing))


@pytest.mark.parametrize("integer, real", [(np.int32, np.float32), (np.int64, np.float64)])
def test_a_plan_sees_what_host_arrays_hold_now(integer, real, device):
    a, counts, alpha, bias = filled(2, 3, 32), integer([3, 0]), real([1, 1]), np.zeros(8, real)
    out = nans(2, 3, 8)
    plan = nv.plan_masked_gemm(a, filled(2, 8, 32), counts, out=out, alpha=alpha, bias=bias, device=device)
    a.data[:], counts[:], alpha[:], bias[:] = TWOS, (1, 2), (1, 3), 1
    expected = nans(2, 3, 8)
    expected[0, :1], expected[1, :2] = 65, 193
    assert_equal(plan.run(), expected)


def test_all_groups_share_one_gemm_launch_and_at_most_one_other(kernel, device):
    nv.grouped_gemm([blocked(A)] * 3, [blocked(B)] * 3, kernel=kernel, device=device)
    entries = [launch.entry for launch in device.launches]
    assert 1 <= len(entries) == len(set(entries)) <= 2


def test_one_shot_calls_remember_no_contents(device):
    a, b = filled(2, 32), filled(8, 32)
    assert (nv.grouped_gemm([a], [b], device=device)[0] == 32).all()
    b.scales[:] = SCALE_TWO
    assert (nv.grouped_gemm([a], [b], device=device)[0] == 64).all()


def test_a_plan_keeps_its_arrays_alive_and_nothing_else_does(device, on_device):
    b = moved(B, lambda values: on_device(values, "transposed"))
    memory = weakref.ref(b.data.owner.owner)
    plan = nv.plan_grouped_gemm([A], [b])
    del b
    gc.collect()
    assert_equal(plan.run()[0], product(A, B))
    del plan
    nv.grouped_gemm([A], [B], device=device)  # the simulator remembers what its last launch touched
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("layout", ["dense", "padded"])
def test_blocked_scales_and_aligned_rows_are_never_staged(layout, kernel, device, on_device):
    def placed(*shape):
        tensor = blocked(filled(*shape))
        return nv.NVFP4Tensor(
            on_device(tensor.data, layout), on_device(tensor.scales), scale_layout="blocked"
        )

    k, stack = (96 if layout == "dense" else 48), (2, 9)
    plans = [
        nv.plan_grouped_gemm([placed(5, k)], [placed(9, k)], kernel=kernel),
        nv.plan_expert_gemm(placed(5, k), placed(*stack, k), [0, 2, 5], kernel=kernel),
        nv.plan_masked_gemm(placed(2, 5, k), placed(*stack, k), [0, 2], kernel=kernel),
    ]
    assert [plan.staged for plan in plans] == [()] * 3


def test_staged_names_what_each_run_copies(kernel, device, on_device):
    a = blocked(A)
    crooked = nv.NVFP4Tensor(on_device(B.data, "transposed"), blocked(B).scales, scale_layout="blocked")
    plan = nv.plan_grouped_gemm([a] * 3, [blocked(B), B, crooked], kernel=kernel)
    assert sorted(plan.staged) == ["b[1].scales", "b[2].data"]


@pytest.mark.parametrize("k", [48, 64])
def test_prepared_weights_are_never_staged(k, kernel, device, on_device):
    b = moved(filled(2, 9, k), lambda values: on_device(values, "misaligned")).prepared()
    assert nv.plan_expert_gemm(blocked(filled(5, k)), b, [0, 2, 5], kernel=kernel, device=device).staged == ()


def test_a_list_may_mix_raw_and_prepared_weights(kernel, device):
    other = random_tensor(20, 64)
    results = nv.grouped_gemm([A] * 3, [B, other.prepared(device=device), B], kernel=kernel, device=device)
    for result, b in zip(results, [B, other, B], strict=True):
        assert_equal(result, product(A, b))


def test_prepared_weights_are_a_copy_that_copy_from_updates(kernel, device):
    source = filled(2, 9, 48)
    weights, offsets = source.prepared(device=device), [0, 1, 3]
    source.scales[:] = SCALE_TWO
    plan = nv.plan_expert_gemm(filled(3, 48), weights, offsets, kernel=kernel)
    assert (plan.run() == 48).all()
    update = random_tensor(2, 9, 48, global_scale=np.float32([0.5, 4]))
    weights.copy_from(blocked(update))
    assert_equal(plan.run(), routed_product(filled(3, 48), update, offsets))


def test_copy_from_refuses_other_shapes_and_keeps_the_weights(device):
    weights = B.prepared(device=device)
    with pytest.raises(ValueError, match=r"q has shape \(5, 64\)"):
        weights.copy_from(A)
    with pytest.raises(TypeError, match="q is a PreparedWeights"):
        weights.copy_from(weights)
    with pytest.raises(ValueError, match=r"global_scale has shape \(2,\)"):
        weights.copy_from(filled(9, 64, global_scale=np.ones(2)))
    assert_equal(nv.dequantize(weights), nv.dequantize(B))


@pytest.mark.parametrize("architecture", ["sm_90a", "sm_100a"])
def test_prepared_weights_come_back_unchanged(architecture):
    b = random_tensor(2, 130, 80, global_scale=np.float32([2, 3]))
    back = b.prepared(device=small_simulator(architecture)).to_host()
    for part in ("data", "scales", "global_scale"):
        assert_equal(getattr(back, part), getattr(b, part))


def test_weights_prepared_elsewhere_run_in_a_simulator(kernel, device):
    for weights in (B.prepared(), B.prepared(device=nv.Simulator("sm_90a", sm_count=2))):
        assert_equal(nv.grouped_gemm([A], [weights], kernel=kernel, device=device)[0], product(A, B))


@pytest.mark.parametrize(
    "architecture, a, expected",
    [
        ("sm_90a", A, "hopper"),
        ("sm_90a", np.ones((5, 64), np.float16), "hopper"),
        ("sm_100a", A, "blackwell"),
        ("sm_100a", np.ones((5, 64), np.float16), "portable"),
        ("sm_80", A, "portable"),
        ("sm_120", A, "blackwell_rtx"),
        pytest.param("sm_121", A, "blackwell_rtx", marks=pytest.mark.slow),
        pytest.param("sm_120", np.ones((5, 64), np.float16), "portable", marks=pytest.mark.slow),
    ],
)
def test_the_default_kernel(architecture, a, expected):
    assert nv.plan_grouped_gemm([a], [B], device=small_simulator(architecture)).kernel.startswith(expected)


@pytest.mark.parametrize("name", list(KERNELS))
@pytest.mark.parametrize("a", [A, np.ones((5, 64), np.float16)], ids=["nvfp4", "float16"])
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_100a"])
def test_supports_agrees_with_a_call(architecture, a, name, monkeypatch):
    device = small_simulator(architecture)
    with monkeypatch.context() as patch:
        patch.setattr(device, "load", lambda variant: pytest.fail("supports() loaded a kernel"))
        support = nv.supports(name, [a], [B], device=device)
        assert support == nv.supports(name, a, filled(2, 9, 64), device=device)
    if support:
        assert nv.plan_grouped_gemm([a], [B], kernel=name, device=device).kernel == name
    else:
        with pytest.raises(ValueError, match="cannot run this problem") as caught:
            nv.grouped_gemm([a], [B], kernel=name, device=device)
        assert support.reason in str(caught.value)


def test_supports_raises_for_what_no_kernel_could_take(device):
    with pytest.raises(ValueError, match=r"K=64 and b\[0\] has K=32"):
        nv.supports("hopper", [A], [filled(9, 32)], device=device)
    with pytest.raises(ValueError, match="'fastest' is unknown"):
        nv.supports("fastest", [A], [B], device=device)
