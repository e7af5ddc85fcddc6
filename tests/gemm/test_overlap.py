"""An output may share no byte with an operand, another output or itself. Interleaving is fine."""

import itertools

import numpy as np
import pytest
from operands import assert_equal, filled, nans, product, random_tensor

import nvfp4_gemm as nv
from nvfp4_gemm.checking.placement import Placed
from nvfp4_gemm.planning import overlap
from nvfp4_gemm.planning.views import View
from nvfp4_gemm.runtime.arrays import Array

A, B = random_tensor(4, 32), random_tensor(8, 32)


class Memory:
    """A host buffer, whose views stand for themselves or for the same views of a copy on the device."""

    def __init__(self, device):
        self.bytes = np.full(1024, 0x38, np.uint8)
        self._placed = None if device is None else Placed(device, self.bytes)

    def __call__(self, view):
        if self._placed is None:
            return view
        whole = self._placed.array
        address = whole.address + view.ctypes.data - self.bytes.ctypes.data
        return Array(address, view.dtype.name, view.itemsize, view.shape, view.strides, whole.place, whole)

    def read(self):
        return self.bytes if self._placed is None else self._placed.read()


@pytest.fixture(params=["host", "device"])
def memory(request, device):
    return Memory(device if request.param == "device" else None)


def matrix(memory):
    return memory.bytes.view(np.float16).reshape(16, 32)


@pytest.mark.parametrize(
    "first, second",
    [
        (np.s_[:4, :8], np.s_[:4, :8]),
        (np.s_[:4, :8], np.s_[3:7, 7:15]),
        (np.s_[:4, :8], np.s_[6:2:-1, :8]),
        (np.s_[::4, :8], np.s_[5:9, :16:2]),
    ],
    ids=["the same", "one element", "backwards", "strided"],
)
def test_outputs_that_share_an_element(first, second, memory, device):
    out = [memory(matrix(memory)[index]) for index in (first, second)]
    with pytest.raises(ValueError, match=r"out\[\d\] overlaps out\[\d\]"):
        nv.grouped_gemm([A, A], [B, B], out=out, device=device)
    assert device.launches == []


@pytest.mark.parametrize(
    "first, second",
    [
        (np.s_[:4, :8], np.s_[:4, 8:16]),
        (np.s_[:4, :16:2], np.s_[:4, 1:16:2]),
        (np.s_[:4, 24:], np.s_[4:8, :8]),
    ],
    ids=["column halves", "alternate columns", "end to end"],
)
def test_outputs_that_only_interleave(first, second, memory, device):
    other = random_tensor(8, 32, seed=1)
    expected = matrix(memory).copy()
    expected[first], expected[second] = product(A, B), product(A, other)
    out = [memory(matrix(memory)[index]) for index in (first, second)]
    nv.grouped_gemm([A, A], [B, other], out=out, device=device)
    assert_equal(memory.read().view(np.float16).reshape(16, 32), expected)


@pytest.mark.parametrize("name", ["a", "b.data", "b.scales", "b.global_scale", "offsets", "alpha", "bias"])
def test_an_output_over_an_operand(name, memory, device):
    """They share only the last bytes of the output."""
    memory.bytes[:] = 0
    stack = filled(1, 8, 32)
    arrays = {"a": np.ones((4, 32), np.float16), "b.data": stack.data, "b.scales": stack.scales}
    arrays |= {"b.global_scale": np.float32([1]), "offsets": np.int32([0, 4]), "alpha": np.float32([1])}
    arrays |= {"bias": np.ones(8, np.float32)}
    arrays[name] = memory(np.ndarray(arrays[name].shape, arrays[name].dtype, memory.bytes, 60))
    b = nv.NVFP4Tensor(arrays["b.data"], arrays["b.scales"], arrays["b.global_scale"], scale_layout="rows")
    out = memory(np.ndarray((4, 8), np.float16, memory.bytes))
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        nv.expert_gemm(
            arrays["a"],
            b,
            arrays["offsets"],
            out=out,
            alpha=arrays["alpha"],
            bias=arrays["bias"],
            device=device,
        )
    assert device.launches == []


@pytest.mark.parametrize("strides", [(0, 2), (16, 0), (14, 2)])
def test_an_output_that_runs_into_itself(strides, memory, device):
    out = memory(np.ndarray((4, 8), np.float16, memory.bytes, 0, strides))
    with pytest.raises(ValueError, match="run into each other"):
        nv.grouped_gemm([A], [B], out=[out], device=device)


