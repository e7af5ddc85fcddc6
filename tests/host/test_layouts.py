import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nvfp4_gemm.formats import blocked_size, from_blocked, to_blocked


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    leading=st.lists(st.integers(0, 3), max_size=2).map(tuple),
    rows=st.integers(0, 400),
    blocks=st.integers(0, 18),
    transposed=st.booleans(),
)
@example(leading=(), rows=128, blocks=4, transposed=False)
@example(leading=(2,), rows=1856, blocks=2688 // 16, transposed=False)
def test_every_scale_lands_where_the_formula_says(leading, rows, blocks, transposed):
    scales = np.random.default_rng(rows).integers(1, 256, (*leading, rows, blocks), np.uint8)
    if transposed:
        scales = np.asfortranarray(scales)
    atoms_across = (blocks + 3) // 4
    size = (rows + 127) // 128 * atoms_across * 512
    r, s = np.indices((rows, blocks))
    offsets = (r // 128 * atoms_across + s // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + s % 4
    expected = np.zeros((*leading, size), np.uint8)
    expected[..., offsets] = scales

    assert blocked_size(rows, 16 * blocks) == size
    np.testing.assert_array_equal(to_blocked(scales), expected, strict=True)

    expected[expected == 0] = 0x7F  # padding may hold anything
    restored = from_blocked(expected.reshape(expected.size // 4, 4), rows, 16 * blocks, leading)
    np.testing.assert_array_equal(restored, scales, strict=True)
    assert restored.flags.c_contiguous
    assert not np.shares_memory(restored, expected)


def test_blocked_scales_may_be_a_strided_view():
    scales = np.random.default_rng(0).integers(0, 127, (130, 5), np.uint8)
    spread = np.repeat(to_blocked(scales), 2)[::2]
    np.testing.assert_array_equal(from_blocked(spread, 130, 80), scales)


def test_sizes_do_not_overflow_32_bits():
    assert blocked_size(np.int32(2**24), np.int32(7168)) == 2**24 * 448


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (blocked_size, (128, 232), ValueError, "k=232; K must be a multiple of 16"),
        (blocked_size, (-1, 64), ValueError, "rows=-1"),
        (blocked_size, (1.0, 64), TypeError, "rows=1.0"),
        (to_blocked, (np.ones((2, 4), np.float32),), TypeError, "scales has dtype float32"),
        (to_blocked, (np.ones(4, np.uint8),), ValueError, r"scales has shape \(4,\)"),
        (from_blocked, (np.ones(512, np.uint8), 64, 64, (2,)), ValueError, "flat has 512 bytes.*1024"),
        (from_blocked, (np.ones(1024, np.uint8), 64, 64, 2), TypeError, "leading_shape=2"),
    ],
)
def test_bad_input(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
