"""The table of cases, on every kernel, in the simulator.

To save time a case runs in one or two of its ways, which change from case to case and from kernel to kernel.
`nvfp4-gemm check --simulate ARCH` runs them all.
"""

import itertools

import pytest
from gemm.devices import simulator_for
from operands import edge_case

from nvfp4_gemm import Simulator
from nvfp4_gemm.checking import Case, Way, edge_cases, large_cases, run_case, small_simulator
from nvfp4_gemm.checking.layer_case import LayerCase, LayerWay
from nvfp4_gemm.checking.layer_runner import run_layer_case
from nvfp4_gemm.kernels.dispatch import KERNELS, refusal
from nvfp4_gemm.planning.problem import Form


def ways_to_run(kernel, case, turn):
    """A kernel that the GPU tests cannot reach on an H100 gets more of the time."""
    runs_on_h100 = refusal(kernel, small_simulator("sm_90a").facts, "nvfp4") is None
    if case.name == "ragged groups":
        return case.ways
    if case.telling_way is not None:
        return [case.telling_way]
    has_mixed_shapes = case.in_form(Form.OFFSETS) != case
    ways = [way for way in case.ways if way.form == Form.LISTED or not has_mixed_shapes]
    if case.values == "task":
        return [ways[turn % len(ways)]] if case.is_quick or not runs_on_h100 else []
    first = ways[turn % len(ways)]
    others = [way for way in case.ways if way.form != first.form]
    return [first] if runs_on_h100 or not others else [first, others[turn % len(others)]]


def runs():
    for first_turn, kernel in enumerate(KERNELS):
        facts = simulator_for(kernel).facts
        cases = [case for case in edge_cases(facts) if refusal(kernel, facts, case.activation_type) is None]
        for turn, case in enumerate(cases, first_turn):
            # The cases in bfloat16 reach the builds that the quick ones miss.
            is_quick = (case.is_quick and case.name != "tiles by cost") or case.activation_type == "bfloat16"
            marks = [] if is_quick else [pytest.mark.slow]
            for way in ways_to_run(kernel, case, turn):
                yield pytest.param(kernel, case, way, turn, id=f"{kernel}-{case.name}-{way}", marks=marks)


@pytest.mark.parametrize("name, case, way, seed", list(runs()))
def test_case(name, case, way, seed):
    run_case(case, way, name, simulator_for(name, case, seed))


@pytest.mark.slow
def test_hostile_offsets_that_make_more_tiles_than_the_grid_was_sized_for(kernel, device):
    """With many SMs, planning expects that no worker will take a second tile."""
    full_size = Simulator(device.facts.architecture, waive=["global-race"])
    run_case(edge_case("offsets that rise and fall", device), Way(Form.OFFSETS, False), kernel, full_size)


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture", ["sm_86", "sm_89", "sm_103a", "sm_100f", "sm_110", "sm_120", "sm_121"]
)
def test_other_architectures_have_a_kernel_that_fits(architecture):
    device = small_simulator(architecture)
    kernel = next(kernel for kernel in KERNELS if refusal(kernel, device.facts, "nvfp4") is None)
    run_case(edge_case("one token and one row", device), Way(Form.LISTED, False), kernel, device)


def test_names_are_unique_and_the_same_on_every_device():
    devices = [small_simulator("sm_80").facts, Simulator("sm_100a").facts]
    small, large = ([case.name for case in edge_cases(facts) + large_cases(facts)] for facts in devices)
    assert small == large
    assert len(set(small)) == len(small)


def test_each_kernel_meets_every_form_and_both_states_of_the_weights():
    met = {run.values[::2] for run in runs() if run.values[1].name != "ragged groups"}
    assert met == {
        (kernel, Way(*way)) for kernel in KERNELS for way in itertools.product(Form, (False, True))
    }


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_hoppers_builds_for_16_bit_activations(dtype):
    """The quick cases miss some of them."""
    device = simulator_for("hopper")
    for is_prepared in False, True:
        run_case(
            Case("", (9,), 8, 80, activation_type=dtype), Way(Form.LISTED, is_prepared), "hopper", device
        )
    for tokens in 1, 17:
        run_layer_case(LayerCase("", tokens, 2, 2, 16, 16), LayerWay(dtype, None), "hopper", device)