def test_a_cached_plan_does_not_excuse_an_overlap(device, on_device):
    first, second = on_device(nans(4, 8)), on_device(nans(4, 8))
    nv.plan_grouped_gemm([A, A], [B, B], out=[first, second], device=device)
    with pytest.raises(ValueError, match="overlaps"):
        nv.plan_grouped_gemm([A, A], [B, B], out=[first, first], device=device)


def test_operands_may_share_memory(device):
    for result in nv.grouped_gemm([B, B], [B, B], device=device):
        assert_equal(result, product(B, B))


def region(array, is_output=True):
    return overlap.Region(
        "x", View(0, array.ctypes.data, "float16", 2, array.shape, array.strides), is_output
    )


@pytest.mark.parametrize(
    "piece",
    [
        lambda i: np.s_[: 1 + i % 7, 2 * i : 2 * i + 2],
        lambda i: np.s_[::-1, i::256],
        lambda i: np.s_[i::256],
        lambda i: np.s_[i // 16 * 4 : i // 16 * 4 + 4, i % 16 * 8 : i % 16 * 8 + 8],
    ],
    ids=["ragged columns", "alternate columns", "alternate rows", "blocks"],
)
def test_slices_of_one_matrix_are_not_compared_in_pairs(piece, monkeypatch):
    monkeypatch.setattr(overlap, "_refuse_pairs", lambda regions: pytest.fail(f"{len(regions)} were"))
    whole, shared_input = np.empty((512, 512), np.float16), np.empty((4, 4), np.float16)
    overlap.refuse_overlap(
        [region(whole[piece(i)]) for i in range(256)] + [region(shared_input, False)] * 256
    )


def test_random_slices_are_refused_exactly_when_they_share_a_byte():
    random, memory, verdicts = np.random.default_rng(0), np.empty(400, np.float16), []

    def some_slice():
        width = random.choice([12, 12, 12, 18])
        whole = memory[random.integers(12) :][: 12 * width].reshape(12, width)
        rows, columns = (slice(random.integers(12), None, random.choice([1, 2, 3, -1, -2])) for _ in range(2))
        return whole[rows, columns][: random.integers(1, 6), : random.integers(1, 4)]

    for _ in range(1000):
        arrays = [(some_slice(), random.random() < 0.7) for _ in range(random.integers(2, 7))]
        regions = [region(*each) for each in arrays]
        pairs = itertools.combinations(arrays, 2)
        verdicts.append(any((x or y) and np.shares_memory(a, b) for (a, x), (b, y) in pairs))
        if verdicts[-1]:
            with pytest.raises(ValueError, match="overlaps"):
                overlap.refuse_overlap(regions)
        else:
            overlap.refuse_overlap(regions)
    assert 200 < sum(verdicts) < 800


def test_a_placement_is_empty_when_spans_are_apart_and_changes_when_one_that_meets_moves():
    random, verdicts = np.random.default_rng(0), []
    for _ in range(1000):
        count, tokens = int(random.integers(2, 7)), int(random.integers(1, 4))
        outputs = random.integers(1, count + 1)
        sizes = random.integers([0, 4, 0], [4, 12, 3], (count, 3)).tolist()
        spans = [(slot, *each, bool(slot < outputs)) for slot, each in enumerate(sizes)]
        bases, table = (2**46 + random.integers(100, size=count)).tolist(), np.array(spans, np.int64)
        covered = [
            set(range(base + low, base + high + token_bytes * tokens))
            for base, (_, low, high, token_bytes, _) in zip(bases, spans, strict=True)
        ]
        pairs = itertools.combinations(range(count), 2)
        meeting = [second for first, second in pairs if first < outputs and covered[first] & covered[second]]
        verdicts.append(not meeting)
        placement = overlap.relative_placement(table, bases, tokens)
        assert overlap.are_clearly_apart(spans, bases, tokens) == (placement == b"") == verdicts[-1]
        assert overlap.relative_placement(table, [base + 512 for base in bases], tokens) == placement
        for slot in meeting:
            moved = [base + (index == slot) for index, base in enumerate(bases)]
            assert overlap.relative_placement(table, moved, tokens) != placement
    assert 200 < sum(verdicts) < 800
