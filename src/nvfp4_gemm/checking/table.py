"""The cases. Their names are the same on every device, but those about sharing out tiles grow with it."""

from dataclasses import replace
from typing import get_args

from nvfp4_gemm.checking.case import Case, Way
from nvfp4_gemm.checking.models import MODELS, RANKS
from nvfp4_gemm.checking.placement import Layout
from nvfp4_gemm.leaderboard.inputs import BENCHMARK_SHAPES, TEST_SHAPES
from nvfp4_gemm.planning.problem import ATOM_ROWS, FLOAT_TYPES, Form
from nvfp4_gemm.runtime.device import DeviceFacts

_HALF_TYPES = ("float16", "bfloat16")
_INT_MAX, _INT_MIN = 2**31 - 1, -(2**31)

# Both CTAs of a pair, two blocks of k and a tail, a token width that needs padding, and both kinds of store.
PROOF = Case(
    "ragged groups", (70, 0, 9), (264, 16, 37), (336, 64, 80), factors="device", bias_type="float32", runs=2
)

# On a whole GPU that one leaves tiles narrow and rings unwrapped. The first two of these take too long to
# simulate, and the others reach the Blackwell builds for longer lists.
GPU_PROOFS = (
    Case("several wide tiles on each SM", (321, 250, 240, 70), 9728, (80, 64, 64, 64)),
    Case("a K longer than any ring", (40,), 264, 3088),
    Case("eight groups", tuple(range(1, 9)), 8, 64),
    Case("nine groups", tuple(range(1, 10)), 8, 64),
)

# The others' values are E4M3 already. These round, and each comes out by itself.
FP8_PROOF = Case(
    "special rows", (19, 3), 144, 144, "every activation", out_type="float32", has_special_rows=True
)


def edge_cases(facts: DeviceFacts) -> list[Case]:
    """Return the cases that are small enough to simulate, if the device has few SMs and little L2."""
    return [
        replace(PROOF, is_quick=True),
        *_task_tests(),
        *_shapes(facts),
        *_values(),
        *_epilogues(),
        *_layouts(),
        *_hostile_sizes(),
        *_sharing(facts),
        # Enough stages of one k-tile for a ring to wrap.
        Case("many groups of one slab", (5,) * 6 * facts.sm_count, 8, 32, telling_way=Way(Form.LISTED, True)),
    ]


