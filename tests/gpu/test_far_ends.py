"""Arrays whose offsets do not fit in 32 bits, and more tiles than an axis of a grid holds."""

import fcntl

import cupy
import numpy as np
import pytest
from operands import ONES, SCALE_ONE, SCALE_TWO, assert_equal, filled, moved, nans, product, random_tensor

import nvfp4_gemm as nv
from nvfp4_gemm import formats

GIB = 2**30


@pytest.fixture(autouse=True)
def one_at_a_time(gpu, tmp_path_factory):
    """Test processes share the GPU's memory, and the parent of their temporary folders."""
    with open(tmp_path_factory.getbasetemp().parent / "gpu-memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        cupy.get_default_memory_pool().free_all_blocks()


def require_memory(gib):
    if cupy.cuda.runtime.memGetInfo()[0] < gib * GIB:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


def of_bytes(byte, shape, dtype=np.uint8):
    array = cupy.empty(shape, dtype)
    array.data.memset(byte, array.nbytes)
    return array


def ones(*shape):
    *leading, k = shape
    data, scales = of_bytes(ONES, (*leading, k // 2)), of_bytes(SCALE_ONE, (*leading, k // 16))
    return nv.NVFP4Tensor(data, scales, scale_layout="rows")


def put(tensor, index, values):
    tensor.data[index].set(values.data)
    tensor.scales[index].set(values.scales)


@pytest.mark.parametrize("layout", ["rows", "blocked", "prepared"])
def test_weights_above_4_gib(layout, kernel):
    require_memory(11)
    experts, n, k = 300, 4096, 7168
    b, last = ones(experts, n, k), random_tensor(256, k)
    assert b.data.nbytes > 4 * GIB
    b.scales[255].data.memset(SCALE_TWO, b.scales[255].nbytes)
    put(b, (-1, slice(-256, None)), last)
    weights = b.prepared() if layout == "prepared" else b.with_scale_layout(layout)
    counts = np.zeros(experts, np.int32)
    counts[[0, 255, -1]] = 1

    expected = np.float16([[k], [2 * k], [k]]).repeat(n, axis=1)
    expected[2, -256:] = product(filled(1, k), last)
    offsets = cupy.asarray(np.int32([0, *counts.cumsum()]))
    assert_equal(nv.expert_gemm(ones(3, k), weights, offsets, kernel=kernel).get(), expected)
    masked = nv.masked_gemm(ones(experts, 1, k), weights, cupy.asarray(counts), kernel=kernel)
    assert_equal(masked.get()[[0, 255, -1], 0], expected)


@pytest.mark.parametrize("form", ["listed", "offsets", "counts"])
@pytest.mark.parametrize("m, n", [(300_000, 7168), (65_538, 32_768)])
def test_an_output_above_2_to_the_31_elements(m, n, form, kernel):
    require_memory(5)
    assert m * n > 2**31
    a, last, b = ones(m, 64), random_tensor(100, 64), random_tensor(n, 64)
    put(a, slice(-100, None), last)
    stack = moved(b, lambda array: cupy.asarray(np.stack([array, array])))
    out = of_bytes(0xFF, (m + 1, n), np.float16)
    if form == "listed":
        nv.grouped_gemm([a], [moved(b, cupy.asarray)], out=[out[:m]], kernel=kernel)
    elif form == "offsets":
        nv.expert_gemm(a, stack, cupy.asarray(np.int32([0, m - 1, m])), out=out[:m], kernel=kernel)
    else:
        halves = moved(a, lambda array: array.reshape(2, m // 2, -1))
        counts = cupy.asarray(np.int32([m // 2] * 2))
        nv.masked_gemm(halves, stack, counts, out=out[:m].reshape(2, m // 2, n), kernel=kernel)

    assert_equal(out[m - 100 : m].get(), product(last, b))
    assert_equal(out[m].get(), nans(n))
    (ordinary,) = product(filled(1, 64), b)
    for row in (*range(0, m - 100, 997), 2**30 // n, 2**30 // n + 1):
        assert_equal(out[row].get(), ordinary)


def test_a_group_of_8_million_rows(kernel):
    require_memory(4)
    m = 8_388_736
    out = of_bytes(0xFF, (m, 64), np.float16)
    nv.grouped_gemm([ones(m, 64)], [ones(64, 64)], out=[out], kernel=kernel)
    four_results = np.full(4, 64, np.float16).view(np.uint64)
    for start in range(0, m, 2**18):
        assert (out[start : start + 2**18].get().view(np.uint64) == four_results).all(), f"from row {start}"


@pytest.mark.parametrize("layout", ["rows", "blocked"])
def test_activations_past_4_gib(layout, kernel):
    require_memory(24)
    m, k = 2**19 + 128, 16384
    a, last, b = ones(m, k), random_tensor(128, k), random_tensor(8, k)
    put(a, slice(-128, None), last)
    (result,) = nv.grouped_gemm([a.with_scale_layout(layout)], [moved(b, cupy.asarray)], kernel=kernel)
    expected = np.concatenate([product(filled(1, k), b).repeat(m - 128, axis=0), product(last, b)])
    assert_equal(result.get(), expected)


def test_weight_scales_past_2_gib(kernel):
    require_memory(20)
    n, k = 2**21 + 128, 16384
    a, last = random_tensor(1, k), random_tensor(128, k)
    data, scales = of_bytes(ONES, (n, k // 2)), of_bytes(SCALE_ONE, (formats.blocked_size(n, k),))
    assert scales.nbytes > 2 * GIB
    data[-128:].set(last.data)
    scales[-formats.blocked_size(128, k) :].set(formats.to_blocked(last.scales))
    b = nv.NVFP4Tensor(data, scales, scale_layout="blocked")
    (result,) = nv.grouped_gemm([moved(a, cupy.asarray)], [b], kernel=kernel)
    expected = np.concatenate([product(a, filled(1, k)).repeat(n - 128, axis=1), product(a, last)], axis=1)
    assert_equal(result.get(), expected)
