"""`wgmma`, `mma.sync`, `ldmatrix` and `stmatrix`, against fragment layouts written out element by element."""

import ml_dtypes
import numpy as np
import pytest
from simulator.harness import SEEDS, failed_checks, mutated, run

from nvfp4_gemm.simulator import Simulator

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
SUMS = "{%r20, %r21, %r22, %r23, %r24, %r25, %r26, %r27}"
PROXY_FENCE = "fence.proxy.async.shared::cta;"
WAIT = "wgmma.wait_group.sync.aligned 0;"
COMMIT = "wgmma.commit_group.sync.aligned;"


def small_integers(type_name, *shape):
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(TYPES[type_name])


def a_fragments(a):
    """Each thread's eight elements of a matrix of 16 k, which has 16 rows for each warp."""
    places = [
        (t // 32 * 16 + t % 32 // 4 + 8 * (i // 2 % 2), 2 * (t % 4) + i % 2 + 8 * (i // 4))
        for t in range(2 * len(a))
        for i in range(8)
    ]
    return np.array([a[place] for place in places], a.dtype)


def from_accumulators(words, rows, columns):
    matrix = np.full((rows, columns), np.nan)
    for t, registers in enumerate(words.view(np.float32).reshape(2 * rows, -1)):
        for i, value in enumerate(registers):
            matrix[t // 32 * 16 + t % 32 // 4 + 8 * (i // 2 % 2), i // 4 * 8 + 2 * (t % 4) + i % 2] = value
    return matrix


def wgmma_kernel(type_name="f16"):
    """64 x 16 x 32. B's rows are 128 bytes apart, and each thread swizzles 16 bytes of them by hand."""
    mma = f"wgmma.mma_async.sync.aligned.m64n16k16.f32.{type_name}.{type_name} {SUMS}"
    return f"""
        mad.wide.u32 %d1, %t, 16, %source;
        ld.global.v4.u32 {{%r1, %r2, %r3, %r4}}, [%d1];
        ld.global.v4.u32 {{%r5, %r6, %r7, %r8}}, [%d1+2048];
        ld.global.v4.u32 {{%r9, %r10, %r11, %r12}}, [%d1+4096];
        bfe.u32 %r13, %t, 3, 3; xor.b32 %r13, %r13, %t; mad.lo.u32 %r13, %r13, 16, %s;
        st.shared.v4.u32 [%r13], {{%r9, %r10, %r11, %r12}};
        {PROXY_FENCE}
        bar.sync 0;
        bfe.u32 %r14, %s, 4, 14; mov.b64 %d2, {{%r14, 0x40000040}}; add.u64 %d3, %d2, 2;
        setp.eq.u32 %p1, %t, %t; not.pred %p2, %p1;
        wgmma.fence.sync.aligned;
        {mma}, {{%r1, %r2, %r3, %r4}}, %d2, %p2, 1, 1, 0;
        // between
        {mma}, {{%r5, %r6, %r7, %r8}}, %d3, %p1, 1, 1, 0;
        {COMMIT}
        {WAIT}
        st.shared.u32 [%r13], %t;
        mad.wide.u32 %d4, %t, 32, %out;
        st.global.v4.u32 [%d4], {{%r20, %r21, %r22, %r23}};
        st.global.v4.u32 [%d4+16], {{%r24, %r25, %r26, %r27}};
    """


def run_wgmma(device, body, type_name="f16"):
    a, b = small_integers(type_name, 64, 32), small_integers(type_name, 16, 64)
    source = np.concatenate([a_fragments(a[:, :16]), a_fragments(a[:, 16:]), b.ravel()])
    result = from_accumulators(run(body, source, device=device, threads=128, out_words=1024), 64, 16)
    np.testing.assert_array_equal(result, a.astype(float) @ b[:, :32].astype(float).T)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("type_name", TYPES)
def test_wgmma(type_name, seed):
    device = Simulator("sm_90a", seed=seed)
    run_wgmma(device, wgmma_kernel(type_name), type_name)
    assert (device.launches[0].total("mmas"), device.launches[0].total("mma_volume")) == (2, 64 * 16 * 32)


def test_wgmma_takes_a_from_shared_memory():
    fragments = ("{%r1, %r2, %r3, %r4}, %d2, %p2, 1, 1, 0", "{%r5, %r6, %r7, %r8}, %d3, %p1, 1, 1, 0")
    # With no offset between groups of rows, A is B's first eight rows over and over.
    body = mutated(
        wgmma_kernel(), "add.u64 %d3, %d2, 2;", "add.u64 %d3, %d2, 2; xor.b64 %d5, %d2, 0x4000000000;"
    )
    body = mutated(
        mutated(body, fragments[0], "%d5, %d2, %p2, -1, 1, 0, 0"), fragments[1], "%d5, %d3, %p1, 1, 1, 0, 0"
    )
    b = small_integers("f16", 16, 64)
    words = run(body, np.tile(b.ravel(), 3), device=Simulator("sm_90a"), threads=128, out_words=1024)
    a, b = np.tile(b[:8, :16], (8, 1)).astype(float), b.astype(float)
    np.testing.assert_array_equal(from_accumulators(words, 64, 16), a @ (b[:, 16:32] - b[:, :16]).T)


WGMMA_FAULTS = {
    "no proxy fence": (PROXY_FENCE, "", "proxy-fence"),
    "no barrier": ("bar.sync 0;", "", "shared-race"),
    "no wgmma fence": ("wgmma.fence.sync.aligned;", "", "wgmma-fence"),
    "a fragment made after the fence": ("// between", "add.u32 %r5, %r5, 0;", "wgmma-fence"),
    "no wait": (WAIT, "", "wgmma-registers"),
    "a wait that leaves the group running": (WAIT, WAIT.replace("0", "1"), "wgmma-registers"),
    "no commit": (COMMIT, "", "wgmma-registers"),
    "a fragment overwritten": (COMMIT, COMMIT + "add.u32 %r1, %t, 1;", "wgmma-registers"),
    "a sum read through a copy": (
        COMMIT,
        COMMIT + "mov.b32 %r30, %r20; not.b32 %r31, %r30;",
        "wgmma-registers",
    ),
    "B overwritten": (COMMIT, COMMIT + "st.shared.u32 [%r13], %t;", "shared-race"),
    "descriptors that differ by warp": (
        "add.u64 %d3, %d2, 2;",
        "mad.wide.u32 %d3, %warp, 2, %d2;",
        "divergence",
    ),
    "a warp that stays out": ("bar.sync 0;", "bar.sync 0; @%warp0 ret;", "deadlock"),
    "a reserved descriptor bit": ("0x40000040", "0x40004040", "invalid-operand"),
}


@pytest.mark.parametrize("fault", WGMMA_FAULTS)
def test_wgmma_fault_is_reported(fault):
    old, new, check = WGMMA_FAULTS[fault]
    body = mutated(wgmma_kernel(), old, new)
    assert failed_checks(lambda device: run_wgmma(device, body), "sm_90a") == {check}


def fp8_wgmma_kernel():
    """64 x 16 x 64. The bytes move as in the 16-bit kernel."""
    return wgmma_kernel("e4m3").replace("k16", "k32").replace(", 1, 1, 0;", ", 1, 1;")


def run_fp8_wgmma(device, a, b, body=None):
    """`a` is [64, 64] and `b` is [16, 128], of which the first 64 k are used."""
    a, b = a.astype(ml_dtypes.float8_e4m3fn), b.astype(ml_dtypes.float8_e4m3fn)
    fragments = [
        a[t // 32 * 16 + t % 32 // 4 + 8 * (i // 4 % 2), k + 4 * (t % 4) + i % 4 + 16 * (i // 8)]
        for k in (0, 32)
        for t in range(128)
        for i in range(16)
    ]
    source = np.concatenate([np.array(fragments, a.dtype), b.ravel()]).view(np.uint8)
    words = run(body or fp8_wgmma_kernel(), source, device=device, threads=128, out_words=1024)
    return from_accumulators(words, 64, 16)


def test_fp8_wgmma():
    a, b = small_integers("f16", 64, 64).astype(float), small_integers("f16", 16, 128).astype(float)
    a[5, 40] = b[3, 7] = np.nan
    device = Simulator("sm_90a")
    np.testing.assert_array_equal(run_fp8_wgmma(device, a, b), a @ b[:, :64].T)
    assert (device.launches[0].total("mmas"), device.launches[0].total("mma_volume")) == (2, 64 * 16 * 64)


# The factors at some k, and their sum. The second MMA starts at k = 32.
SHORT_SUMS = {
    "13 bits below the largest stay": ({0: (128, 64), 1: (1, 1)}, 8193),
    "each product is cut by itself": ({0: (128, 64), 1: (1, 0.75), 31: (1, 0.75)}, 8192),
    "toward zero": ({0: (128, 64), 1: (-1, 1.75)}, 8191),
    "products that cancel still align": ({0: (128, 64), 1: (-128, 64), 2: (1, 1.5)}, 1),
    "a product is not normalized": ({0: (192, 96), 1: (-192, 96), 2: (1, 1)}, 1),
    "a subnormal has the lowest exponent": ({0: (2**-9, 256), 1: (2**-6, 2**-6)}, 0.5),
    "a zero has none": ({0: (0, 448), 1: (2**-9, 2**-9)}, 2**-18),
    "the sum is cut after a carry": ({0: (128, 64), 1: (128, 64), 2: (1, 1)}, 16384),
    "the accumulator cuts products": ({0: (128, 64), 32: (1, 1.5)}, 8193),
    "products cut the accumulator": ({0: (1, 1.5), 32: (128, 64), 33: (-128, 64)}, 1),
}


@pytest.mark.parametrize("name", SHORT_SUMS)
def test_fp8_wgmma_keeps_short_sums(name):
    factors, expected = SHORT_SUMS[name]
    a, b = np.zeros((64, 64)), np.zeros((16, 128))
    for k, (left, right) in factors.items():
        a[:, k], b[:, k] = left, right
    np.testing.assert_array_equal(run_fp8_wgmma(Simulator("sm_90a"), a, b), np.full((64, 16), expected))


@pytest.mark.parametrize(("old", "new"), [(", 1, 1;", ", 1, 1, 0;"), ("k32", "k16"), ("e4m3 ", "e5m2 ")])
def test_fp8_wgmma_in_another_form_is_unsupported(old, new):
    body, a, b = fp8_wgmma_kernel().replace(old, new), np.ones((64, 64)), np.ones((16, 128))
    assert failed_checks(lambda device: run_fp8_wgmma(device, a, b, body), "sm_90a") == {"unsupported"}


def mma_kernel(type_name="f16"):
    """16 x 8 x 16, twice, from row-major A and B that `cp.async` brings in."""
    mma = f"mma.sync.aligned.m16n8k16.row.col.f32.{type_name}.{type_name}.f32 {{%r20, %r21, %r22, %r23}}"
    return f"""
        mad.wide.u32 %d1, %t, 16, %source; mad.lo.u32 %r1, %t, 16, %s;
        cp.async.cg.shared.global [%r1], [%d1], 16;
        cp.async.commit_group;
        setp.lt.u32 %p1, %t, 16; selp.u32 %r2, 16, 0, %p1;
        cp.async.cg.shared.global [%r1+512], [%d1+512], 16, %r2;
        cp.async.commit_group;
        cp.async.wait_group 1; bar.warp.sync -1;
        and.b32 %r3, %t, 15; shr.u32 %r4, %t, 4; mad.lo.u32 %r3, %r3, 2, %r4; mad.lo.u32 %r3, %r3, 16, %s;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r10, %r11, %r12, %r13}}, [%r3];
        cp.async.wait_group 0; bar.warp.sync -1;
        ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {{%r14, %r15}}, [%r1+512];
        mov.b32 %r16, 0;
        {mma}, {{%r10, %r11, %r12, %r13}}, {{%r14, %r15}}, {{%r16, %r16, %r16, %r16}};
        {mma}, {{%r10, %r11, %r12, %r13}}, {{%r14, %r15}}, {{%r20, %r21, %r22, %r23}};
        mad.wide.u32 %d2, %t, 16, %out; st.global.v4.u32 [%d2], {{%r20, %r21, %r22, %r23}};
    """


def run_mma(device, body, type_name="f16"):
    a, b = small_integers(type_name, 16, 16), small_integers(type_name, 16, 8)
    words = run(body, np.concatenate([a.ravel(), b.ravel()]), device=device, out_words=128)
    np.testing.assert_array_equal(from_accumulators(words, 16, 8), 2 * a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("type_name", TYPES)
def test_mma_sync(type_name):
    run_mma(Simulator("sm_80"), mma_kernel(type_name), type_name)


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ("wait_group 1", "wait_group 2", "shared-race"),
        ("wait_group 0", "wait_group 1", "shared-race"),
        ("16, %r2;", "16;", "out-of-bounds"),
        ("mov.b32 %r16, 0;", "mov.b32 %r16, 0; @%first ret;", "divergence"),
    ],
)
def test_mma_sync_fault_is_reported(old, new, check):
    body = mutated(mma_kernel(), old, new)
    assert failed_checks(lambda device: run_mma(device, body), "sm_80") == {check}


@pytest.mark.parametrize("transposes", [False, True])
def test_stmatrix(transposes):
    body = f"""
        mad.wide.u32 %d1, %t, 16, %source; ld.global.v4.u32 {{%r1, %r2, %r3, %r4}}, [%d1];
        mad.lo.u32 %r5, %t, 16, %s;
        stmatrix.sync.aligned.m8n8.x4{".trans" * transposes}.shared.b16 [%r5], {{%r1, %r2, %r3, %r4}};
        ld.shared.v4.u32 {{%r1, %r2, %r3, %r4}}, [%r5];
        mad.wide.u32 %d2, %t, 16, %out; st.global.v4.u32 [%d2], {{%r1, %r2, %r3, %r4}};
    """
    matrix = np.arange(256, dtype=np.uint16).reshape(16, 16)
    stored = run(body, a_fragments(matrix), out_words=128).view(np.uint16).reshape(4, 8, 8)
    quarters = [matrix[:8, :8], matrix[8:, :8], matrix[:8, 8:], matrix[8:, 8:]]
    np.testing.assert_array_equal(stored, [quarter.T if transposes else quarter for quarter in quarters])