def large_cases(facts: DeviceFacts) -> list[Case]:
    """Return the cases that take a GPU."""
    long_sums = Case("", (150, 33), 520, 7168, "full range", out_type="float32")
    wide_cuts = Case("", (250, 131, 200), ATOM_ROWS * facts.sm_count * 3 // 4 + 40, 1296, runs=2)
    return [
        *(Case(f"benchmark {name}", *shapes, "task") for name, shapes in BENCHMARK_SHAPES.items()),
        Case("2,100 groups, none empty", tuple(1 + i % 11 for i in range(2100)), 24, 48, factors="device"),
        Case("65,536 tokens over 128 experts", (300, 724) * 64, 136, 144, runs=2),
        *(
            replace(case, name=f"{name}, {dtype}", activation_type=dtype)
            for name, case in (("long sums", long_sums), ("wide tiles cut", wide_cuts))
            for dtype in ("nvfp4", *_HALF_TYPES)
        ),
        *model_layers(),
    ]


def fp8_cases(facts: DeviceFacts) -> list[Case]:
    """Return the edge cases again in FP8, and its own. They are as small."""
    every_activation = Case("", (255,), 144, 144, "every activation", out_type="float32")
    scaled = replace(FP8_PROOF, n=24, k=336, values="full range", factors="device", bias_type="float32")
    cases = [case for case in edge_cases(facts) if case not in _values() and case.values != "task"]
    cases += [
        Case("every weight", (144,), 127, 144, "every weight", out_type="float32"),
        Case("NaN scales", (9, 20), 40, 80, has_nan_scales=True),
        *(
            replace(case, name=f"{name}, {dtype}", activation_type=dtype)
            for name, case in (
                ("every activation", every_activation),
                ("special rows", replace(FP8_PROOF, is_quick=True)),
                ("special rows, scaled", scaled),
                # One warp rounds a short row, and several a long one.
                ("long special rows", replace(FP8_PROOF, m=(19,), n=8, k=2064)),
                ("special rows past the registers", replace(FP8_PROOF, m=(19,), n=8, k=8336)),
            )
            for dtype in _HALF_TYPES
        ),
        *(
            replace(scaled, name=f"full range, scaled to {dtype}", out_type=dtype, has_special_rows=False)
            for dtype in FLOAT_TYPES
        ),
    ]
    return _in_fp8(cases)


def large_fp8_cases(facts: DeviceFacts) -> list[Case]:
    cases = [case for case in large_cases(facts) if not case.name.endswith("nvfp4")]
    return _in_fp8([case for case in cases if case not in model_layers()] + model_layers()[::5])


def _in_fp8(cases: list[Case]) -> list[Case]:
    """Those that had NVFP4 activations take the 16-bit types in turn."""
    return [
        replace(
            case,
            name=f"fp8: {case.name}",
            precision="fp8",
            activation_type=_HALF_TYPES[turn % 2]
            if case.activation_type == "nvfp4"
            else case.activation_type,
        )
        for turn, case in enumerate(cases)
    ]


def _task_tests() -> list[Case]:
    return [
        Case(f"task test {number}", *shapes, "task", out_layout="dense", is_quick=number == 1)
        for number, shapes in enumerate(TEST_SHAPES, 1)
    ]


def _shapes(facts: DeviceFacts) -> list[Case]:
    # A scheduler narrows its tiles while SMs are idle, so wide ones need enough rows to fill the device.
    filling_rows = 2 * ATOM_ROWS * (facts.sm_count // 24) + 24
    sparse = tuple(1 + i % 5 if i % 257 == 1 else 0 for i in range(1030))
    listed, routed, masked = (Way(form, is_prepared=False) for form in Form)
    slots = Case("", (1,) * 8, 24, 128, spare_rows=63, telling_way=masked)
    return [
        Case("every token width", tuple(range(8, 257, 8)), filling_rows, 144),
        Case("one token and one row", (1, 1), 1, 16, is_quick=True),
        Case("odd M and N", (3, 2, 37), (7, 129, 131), 64, out_layout="dense"),
        Case("M around tile edges", (31, 33, 127, 129, 255, 257), 8, 32),
        Case("N around tile edges", (9,) * 6, (63, 65, 127, 136, 255, 257), 32),
        Case("K of zero", (5, 40), 24, 0),
        Case("K of zero, with bias", (5, 40), 24, 0, factors="device", bias_type="float32"),
        Case("K of zero beside others", (5, 9, 3), 24, (0, 272, 0), bias_type="float16"),
        Case("every tail of K", (3,) * 17, 8, tuple(range(16, 273, 16))),
        Case("K of 288", (9, 2), 136, 288, scale_layout="rows"),
        Case("K of 464", (9, 2), 24, 464, input_layout="padded", is_quick=True),
        Case("K past every ring of stages", (9,), 24, 2352),
        *(
            Case(f"tails of K, {dtype}", (3, 9, 5, 4), 24, (16, 96, 192, 304), activation_type=dtype)
            for dtype in _HALF_TYPES
        ),
        Case("no groups", (), 24, 32),
        Case("no tokens", (0, 0, 0), 24, 32, spare_rows=0),
        Case("only empty groups", (0, 0, 0), 24, 32),
        Case("no weight rows", (3, 4, 5), (0, 8, 0), 32),
        Case("empty groups between others", (0, 5, 0, 0, 129, 0), 24, 48, is_quick=True),
        Case("more groups than the parameters hold", (1, 2, 3) * 24, 8, 16, telling_way=listed),
        Case("1,030 groups, most empty", sparse, 8, 16, factors="host", telling_way=routed),
        Case("1,024 groups, most empty", sparse[6:], 8, 16, telling_way=Way(Form.OFFSETS, True)),
        replace(slots, name="one token in 64 slots"),
        replace(slots, name="one token in 64 slots, bfloat16", k=80, activation_type="bfloat16"),
    ]


def _values() -> list[Case]:
    every_weight = Case("", (64,), 127, 64, "every weight", out_type="float32")
    every_activation = Case("", (127,), 64, 64, "every activation", out_type="float32")
    full_range = Case("", (19, 40), 72, 336, "full range", out_type="float32")
    scaled = replace(full_range, factors="device", bias_type="float32")
    return [
        *(
            replace(case, name=f"{case.values}, {dtype}", activation_type=dtype, is_quick=case is full_range)
            for case in (every_weight, every_activation, full_range)
            for dtype in ("nvfp4", *_HALF_TYPES)
        ),
        *(replace(scaled, name=f"full range, scaled to {dtype}", out_type=dtype) for dtype in FLOAT_TYPES),
        Case("NaN scales", (9, 20), 40, 80, has_nan_scales=True),
        Case("NaN scales, bfloat16", (9,), 40, 80, activation_type="bfloat16", has_nan_scales=True),
    ]


def _epilogues() -> list[Case]:
    base = Case("", (11, 0, 35), 136, 48)
    shared = replace(base, shares_factors=True)
    return [
        replace(base, name="host factors", factors="host", bias_type="float16", out_type="bfloat16"),
        replace(base, name="device factors", factors="device", bias_type="bfloat16", out_type="float32"),
        replace(shared, name="one host factor for all", factors="host", bias_type="float32"),
        replace(shared, name="one device factor for all", factors="device", bias_type="float16"),
        replace(base, name="factors, float16", activation_type="float16", factors="device"),
        replace(
            base, name="factors, bfloat16", activation_type="bfloat16", factors="host", out_type="bfloat16"
        ),
    ]


def _layouts() -> list[Case]:
    """Every array of the call has the layout: scales, factors, bias, offsets and counts too."""
    cases = []
    out_types = list(FLOAT_TYPES)
    for index, layout in enumerate(get_args(Layout)):
        base = Case("", (5, 10), 24, 96, input_layout=layout, out_layout=layout, factors="device")
        cases += [
            replace(
                base,
                name=f"{layout} arrays",
                scale_layout="rows",
                bias_type="float32",
                is_quick=layout == "misaligned",
            ),
            replace(
                base,
                name=f"{layout} arrays, 16-bit",
                activation_type=_HALF_TYPES[index % 2],
                bias_type="float16",
                out_type=out_types[index % 3],
            ),
        ]
        if layout in ("misaligned", "reversed"):
            cases.append(replace(base, name=f"{layout} blocked scales", out_type="float32"))
    return cases


def _hostile_sizes() -> list[Case]:
    clamped = Case(
        "",
        (20, 30, 0, 0),
        24,
        48,
        spare_rows=0,
        offsets=(-5, 20, _INT_MAX, 7, _INT_MIN),
        counts=(20, _INT_MAX, -1, _INT_MIN),
    )
    # Every other expert claims all the rows, which makes more tiles than any honest offsets could.
    zigzag = Case("", (160,) + (0,) * 4, 8, 528, spare_rows=0, offsets=(0, 160) * 3, experts_collide=True)
    return [
        replace(clamped, name="sizes out of range", is_quick=True),
        replace(clamped, name="sizes out of range, float16", activation_type="float16"),
        replace(zigzag, name="offsets that rise and fall"),
    ]


def _sharing(facts: DeviceFacts) -> list[Case]:
    """One case for each way in kernels/scheduler.cuh. A kernel that lacks one uses a simpler way."""
    one_wave = ATOM_ROWS * facts.sm_count
    groups, k = 4 * facts.sm_count, 272
    # Activations that fill half of L2 as 16-bit values.
    tokens = facts.l2_bytes // (4 * groups * k) + 1
    return [
        Case("tiles in turn", (20,), one_wave, 80, runs=2),
        Case("tiles by cost", (40, 9, 20), one_wave - 8, (256, 1024, 784), runs=2, is_quick=True),
        Case("K of zero in the first of many tiles", (5, 9), (8, one_wave), (0, 16)),
        Case("tiles on demand", tuple(tokens + i % 8 for i in range(groups)), 8, k, runs=2),
    ]


def model_layers() -> list[Case]:
    """Both GEMMs of each model's experts, whole and split over 2, 4 and 8 GPUs."""
    cases: dict[tuple[int, int], Case] = {}
    for model in MODELS.values():
        for ranks in RANKS:
            for layer, (n, k) in model.gemms(ranks).items():
                name = f"{model.name} {layer}, 1/{ranks}"
                cases.setdefault((n, k), Case(name, (3, 41), n, k, scale_layout="rows"))
    return list(cases.values())
