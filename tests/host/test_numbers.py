import numpy as np
import pytest

from nvfp4_gemm import formats

pytestmark = pytest.mark.filterwarnings("error")

CODES = np.arange(16, dtype=np.uint8)
BYTES = np.arange(256, dtype=np.uint8)

FORMATS = pytest.mark.parametrize(
    ("encode", "decode", "codes", "sign_bit"),
    [
        (formats.encode_e2m1, formats.decode_e2m1, CODES[:8], 0x08),
        (formats.encode_e4m3, formats.decode_e4m3, BYTES[:0x7F], 0x80),
    ],
    ids=["e2m1", "e4m3"],
)


def test_known_values():
    magnitudes = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    assert formats.decode_e2m1(CODES).tobytes() == np.concatenate([magnitudes, -magnitudes]).tobytes()
    scales = formats.decode_e4m3(np.uint8([0x00, 0x01, 0x08, 0x20, 0x38, 0x40, 0x7E, 0xB8]))
    assert scales.tolist() == [0, 2**-9, 2**-6, 0.125, 1, 2, 448, -1]
    assert np.flatnonzero(np.isnan(formats.decode_e4m3(BYTES))).tolist() == [0x7F, 0xFF]


@FORMATS
def test_every_boundary_rounds_to_nearest_with_ties_to_even(encode, decode, codes, sign_bit):
    values = decode(codes)
    ties = (values[:-1] + values[1:]) / 2
    lower, upper = codes[:-1], codes[1:]
    for inputs, expected in [
        (values, codes),
        (np.nextafter(ties, values[:-1]), lower),
        (ties, np.where(lower % 2, upper, lower)),
        (np.nextafter(ties, values[1:]), upper),
    ]:
        np.testing.assert_array_equal(encode(inputs), expected)
        np.testing.assert_array_equal(encode(-inputs), expected | sign_bit)


@FORMATS
@pytest.mark.parametrize("large", [465, 6000.0, 1e300, np.inf])
def test_large_values_saturate(encode, decode, codes, sign_bit, large):
    assert encode(large) == codes[-1]
    assert encode(-large) == codes[-1] | sign_bit


def test_nan():
    assert formats.encode_e2m1([np.nan, -np.nan]).tolist() == [0, 0]
    assert formats.encode_e4m3(np.nan) == 0x7F


def test_the_even_index_is_the_low_nibble():
    assert formats.decode_e2m1(formats.unpack_nibbles(np.uint8([0x21]))).tolist() == [0.5, 1.0]
    every_byte = BYTES.reshape(2, 8, 16)[..., ::-1]
    packed = formats.pack_nibbles(formats.unpack_nibbles(every_byte))
    np.testing.assert_array_equal(packed, every_byte, strict=True)


@pytest.mark.parametrize(
    ("function", "argument", "error", "message"),
    [
        (formats.decode_e2m1, np.uint8([16]), ValueError, "codes holds 16"),
        (formats.pack_nibbles, np.uint8([1, 16]), ValueError, "codes holds 16"),
        (formats.pack_nibbles, np.uint8([1, 2, 3]), ValueError, r"codes has shape \(3,\)"),
        (formats.decode_e4m3, np.float32([1]), TypeError, "scales has dtype float32"),
        (formats.unpack_nibbles, np.int8([1]), TypeError, "data has dtype int8"),
        (formats.encode_e4m3, np.complex64([1]), TypeError, "values has dtype complex64"),
    ],
)
def test_bad_input(function, argument, error, message):
    with pytest.raises(error, match=message):
        function(argument)
