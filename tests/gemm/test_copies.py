"""Copies of tensors, prepared weights and plans never share an address with the original."""

import copy
import pickle

import numpy as np
import pytest

import nvfp4_gemm as nv


@pytest.fixture
def device():
    return nv.Simulator("sm_100a", sm_count=2)


def constant(value, *shape):
    return nv.quantize(np.full(shape, value, np.float32), global_scale=np.array(1.0))


def product(a, b, device):
    return nv.grouped_gemm([a], [b], device=device)[0].tolist()


class HostExport:
    """Shares a NumPy array's memory by address, as torch's tensors do."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copied_tensor_has_its_own_arrays(duplicate, device, monkeypatch):
    monkeypatch.setattr(HostExport, "__module__", "builtins")
    monkeypatch.setattr("builtins.HostExport", HostExport, raising=False)
    threes = constant(3, 1, 16)
    original = nv.NVFP4Tensor(HostExport(threes.data), threes.scales, [2.0], scale_layout="rows")
    duplicated = duplicate(original)
    threes.data[:] = 0
    assert product(duplicated, constant(3, 1, 16), device) == [[288]]
    assert product(original, constant(3, 1, 16), device) == [[0]]


def test_copied_weights_are_updated_apart(device):
    original = constant(3, 1, 16).prepared(device=device)
    duplicated = copy.deepcopy(original)
    duplicated.copy_from(constant(6, 1, 16))
    assert product(constant(3, 1, 16), original, device) == [[144]]
    assert product(constant(3, 1, 16), duplicated, device) == [[288]]


def test_private_layouts_and_addresses_are_not_stored(device):
    weights = constant(3, 1, 16).prepared(device=device)
    with pytest.raises(TypeError, match="Store to_host"):
        pickle.dumps(weights)
    with pytest.raises(TypeError, match="Plan again"):
        copy.deepcopy(nv.plan_grouped_gemm([constant(3, 1, 16)], [weights], device=device))


def test_a_plan_follows_weights_that_were_prepared_on_another_device(device):
    weights = constant(3, 1, 16).prepared(device=nv.Simulator("sm_90a", sm_count=2))
    plan = nv.plan_grouped_gemm([constant(3, 1, 16)], [weights], device=device)
    weights.copy_from(constant(6, 1, 16))
    assert plan.run()[0].tolist() == [[288]]
    assert weights.prepared() is weights
    assert product(constant(3, 1, 16), weights.prepared(device=device), device) == [[288]]


def test_offsets_must_be_those_that_the_global_scales_were_made_for(device):
    a = nv.quantize(np.arange(64, dtype=np.float32).reshape(4, 16), offsets=[0, 1, 4])
    with pytest.raises(ValueError, match=r"global scales for the experts of \[0 1 4\]"):
        nv.expert_gemm(a, constant(3, 2, 1, 16), [0, 3, 4], device=device)
