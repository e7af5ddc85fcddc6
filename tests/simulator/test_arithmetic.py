"""Instructions that only compute, on the corner cases of their definitions in the PTX manual."""

import re
import struct
from fractions import Fraction

import numpy as np
import pytest
from simulator.harness import run


def f32(value):
    return struct.unpack("<I", struct.pack("<f", value))[0]


NAN, INF = 0x7FFFFFFF, 0x7F800000
PREFIXES = {8: "%b", 16: "%h", 32: "%r", 64: "%d"}

# An operand is written `width:value`, or just the value if it has 32 bits. The first is the expected result.
CASES = [
    "add.s32 1, -1, 2",
    "sub.u16 16:0xFFFF, 16:0, 16:1",
    "add.s64 64:0x100000000, 64:0xFFFFFFFF, 64:1",
    "mul.lo.s32 -6, 2, -3",
    "mul.hi.u32 0xFFFFFFFE, -1, -1",
    "mul.hi.s32 -1, 2, -3",
    "mul.hi.u64 64:2, 64:0x8000000000000000, 64:5",
    "mul.hi.s64 64:-3, 64:0x8000000000000000, 64:5",
    "mul.wide.s32 64:-6, 2, -3",
    "mul.wide.u16 0xFFFE0001, 16:-1, 16:-1",
    "mad.lo.s32 -1, 2, -3, 5",
    "mad.wide.u32 64:0x1FFFFFFFF, -1, 2, 64:1",
    "div.s32 -3, -7, 2",
    "rem.s32 -1, -7, 2",
    "div.u32 0x7FFFFFFC, -7, 2",
    "rem.u64 64:5, 64:-1, 64:10",
    "min.s32 -1, -1, 1",
    "min.u32 1, -1, 1",
    "max.s16 16:1, 16:-1, 16:1",
    "max.u16x2 0x80000005, 0x80000001, 0x7FFF0005",
    "min.u16x2 0x7FFF0001, 0x80000001, 0x7FFF0005",
    "abs.s32 5, -5",
    "neg.s64 64:-5, 64:5",
    "and.b32 0x0F00, 0xFF00, 0x0FF0",
    "or.b16 16:0xFFF0, 16:0xFF00, 16:0x0FF0",
    "xor.b64 64:-2, 64:-1, 64:1",
    "not.b16 16:0xFF00, 16:0xFF",
    "shl.b32 0x80000000, 3, 31",
    "shl.b32 0, 3, 32",
    "shl.b64 64:0x300000000, 64:3, 32",
    "shl.b16 16:0, 16:1, 0x10000",
    "shr.u32 0, -1, 100",
    "shr.s32 -1, -5, 100",
    "shr.s32 -3, -5, 1",
    "shr.u64 64:1, 64:-1, 63",
    "shf.l.wrap.b32 0x23456789, 0x9ABCDEF0, 0x12345678, 36",
    "shf.l.wrap.b32 2, 1, 2, 0",
    "shf.r.clamp.b32 2, 1, 2, 36",
    "shf.r.wrap.b32 0x89ABCDEF, 0x9ABCDEF0, 0x12345678, 4",
    "bfe.u32 0x67, 0x12345678, 4, 8",
    "bfe.s32 -8, 0x12345678, 0, 4",
    "bfe.s32 -8, 0x82345678, 28, 8",
    "bfe.s32 0, -1, 4, 0",
    "bfi.b32 0x12345AB8, 0xFFAB, 0x12345678, 4, 8",
    "bfi.b32 0xB2345678, 0xAB, 0x12345678, 28, 8",
    "bmsk.clamp.b32 0xFFFFFFF0, 4, 40",
    "popc.b64 33, 64:0x1FFFFFFFF",
    "clz.b32 32, 0",
    "clz.b32 3, 0x10000000",
    "brev.b32 0x1E6A2C48, 0x12345678",
    "bfind.u32 -1, 0",
    "bfind.s32 2, -8",
    "bfind.shiftamt.u32 27, 16",
    "prmt.b32 0x77004433, 0x33221100, 0x77665544, 0x7043",
    "prmt.b32 0xFF0080FF, 0x7F80, 0, 0xFFFF8908",
    "cvt.s64.s32 64:-1, -1",
    "cvt.u64.u32 64:0xFFFFFFFF, -1",
    "cvt.u16.u32 16:0x5678, 0x12345678",
    "cvt.s32.s8 -128, 16:0x180",
    "cvt.u32.u8 0x80, 0x180",
    "cvt.sat.u8.s32 0, -5",
    "cvt.sat.s8.s32 -128, -500",
    f"cvt.rn.f32.s32 {f32(-(2.0**24))}, {-(2**24) - 1}",
    f"cvt.rp.f32.u32 {f32(2.0**24 + 2)}, {2**24 + 1}",
    f"cvt.rn.f32.u64 {f32(2.0**63 + 2.0**40)}, 64:{2**63 + 2**39 + 1}",
    f"cvt.rzi.s32.f32 -2, {f32(-2.7)}",
    f"cvt.rni.s32.f32 2, {f32(2.5)}",
    f"cvt.rzi.u32.f32 -1, {INF}",
    f"cvt.rzi.s32.f32 0, {NAN}",
    f"cvt.rmi.f32.f32 {f32(-3)}, {f32(-2.1)}",
    f"cvt.sat.f32.f32 0, {NAN}",
    f"cvt.rn.f16.f32 16:0x7C00, {f32(65520)}",
    f"cvt.rz.f16.f32 16:0x7BFF, {f32(1e9)}",
    f"cvt.rn.satfinite.f16.f32 16:0xFBFF, {f32(-1e9)}",
    f"cvt.rn.f16.f32 16:2, {f32(1.5 * 2**-24)}",
    f"cvt.rn.f16x2.f32 0x3C007FFF, {f32(1)}, 0xFFC00000",
    f"cvt.rn.relu.f16x2.f32 0x00004000, {f32(-1)}, {f32(2)}",
    "cvt.rn.bf16x2.f32 0x3F803F82, 0x3F808000, 0x3F818000",
    "cvt.rn.bf16.f64 16:0x3F81, 64:0x3FF0100000000001",
    f"cvt.f32.f16 {f32(2**-24)}, 16:1",
    f"cvt.f32.bf16 {f32(-2)}, 16:0xC000",
    "cvt.rn.f16x2.e4m3x2 0x5F001800, 16:0x7E01",
    "cvt.rn.f16x2.e4m3x2 0x7FFFBC00, 16:0xFFB8",
    "cvt.rn.f16x2.e2m1x2 0xC6003800, 8:0xF1",
    f"cvt.rn.satfinite.e4m3x2.f32 16:0x7E7F, {INF}, {NAN}",
    f"cvt.rn.satfinite.e4m3x2.f32 16:0x0002, {f32(2**-10)}, {f32(3 * 2**-10)}",
    "cvt.rn.satfinite.e4m3x2.f16x2 16:0x38FE, 0x3C00FC00",
    f"cvt.rn.satfinite.e2m1x2.f32 8:0x6F, {f32(5)}, {f32(-100)}",
    f"cvt.rn.satfinite.e2m1x2.f32 8:0x72, {NAN}, {f32(0.75)}",
    f"add.f32 {NAN}, {INF}, {INF | 2**31}",
    f"add.rp.f32 {f32(1) + 1}, {f32(1)}, {f32(2**-100)}",
    f"add.rz.f32 {f32(1) - 1}, {f32(1)}, {f32(-(2**-100))}",
    f"sub.rm.f32 0x80000000, {f32(1)}, {f32(1)}",
    f"mul.f32 2, 1, {f32(2)}",
    f"mul.ftz.f32 0, 1, {f32(2**30)}",
    f"add.sat.f32 {f32(1)}, {f32(1)}, {f32(1)}",
    f"div.rn.f32 0x3EAAAAAB, {f32(1)}, {f32(3)}",
    f"div.rz.f32 0x3EAAAAAA, {f32(1)}, {f32(3)}",
    f"rcp.rn.f32 {INF}, 0",
    f"sqrt.rn.f32 {f32(3)}, {f32(9)}",
    f"ex2.approx.ftz.f32 {f32(8)}, {f32(3)}",
    f"fma.rn.f32 {f32(2**-46)}, {f32(1) + 1}, {f32(1) + 1}, {f32(-1) + 2}",
    # The product is a tie in float32, and the addend too small for float64 to keep.
    f"fma.rn.f32 {f32(1 + 2**-11) + 1}, {f32(1 + 2**-12)}, {f32(1 + 2**-12)}, {f32(2**-100)}",
    "mul.rn.f32x2 64:0x40C00000C0000000, 64:0x400000003F800000, 64:0x40400000C0000000",
    "mul.f16x2 0x0C008002, 0x02000001, 0x4800C000",
    "mul.rn.bf16x2 0x3F000002, 0x00400001, 0x7E804000",
    "fma.rn.f16x2 0x47000001, 0x40000001, 0x42003C00, 0x3C000000",
    "add.rn.bf16x2 0x40A00000, 0x40007000, 0x4040F000",
    "fma.rn.bf16x2 0x40E08000, 0x40008000, 0x40403F80, 0x3F808000",
    "add.f64 64:0x4000000000000000, 64:0x3FF0000000000000, 64:0x3FF0000000000000",
    f"max.f32 {f32(1)}, {NAN}, {f32(1)}",
    f"max.f32 {f32(1)}, {f32(1)}, {NAN}",
    f"max.NaN.f32 {NAN}, {f32(1)}, 0xFFC00000",
    "max.f32 0, 0x80000000, 0",
    "min.f32 0x80000000, 0, 0x80000000",
    f"max.f32 {f32(3)}, {f32(1)}, {f32(3)}, {f32(2)}",
    f"max.xorsign.abs.f32 {f32(-3)}, {f32(3)}, {f32(-2)}",
    "max.bf16x2 0x40003F80, 0x4000BF80, 0x3F803F80",
    "abs.f16x2 0x3C004000, 0xBC004000",
    "neg.f32 0x80000000, 0",
    f"copysign.f32 {f32(-2)}, {f32(-1)}, {f32(2)}",
]


