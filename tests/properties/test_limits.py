"""Each limit in docs/limits.md admits the size at it, and refuses the next before any launch.

The arrays are only addresses, so a refusal that read or copied one would fail here.
"""

import math

import pytest
from checkpoint.writing import QWEN, file_bytes, modelopt, random_layer, save

import nvfp4_gemm as nv
from nvfp4_gemm import formats
from nvfp4_gemm.checkpoint.reading import read_layer
from nvfp4_gemm.checkpoint.safetensors import read_header
from nvfp4_gemm.kernels.dispatch import KERNELS
from nvfp4_gemm.runtime.arrays import Array, numpy_dtype, row_major_strides
from nvfp4_gemm.runtime.device import Buffer, Device

LARGEST = 2**31 - 1


class Boundless(Device):
    """It grants any allocation and only records launches, so nothing but a limit can stop a call."""

    def __init__(self, kernel="portable"):
        architecture = KERNELS[kernel].architectures[0]
        self.facts, self.kernel, self.grids = nv.Simulator(architecture).facts, kernel, []
        self._end = 2**20

    def allocate(self, nbytes, stream=None):
        start, self._end = self._end, self._end + (nbytes // 256 + 1) * 256
        return Buffer(start, nbytes, None)

    def write(self, address, data, stream):
        pass

    def read(self, address, nbytes, stream):
        raise AssertionError("an array was read")

    def encode_tensor_map(self, spec):
        assert max(spec.dimensions) <= 2**32 and max(spec.byte_strides) < 2**40
        return bytes(128)

    def load(self, variant):
        return variant

    def launch(self, kernel, shape, parameters, stream):
        assert 0 < shape.grid[0] <= LARGEST
        self.grids.append(shape.grid)

    def array(self, dtype, *shape, strides=None):
        item_bytes = numpy_dtype(dtype).itemsize
        address = self.allocate(math.prod(shape) * item_bytes).address
        return Array(
            address, dtype, item_bytes, shape, strides or row_major_strides(shape, item_bytes), self, None
        )

    def packed(self, *shape, global_scale=None):
        *leading, rows, k = shape
        scales = self.array("uint8", *leading, formats.blocked_size(rows, k))
        data = self.array("uint8", *leading, rows, k // 2)
        return nv.NVFP4Tensor(data, scales, global_scale, scale_layout="blocked")


def listed(device, m=1, n=1, k=32):
    out = [device.array("float16", m, n)]
    nv.grouped_gemm([device.packed(m, k)], [device.packed(n, k)], out=out, kernel=device.kernel)


def routed(device, experts=1, tokens=1, n=1, k=32, alpha=None):
    a, b = device.packed(tokens, k), device.packed(experts, n, k)
    offsets, out = device.array("int32", experts + 1), device.array("float16", tokens, n)
    nv.expert_gemm(a, b, offsets, out=out, alpha=alpha, kernel=device.kernel)


def masked(device, experts=1, capacity=1, n=1):
    a, b = device.packed(experts, capacity, 32), device.packed(experts, n, 32)
    out = device.array("float16", experts, capacity, n)
    nv.masked_gemm(a, b, device.array("int32", experts), out=out, kernel=device.kernel)


def staged(device, k):
    """Transposed activations are copied, in 2^21 bytes for each k."""
    a, out = device.array("float16", 2**20, k, strides=(2, 2**21)), device.array("float16", 2**20, 1)
    nv.grouped_gemm([a], [device.packed(1, k)], out=[out], kernel=device.kernel)


def layer(device, experts=1, width=16, hidden=16, **keywords):
    up, down = device.packed(experts, width, hidden), device.packed(experts, hidden, width)
    return nv.MoE(up, up, down, **keywords)


def layer_call(device, tokens, top_k, hidden=16):
    moe = layer(device, hidden=hidden)
    device.grids.clear()
    x, out = (device.array("float16", tokens, hidden) for _ in range(2))
    moe(x, device.array("int32", tokens, top_k), device.array("float32", tokens, top_k), out=out)


def router(device, tokens=1, experts=1, top_k=1):
    out = device.array("int32", tokens, top_k), device.array("float32", tokens, top_k)
    nv.route(device.array("float32", tokens, experts), top_k, out=out)


def dequantized(device, *shape):
    nv.dequantize(device.packed(*shape), out=device.array("float16", *shape))


def quantized(device, *shape):
    nv.quantize(
        device.array("float16", *shape), global_scale=1.0, out=device.packed(*shape, global_scale=1.0)
    )


def assert_limit(device, call, most, step, message):
    call(device, most)
    assert device.grids
    device.grids.clear()
    with pytest.raises(ValueError, match=message):
        call(device, most + step)
    assert not device.grids


SIZE = r"no size may pass 2\^31 - 1"
GEMM_LIMITS = {
    "M": (lambda device, size: listed(device, m=size), LARGEST, 1, SIZE),
    "N": (lambda device, size: listed(device, n=size), LARGEST, 1, SIZE),
    "K": (lambda device, size: listed(device, k=size), 2**31 - 16, 16, SIZE),
    "T": (lambda device, size: routed(device, tokens=size), LARGEST, 1, SIZE),
    "E": (lambda device, size: masked(device, experts=size), LARGEST, 1, SIZE),
    "capacity": (lambda device, size: masked(device, capacity=size), LARGEST, 1, SIZE),
    "E x N x T": (lambda device, size: routed(device, 1024, size, 2**14), 2**21, 1, r"T=2097153.*2\^45"),
    "alpha's stride": (
        lambda device, size: routed(device, 2, alpha=device.array("float32", 2, strides=(size,))),
        2**31 - 4,
        4,
        "under 2 GiB",
    ),
}


def test_the_limit_on_values_in_fp8():
    def call(device, m):
        a, out = device.array("float16", m, 256), device.array("float16", m, 1)
        nv.grouped_gemm([a], [device.packed(1, 256)], out=[out], precision="fp8")

    assert_limit(Boundless("hopper"), call, 2**30 - 1, 1, r"2\^38 values")


@pytest.mark.parametrize(
    "kernel", ["portable", "hopper", "blackwell_1cta", "blackwell_2cta", "blackwell_rtx"]
)
@pytest.mark.parametrize("name", GEMM_LIMITS)
def test_limits_of_every_gemm_kernel(name, kernel):
    call, most, step, message = GEMM_LIMITS[name]
    if kernel == "hopper" and name in ("M", "T", "capacity"):  # K is padded to 128, so this limit comes first
        most, message = 2**30 - 1, r"2\^37 values"
    assert_limit(Boundless(kernel), call, most, step, message)


@pytest.mark.parametrize(
    ("kernel", "tokens", "rows"),
    [
        ("portable", 32, 128),
        ("hopper", 32, 256),
        ("blackwell_1cta", 128, 128),
        ("blackwell_2cta", 128, 256),
        ("blackwell_rtx", 32, 128),
    ],
)
def test_tiles(kernel, tokens, rows):
    def call(device, m):
        listed(device, m, rows * 2**15)

    assert_limit(Boundless(kernel), call, tokens * (2**16 - 1), 1, r"2\^31 tiles")


@pytest.mark.parametrize("kernel", ["portable", "hopper"])
def test_activations_that_are_decoded_or_copied(kernel):
    assert_limit(
        Boundless(kernel), lambda device, m: listed(device, m, k=2**16), 2**21 - 1, 1, r"2\^37 values"
    )
    assert_limit(Boundless(kernel), staged, 2**19 - 64, 64, r"bytes of scratch.*under 2\^40")


def test_rows_of_fp8_activations():
    def call(device, rows):
        sizes = 2**30, rows - 2**30
        a, out = ([device.array("float16", m, width) for m in sizes] for width in (16, 1))
        nv.grouped_gemm(a, [device.packed(1, 16)] * 2, out=out, precision="fp8")

    assert_limit(Boundless("hopper"), call, LARGEST, 1, r"in FP8 they may have 2\^31 - 1")


OTHER_LIMITS = {
    "ids": (lambda device, size: layer_call(device, size, 8), 2**28 - 1, 1, r"2\^31 - 1 ids"),
    "top_k": (lambda device, size: layer_call(device, 1, size), LARGEST, 1, r"2\^31 - 1 ids"),
    "a layer's pieces": (
        lambda device, size: layer_call(device, size, 1, 272),
        2**30 - 1,
        1,
        r"2\^31 pieces",
    ),
    "total_experts": (lambda device, size: layer(device, total_experts=size), LARGEST, 1, "total_experts="),
    "I": (lambda device, size: layer(device, width=size), 2**24, 16, r"at most 2\^24"),
    "H": (lambda device, size: layer(device, hidden=size), 2**24, 16, r"at most 2\^24"),
    "the router's tokens": (lambda device, size: router(device, tokens=size), LARGEST, 1, r"under 2\^31"),
    "the router's experts": (lambda device, size: router(device, experts=size), LARGEST, 1, r"under 2\^31"),
    "the router's top_k": (lambda device, size: router(device, 1, 2**20, size), 2**20, 1, "top_k="),
    "dequantized rows": (lambda device, size: dequantized(device, size, 16), LARGEST, 1, SIZE),
    "dequantized matrices": (lambda device, size: dequantized(device, size, 2, 1, 16), 2**30 - 1, 1, SIZE),
    "dequantized pieces": (
        lambda device, size: dequantized(device, size, 2048),
        2**30 - 1,
        1,
        "pieces of rows",
    ),
    "quantized K": (lambda device, size: quantized(device, 1, size), 2**31 - 16, 16, SIZE),
    "prepared rows": (lambda device, size: device.packed(size, 16).prepared(), LARGEST, 1, SIZE),
    "converted rows": (
        lambda device, size: device.packed(size, 16).with_scale_layout("rows"),
        LARGEST,
        1,
        SIZE,
    ),
}


@pytest.mark.parametrize("name", OTHER_LIMITS)
def test_limits_of_the_layer_the_router_and_the_quantizer(name):
    assert_limit(Boundless(), *OTHER_LIMITS[name])


def test_a_layer_of_too_many_experts():
    device = Boundless()
    with pytest.raises(ValueError, match=r"has shape \(16777217, 16, 16\).*at most 2\^24"):
        layer(device, experts=2**24 + 1)
    assert not device.grids


def test_axes_out_of_order():
    def call(device, axes):
        shape = (2,) * (axes - 1) + (16,)
        strides = tuple(4 << axis for axis in range(axes))
        out = device.packed(*shape, global_scale=1.0)
        nv.quantize(device.array("float16", *shape, strides=strides), global_scale=1.0, out=out)

    assert_limit(Boundless(), call, 8, 1, "at most 8 of its axes")


@pytest.mark.slow
def test_thousands_of_listed_groups():
    device = Boundless()
    a, b = device.packed(1, 32), device.packed(8, 32)
    nv.grouped_gemm([a] * 2000, [b] * 2000, out=[device.array("float16", 1, 8) for _ in range(2000)])
    assert len(device.grids) == 2


def test_a_json_file_past_the_limit_is_not_read(tmp_path):
    with open(save(tmp_path, modelopt(random_layer())) / "config.json", "wb") as file:
        file.truncate(2**29 + 1)
    with pytest.raises(nv.CheckpointError, match=f"a JSON file may have {2**29}"):
        read_layer(tmp_path, 0)


def test_a_config_with_too_many_experts(tmp_path):
    with pytest.raises(nv.CheckpointError, match=r"num_experts is 2147483648.*2\^31"):
        read_layer(save(tmp_path, modelopt(random_layer()), QWEN | {"num_experts": 2**31}), 0)


def test_a_stored_tensors_axes(tmp_path):
    def read(axes):
        header = {"name": {"dtype": "U8", "shape": [1] * axes, "data_offsets": [0, 1]}}
        (tmp_path / "file").write_bytes(file_bytes(header, b"x"))
        return read_header(tmp_path / "file")["name"]

    assert len(read(64).shape) == 64
    with pytest.raises(nv.CheckpointError, match="at most 64 sizes"):
        read(65)
