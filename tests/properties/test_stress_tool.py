"""The checks of the stress run can fail, and a run that is cut short does not pass."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stress import memory, problems, sanitizing
from stress.compiling import builds_for
from stress.processes import recorded_builds
from stress.subjects import Subject
from stress.workload import KINDS, Call, Workload

import nvfp4_gemm as nv
from nvfp4_gemm.checking import MismatchError
from nvfp4_gemm.checking.placement import Placed

SCRIPT = Path(__file__).parents[1] / "stress" / "run"


class Idle(nv.Simulator):
    """Its kernels write nothing."""

    def __init__(self):
        super().__init__("sm_90a", sm_count=6)

    def load(self, variant):
        return variant

    def launch(self, kernel, shape, parameters, stream=None):
        pass


def test_the_sanitizers_checks_reach_every_build_and_look_at_the_results(monkeypatch):
    device = Idle()
    builds = recorded_builds(device)
    checks = sanitizing.checks(device, "racecheck").values()
    for check in checks:
        with pytest.raises(MismatchError):
            check()
    monkeypatch.setattr("nvfp4_gemm.checking.verdict.fault_in", lambda *_: None)
    for check in checks:  # which now go on to any further builds
        with contextlib.suppress(MismatchError):
            check()
    assert builds == {variant.name for variant in builds_for("sm_90a")}


def test_random_problems_and_the_workload_look_at_the_results():
    device = Idle()
    for seed in range(12):
        with pytest.raises(MismatchError):
            problems.check_problem(seed, device)
    workload = Workload(device)
    for kind in KINDS:
        call = workload.call(0, kind)
        with pytest.raises(MismatchError):
            workload.verify(call, call.run())


def test_one_other_bit_than_alone_is_noticed():
    values = np.float32([[1, 2]])
    output = Placed(Idle(), values)
    subject = Subject("it", output, lambda: output.write(values), lambda: output.write(-values * [1, -1]))
    for step, is_same in ((subject.poison, False), (subject.call, True), (subject.replay, False)):
        step()
        with contextlib.nullcontext() if is_same else pytest.raises(MismatchError, match="other bytes"):
            subject.compare()


def workload_of(run):
    class Replacement:
        def __init__(self, device):
            pass

        def call(self, *arguments, **keywords):
            return Call("it", run, 0)

        def verify(self, call, result):
            pass

    return Replacement


@pytest.mark.parametrize("leak", [None, "python_objects", "pool_bytes_in_use", "device_bytes"])
def test_growth_sees_a_leak(leak, monkeypatch, tmp_path):
    kept = []

    def device_usage(device):
        return 512 * len(kept) * (leak == "pool_bytes_in_use"), 512 * len(kept) * (leak == "device_bytes")

    def run():
        kept.append(object() if leak == "python_objects" else None)

    monkeypatch.setattr(memory, "Workload", workload_of(run))
    monkeypatch.setattr(memory, "_device_usage", device_usage)
    monkeypatch.setattr(memory, "_RELEASE_SECONDS", 0)
    outcome = pytest.raises(MismatchError, match=f"^{leak} grew") if leak else contextlib.nullcontext()
    with open(tmp_path / "lock", "w") as lock, outcome:
        memory.check_growth(Idle(), 0, memory.CALLS // 2, lock.fileno())


def test_a_failed_allocation_that_is_swallowed(monkeypatch):
    device = Idle()

    def run():
        with contextlib.suppress(MemoryError):
            device.allocate(1)

    monkeypatch.setattr(memory, "Workload", workload_of(run))
    with pytest.raises(MismatchError, match="raised no MemoryError"):
        memory.check_each_allocation(device, 0)


@pytest.mark.parametrize(
    ("text", "status", "total", "missing", "verdict"),
    [
        ("========= ERROR SUMMARY: 0 errors", 0, 1, 0, "ok"),
        ("========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", 0, 1, 0, "ok"),
        ("========= Invalid __global__ read of size 4 bytes", 0, 1, 0, "FAILED"),
        ("========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)", 0, 1, 0, "FAILED"),
        ("Segmentation fault", -11, 1, 0, "FAILED"),
        ("", 0, 1, 1, "FAILED"),
        ("", 0, 2, 0, "INCOMPLETE"),
    ],
)
def test_a_sanitizers_verdict(text, status, total, missing, verdict, monkeypatch, capsys):
    """Of `total` processes, only the first gets to the end of its checks."""
    monkeypatch.setattr(sanitizing, "checks", lambda device, tool: {"a check": list})
    monkeypatch.setattr(sanitizing, "recorded_builds", lambda device: ["one", "two"][missing:])
    sanitizing.run_share("memcheck", 0, 1, "sm_80")
    outputs = [capsys.readouterr().out + text, "a check"][:total]
    processes = [subprocess.CompletedProcess([], status, output) for output in outputs]
    with contextlib.nullcontext() if verdict == "ok" else pytest.raises(MismatchError):
        sanitizing.require_clean(processes, {"one", "two"})


def test_the_reports_of_all_processes_are_shown():
    reports = [f"========= Race reported in {kernel}" for kernel in ("one", "two")]
    processes = [subprocess.CompletedProcess([], 1, report) for report in reports]
    with pytest.raises(MismatchError, match=r"(?s)reported in one.*reported in two"):
        sanitizing.require_clean(processes, set())


def stress_run(*arguments):
    command = ["bash", SCRIPT, "--simulate", "sm_100a", "--seed", "15", "--problems", "3", *arguments]
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_whole_run_in_the_simulator():
    finished = stress_run("--timeout=900")
    assert finished.returncode == 0, finished.stdout
    passed = dict(re.findall(r"^(\w+): (\d+) passed", finished.stdout, re.MULTILINE))
    ones = "every_build_loads", "empty_cache", "threads", "held_sms", "out_of_memory", "sanitizer"
    assert passed == dict.fromkeys(ones, "1") | {"problem": "3"}


@pytest.mark.slow
def test_a_run_that_has_no_time_says_so():
    finished = stress_run("--timeout=0.1")
    assert finished.returncode == 1
    assert re.search(r"^FAILED after .* threads .* sanitizer$", finished.stdout, re.MULTILINE)