def evaluate(opcode, result, sources, mode):
    """Give the sources as literals, as values that all lanes share, or as values that each lane loads."""
    lines, names = [".reg .b8 %b<8>;"], []
    for index, (bits, value) in enumerate(sources, start=1):
        name = f"{PREFIXES[bits]}{index}"
        address = "%d8" if mode == "loaded" else "%source"
        lines.append(
            f"mad.wide.u32 %d8, %t, 32, %source; ld.global.u{bits} {name}, [{address}+{8 * index - 8}];"
        )
        names.append(str(value) if mode == "literal" and index > 1 else name)
    lines.append(opcode.format(f"{PREFIXES[result]}7", ", ".join(names)))
    lines.append(f"mad.wide.u32 %d8, %t, 8, %out; st.global.u{result} [%d8], {PREFIXES[result]}7;")
    values = np.array([value % 2**bits for bits, value in sources] + [0] * (4 - len(sources)), np.uint64)
    return set(run("\n".join(lines), np.tile(values, 32), out_words=64).view(np.uint64).tolist())


def operands(text):
    return [(int(bits or 32), int(value, 0)) for bits, value in re.findall(r"(?:(\d+):)?(-?\w+)", text)]


@pytest.mark.parametrize("case", CASES)
def test_result(case):
    opcode, text = case.split(" ", 1)
    (bits, expected), *sources = operands(text)
    for mode in ("literal", "uniform", "loaded"):
        assert evaluate(opcode + " {}, {};", bits, sources, mode) == {expected % 2**bits}, mode


