"""Arrays whose offsets do not fit in 32 bits. The simulator pays only for the pages that are touched."""

import numpy as np
import pytest
from blackwell.running import CTAS
from operands import assert_equal, nans, product, random_tensor

import nvfp4_gemm as nv
from nvfp4_gemm import formats
from nvfp4_gemm.execution.operands import new_array

K = 64


@pytest.fixture
def device():
    return nv.Simulator("sm_100a", sm_count=4)


def unwritten(device, *shape, dtype="uint8"):
    """Every byte is 0xFF, so a read from the wrong place gives NaN."""
    try:
        np.zeros(4 * np.prod(shape) * np.dtype(dtype).itemsize, np.uint8)  # the simulator's record of writers
        return new_array(device, shape, dtype)
    except MemoryError:
        pytest.skip("needs about 18 GiB of address space, which this machine does not grant")


def write_last(device, array, values):
    end = array.address + array.shape[0] * array.strides[0]
    device.write(end - values.nbytes, np.ascontiguousarray(values).reshape(-1).view(np.uint8), None)


def ending_in(device, last, *shape):
    """A tensor with row scales of which only the last rows were ever written."""
    data, scales = (unwritten(device, *shape[:-1], shape[-1] // step) for step in (2, 16))
    write_last(device, data, last.data)
    write_last(device, scales, last.scales)
    return nv.NVFP4Tensor(data, scales, scale_layout="rows")


@pytest.mark.slow
@pytest.mark.parametrize("kernel", CTAS)
@pytest.mark.parametrize("form", ["offsets", "counts"])
def test_weights_above_4_gib(kernel, form, device):
    experts, n, k = 4, 256, 512
    a, last = random_tensor(3, k), random_tensor(n, k)
    data = new_array(device, (experts, n, 3 * 2**21), "uint8")
    scales = new_array(device, (experts, formats.blocked_size(n, k)), "uint8")
    assert (experts - 1) * data.strides[0] > 2**32
    data.shape = (
        experts,
        n,
        k // 2,
    )  # the first columns of a 6 GiB stack, so that there is little to multiply
    for row, values in enumerate(last.data):
        device.write(data.address + (experts - 1) * data.strides[0] + row * data.strides[1], values, None)
    write_last(device, scales, formats.to_blocked(last.scales))
    b = nv.NVFP4Tensor(data, scales, scale_layout="blocked")
    if form == "offsets":
        result = nv.expert_gemm(a, b, [0] * experts + [3], kernel=kernel)
    else:
        stack = new_array(device, (experts, 3, k // 2), "uint8")
        stack_scales = new_array(device, (experts, formats.blocked_size(3, k)), "uint8")
        write_last(device, stack, a.data)
        write_last(device, stack_scales, formats.to_blocked(a.scales))
        tokens = nv.NVFP4Tensor(stack, stack_scales, scale_layout="blocked")
        result = nv.masked_gemm(tokens, b, [0] * (experts - 1) + [3], kernel=kernel)[-1]
    assert_equal(result, product(a, last))


@pytest.mark.parametrize("kernel", CTAS)
@pytest.mark.parametrize("form", ["listed", "offsets"])
def test_an_output_above_2_to_the_31_elements(kernel, form, device):
    m, n, pitch, rows = 1100, 512, 2**21, 20
    assert (m - rows) * pitch > 2**31
    last, b = random_tensor(rows, K), random_tensor(n, K)
    out = unwritten(device, m, pitch, dtype="float16")
    out.shape = (m, n)  # the first columns, likewise
    if form == "offsets":
        stack = nv.NVFP4Tensor(b.data[None], b.scales[None], scale_layout="rows")
        nv.expert_gemm(ending_in(device, last, m, K), stack, [m - rows, m], out=out, kernel=kernel)
        written = range(m - rows, m)
    else:
        written = range(0, m, (m - 1) // (rows - 1))
        assert written[-1] * pitch > 2**31
        out.shape, out.strides = (rows, n), (written.step * 2 * pitch, 2)
        nv.grouped_gemm([last], [b], out=[out], kernel=kernel)

    def row(index):
        return device.read(out.address + index * 2 * pitch, 2 * n, None).view(np.float16)

    assert_equal(np.stack([row(index) for index in written]), product(last, b))
    assert_equal(row(m - rows - 1), nans(n))
