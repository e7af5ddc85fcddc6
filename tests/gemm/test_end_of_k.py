"""A kernel works in larger steps than 16 k. What fills its last step must not reach the sums."""

import numpy as np
import pytest
from gemm.devices import simulator_for
from operands import assert_equal, decoded, filled, nans, product, random_tensor

import nvfp4_gemm as nv
from nvfp4_gemm import formats
from nvfp4_gemm.checking.placement import Placed

NAN_SCALE = 0x7F
ROWS = 8
LONG_K = 1024
# They end in the first, second and third 64 k of a stage, after each possible number of scales.
SHORT_KS = (16, 96, 176, 64)
WIDE = "hopper (wide build)"


def between_nans(rows):
    first, last = (filled(rows, k, scale=NAN_SCALE) for k in (LONG_K, 64))
    return [first, *(random_tensor(rows, k) for k in SHORT_KS), last]


def placed(tensor, device):
    """Only scales on the device may be NaN. So may the blocked layout's padding, and here it is."""
    data, scales = (
        Placed(device, x, "dense").array for x in (tensor.data, ~formats.to_blocked(~tensor.scales))
    )
    return nv.NVFP4Tensor(data, scales, scale_layout="blocked")


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["raw", "prepared"])
@pytest.mark.parametrize(
    ("build", "tokens", "activation_type"),
    [
        (WIDE, 9, "nvfp4"),
        (WIDE, 70, "float16"),
        (WIDE, 136, "nvfp4"),
        ("hopper (medium build)", 40, "nvfp4"),
        ("hopper (narrow build)", 3, "nvfp4"),
        ("hopper (relay build)", 3, "nvfp4"),
        ("hopper (relay build)", 9, "float16"),
        ("portable", 9, "float16"),
        ("blackwell_1cta", 9, "nvfp4"),
        ("blackwell_2cta", 9, "nvfp4"),
        ("blackwell_rtx", 9, "nvfp4"),
    ],
)
def test_nan_from_other_groups_stays_out(build, tokens, activation_type, weights):
    """On one pair of SMs, the first group leaves NaN in every stage. The last leaves it in the scratch."""
    device = nv.Simulator(simulator_for(build).facts.architecture, sm_count=2)
    a, b = between_nans(tokens), between_nans(ROWS)
    activations = [
        placed(x, device) if activation_type == "nvfp4" else decoded(x).astype(np.float16) for x in a
    ]
    experts = [placed(x, device) if weights == "raw" else placed(x, device).prepared() for x in b]

    out = [nans(tokens, ROWS) for _ in a]
    nv.grouped_gemm(activations, experts, out=out, kernel=build, device=device)
    for result, x, w in zip(out, a, b, strict=True):
        assert_equal(result, product(x, w))