@pytest.mark.parametrize(
    "case",
    [
        "setp.lt.s32 1, -1, 0",
        "setp.lt.u32 0, -1, 0",
        "setp.hs.u16 1, 16:-1, 16:0",
        "setp.ge.s64 0, 64:-1, 64:0",
        f"setp.ne.f32 0, {NAN}, 0",
        f"setp.neu.f32 1, {NAN}, 0",
        f"setp.ltu.f32 1, {NAN}, 0",
        f"setp.lt.f32 0, {NAN}, 0",
        "setp.eq.f32 1, 0x80000000, 0",
        "setp.gt.ftz.f32 0, 1, 0",
        "setp.gt.f16 1, 16:1, 16:0",
        f"testp.finite.f32 0, {INF}",
    ],
)
def test_predicate(case):
    opcode, text = case.split(" ", 1)
    (_, expected), *sources = operands(text)
    for mode in ("uniform", "loaded"):
        assert evaluate(opcode + " %p1, {1}; selp.u32 {0}, 1, 0, %p1;", 32, sources, mode) == {expected}


def test_every_lop3_table():
    body = "mad.wide.u32 %d1, %t, 0, %source; ld.global.v4.u32 {%r1, %r2, %r3, %r4}, [%d1];" + "".join(
        f"lop3.b32 %r5, %r1, %r2, %r3, {table}; st.global.u32 [%out+{4 * table}], %r5;"
        for table in range(256)
    )
    source = np.array([0xF0F0F0F0, 0xCCCCCCCC, 0xAAAAAAAA, 0], np.uint32)
    np.testing.assert_array_equal(run(body, source, out_words=256), np.arange(256) * 0x01010101)


def test_fma_rounds_once():
    generator = np.random.default_rng(0)
    a, b, c = generator.standard_normal((3, 1024)).astype(np.float32)
    c[::2] = -(a * b)[::2]
    body = """
        mad.wide.u32 %d1, %t, 4, %source;
        ld.global.f32 %r1, [%d1]; ld.global.f32 %r2, [%d1+4096]; ld.global.f32 %r3, [%d1+8192];
        fma.rn.f32 %r4, %r1, %r2, %r3; st.global.f32 [%mine], %r4;
    """
    results = run(body, np.array([a, b, c]), threads=1024).view(np.float32)
    for x, y, z, result in zip(a.tolist(), b.tolist(), c.tolist(), results, strict=True):
        error = abs(Fraction(x) * Fraction(y) + Fraction(z) - Fraction(float(result)))
        assert error <= Fraction(float(np.spacing(abs(result)))) / 2


def test_remembered_arithmetic_is_reused_only_for_equal_inputs():
    body = "and.b32 %r1, %t, 95; shr.u32 %r2, %warp, 2; bar.sync 0;" + "mad.lo.u32 %r1, %r1, 3, %r2;" * 8
    t = np.arange(256)
    result = run(body + "st.global.u32 [%mine], %r1;", threads=256)
    np.testing.assert_array_equal(result, (t & 95) * 3**8 + t // 128 * (3**8 - 1) // 2)


def test_mov_packs_and_unpacks_low_parts_first():
    body = """
        mad.lo.u32 %r1, %t, 0x10000, 7; mov.b32 {%h1, %h2}, %r1; mov.b32 %r2, {%h2, %h1};
        mov.b64 %d1, {%t, %r2}; mov.b64 {_, %r3}, %d1; st.global.u32 [%mine], %r3;
    """
    np.testing.assert_array_equal(run(body), 0x70000 + np.arange(32))
