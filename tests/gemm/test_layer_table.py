"""The table of layer cases in the simulator, and that its verdict can fail.

To save time each kernel runs the quick cases in one way each. One that the GPU tests cannot reach on an H100
also runs a third of the others. `nvfp4-gemm check --simulate ARCH --match layer:` runs all.
"""

from dataclasses import replace

import numpy as np
import pytest
from gemm.devices import simulator_for

import nvfp4_gemm as nv
from nvfp4_gemm.checking import MismatchError, checks_of, large_layer_cases, layer_cases, layer_runner
from nvfp4_gemm.checking.layer_case import LayerWay
from nvfp4_gemm.cli import main
from nvfp4_gemm.kernels.dispatch import KERNELS, refusal

H100 = nv.Simulator("sm_90a").facts
CASES = {case.name.removeprefix("layer: "): case for case in layer_cases()}


def runs():
    for share, kernel in enumerate(KERNELS):
        facts = simulator_for(kernel).facts
        extra = list(CASES.values())[share::3] if refusal(kernel, H100, "nvfp4") else []
        cases = [case for case in CASES.values() if case.is_quick or case in extra]
        cases = [case for case in cases if not case.has_special_rows]  # test_fp8.py has those, and its ways
        for turn, case in enumerate(cases, share):
            checks = [each for each in checks_of(case, kernel, facts).items() if "FP8" not in each[0]]
            way, check = checks[-turn % len(checks)]
            marks = [] if case is CASES["no gate, weight on input"] else [pytest.mark.slow]
            yield pytest.param(kernel, check, turn, id=f"{kernel}-{case.name}-{way}", marks=marks)


@pytest.mark.parametrize(("name", "check", "seed"), list(runs()))
def test_case(name, check, seed):
    check(simulator_for(name, seed=seed))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", ["both softcaps", "gelu, no gate"])
def test_the_general_activations(name, kernel):
    device = simulator_for(kernel)
    next(iter(checks_of(CASES[name], kernel, device.facts).values()))(device)


def test_names_are_unique():
    names = [case.name for case in layer_cases() + large_layer_cases()]
    assert len(set(names)) == len(names)


def run_on_portable(case):
    layer_runner.run_layer_case(case, LayerWay("bfloat16", None), "portable", simulator_for("portable"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("limits and biases", {"activation": nv.Activation("silu", alpha=1.702, up_offset=1)}),
        ("no gate, weight on input", {"weight_on_input": False}),
        ("experts held elsewhere", {"first_expert": 1}),
    ],
)
def test_a_layer_that_ignores_a_setting_fails(name, fault, monkeypatch):
    monkeypatch.setattr(layer_runner, "MoE", lambda **arguments: nv.MoE(**arguments | fault))
    with pytest.raises(MismatchError, match=r"portable on simulated sm_80 fails .* wrong elements"):
        run_on_portable(CASES[name])


def test_a_known_value_is_checked_apart_from_the_reference():
    case = CASES["gate and up pair up at I of 32"]
    with pytest.raises(MismatchError, match=r"is 2\.92.* and should be 2\.9375"):
        run_on_portable(replace(case, known=case.known._replace(hidden=2.94)))


def test_a_stray_byte_is_seen(monkeypatch):
    class StrayLayer(nv.MoE):
        def __call__(self, *arguments, out):
            super().__call__(*arguments, out=out)
            self.functional._device.write(out.address - 1, np.zeros(1, np.uint8), None)

    monkeypatch.setattr(layer_runner, "MoE", StrayLayer)
    with pytest.raises(MismatchError, match="1 bytes were written outside"):
        run_on_portable(CASES["H of 16 and I of 16"])


@pytest.mark.slow
def test_the_command_picks_cases_by_name(capsys):
    assert main(["check", "--simulate", "sm_80", "--match", "layer: no tokens"]) == 0
    assert capsys.readouterr().out.endswith("layer: no tokens  portable  ok\n1 passed, 0 failed.\n")
    assert main(["check", "--simulate", "sm_80", "--match", "no such"]) == 1
    assert "--match 'no such' is in the name of no case" in capsys.readouterr().err
