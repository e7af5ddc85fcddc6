"""One-shot calls that take the short cut, because an earlier call had the same layouts."""

import cupy
import numpy as np
import pytest

import nvfp4_gemm as nv

TOKENS, ROWS, K = 600, 4096, 1024


def constant(value, *shape):
    host = nv.quantize(np.full(shape, value, np.float32), global_scale=1.0, scale_layout="blocked")
    return nv.NVFP4Tensor(cupy.asarray(host.data), cupy.asarray(host.scales), scale_layout="blocked")


def expected(value, offsets, alpha):
    rows = np.full((TOKENS, ROWS), np.nan, np.float32)
    rows[offsets[0] : offsets[-1]] = value * 3 * K * alpha
    return rows


@pytest.mark.parametrize("is_prepared", [False, True])
def test_each_call_uses_its_own_arrays_and_numbers(kernel, is_prepared):
    b = constant(3, 3, ROWS, K)
    b = b.prepared() if is_prepared else b
    streams = [None, cupy.cuda.Stream(non_blocking=True)]
    kept = []  # so that no address comes twice
    for turn, value in enumerate([3, 6, 1.5, 12, 3, 6]):
        offsets, alpha = [turn, 10 * turn, 300, TOKENS - turn], 1.0 + turn // 4
        arrays = constant(value, TOKENS, K), cupy.asarray(np.int32(offsets))
        out = cupy.asarray(np.full((TOKENS, ROWS), np.nan, np.float32))
        cupy.cuda.runtime.deviceSynchronize()
        result = nv.expert_gemm(
            arrays[0], b, arrays[1], out=out, alpha=alpha, kernel=kernel, stream=streams[turn % 2]
        )
        cupy.cuda.runtime.deviceSynchronize()
        assert result is out
        np.testing.assert_array_equal(out.get(), expected(value, offsets, alpha))
        kept.append((arrays, out))


def test_each_call_gets_a_new_output():
    b, offsets = constant(3, 1, ROWS, K).prepared(), cupy.asarray(np.int32([0, TOKENS]))
    values = (3, 6, 12)
    results = [
        nv.expert_gemm(constant(value, TOKENS, K), b, offsets, out_dtype="float32") for value in values
    ]
    for value, result in zip(values, results, strict=True):
        np.testing.assert_array_equal(result.get(), expected(value, [0, TOKENS], 1))


def test_overlap_is_still_refused():
    b, offsets = constant(3, 1, 64, 64), cupy.asarray(np.int32([0, 8]))
    a, out = cupy.asarray(np.ones((2, 8, 64), np.float16))
    nv.expert_gemm(a, b, offsets, out=out)
    with pytest.raises(ValueError, match="out overlaps a"):
        nv.expert_gemm(out, b, offsets, out=out)
    assert (out.get() == 192).all()
