"""`report` keeps each part's output whatever happens to the others, and nothing that names a machine."""

import getpass
import signal
import socket
import sys

import pytest

from nvfp4_gemm.cli import _parser, main, report

# Takes the place of the commands. The first kernel's check ends as the variable ENDING says.
STAND_IN = """
import os, sys, time
print("ran", *sys.argv[1:])
if sys.argv[1:4] == ["check", "--kernel", "blackwell_2cta"]:
    exec(os.environ["ENDING"])
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report.txt"


@pytest.fixture
def run_on_a_b200(monkeypatch, out):
    monkeypatch.setattr(report, "_COMMAND", (sys.executable, "-S", "-u", "-c", STAND_IN))
    monkeypatch.setattr(report, "why_no_gpu", lambda: None)
    monkeypatch.setattr(
        report.cupy.cuda.runtime, "getDeviceProperties", lambda gpu: {"major": 10, "minor": 0}
    )

    def run(ending="", *options):
        monkeypatch.setenv("ENDING", ending)
        return main(["report", "--out", str(out), *options])

    return run


@pytest.mark.parametrize("options", [[], ["--quick"]])
def test_each_kernel_is_checked_and_timed_by_a_valid_command(run_on_a_b200, out, options):
    assert run_on_a_b200("", *options) == 0
    commands = [line.split()[1:] for line in out.read_text().splitlines() if line.startswith("ran ")]
    parsed = [_parser().parse_args(command) for command in commands]
    kernels = ["blackwell_2cta", "blackwell_1cta", "portable"]
    assert [args.kernel for args in parsed if args.command == "check"] == kernels
    benches = [args for args in parsed if args.command == "bench"]
    assert [args.kernel[0] for args in benches if args.kernel] == kernels
    assert parsed[0].command == "info" and any(args.leaderboard for args in benches)


@pytest.mark.parametrize(
    ("ending", "verdict"),
    [
        ("sys.exit(1)", "failed with status 1"),
        ("os.kill(os.getpid(), 9)", "crashed with signal 9"),
        pytest.param("time.sleep(600)", "stopped after 5 s", marks=pytest.mark.slow),
    ],
)
def test_one_part_loses_no_other(run_on_a_b200, out, monkeypatch, ending, verdict):
    monkeypatch.setattr(report, "_PART_SECONDS", 5)
    assert run_on_a_b200(f"sys.stdout.buffer.write(b'half a line \\xff'); {ending}") == 1
    body, _, summary = out.read_text(encoding="utf-8").partition("==== Summary\n")
    assert f"half a line \ufffd\n==== {verdict}\n" in body and "ran bench --moe\n" in body
    assert [line for line in summary.splitlines() if not line.endswith(": ok")] == [
        f"check --kernel blackwell_2cta: {verdict}"
    ]


def test_an_interrupt_keeps_what_has_run(run_on_a_b200, out, request):
    # A shell starts a background job with SIGINT ignored, and Python leaves it so.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    assert run_on_a_b200("os.kill(os.getppid(), 2); time.sleep(600)") == 130
    text = out.read_text()
    assert (
        "ran info\n" in text and "blackwell_2cta: interrupted\n" in text and "bench --moe: not run\n" in text
    )


def test_names_and_paths_are_left_out(run_on_a_b200, out, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node-7.lab.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "user7")
    monkeypatch.setenv("HOME", "/home/Two Words")
    monkeypatch.setenv("NVFP4_GEMM_CUBIN_DIR", "secret/cubins/")
    lines = {
        "user7@node-7.lab.example, node-7:12": "<user>@<host>, <host>:12",
        "cache /home/Two Words/.cache/x (entries: 3)": "cache <path> (entries: 3)",
        'File "/opt/project/cli/check.py", line 3': 'File "<path>/check.py", line 3',
        "prebuilt secret/cubins, --out=/7/b ~/c/d": "prebuilt <path>, --out=<path> <path>",
        "down, 1/2: 3.1 TB/s, ours / floor": "down, 1/2: 3.1 TB/s, ours / floor",
    }
    assert run_on_a_b200(f"print(*{list(lines)}, sep='\\n', file=sys.stderr)") == 0
    assert "\n".join(lines.values()) in out.read_text()


def test_an_earlier_report_is_kept(run_on_a_b200, out, capsys):
    out.write_text("earlier")
    assert run_on_a_b200() == 1
    assert out.read_text() == "earlier" and "cannot be created (File exists)" in capsys.readouterr().err


def test_with_no_gpu_nothing_is_written(monkeypatch, out, capsys):
    monkeypatch.setattr(report, "why_no_gpu", lambda: "it was unplugged")
    assert main(["report", "--out", str(out)]) == 1
    assert not out.exists() and "add --simulate" in capsys.readouterr().err


@pytest.mark.slow
def test_the_real_commands(out, monkeypatch):
    """One case stands for the table, which has tests of its own."""
    parts = report._parts
    monkeypatch.setattr(
        report, "_parts", lambda args: [part.replace("--quick", "--match ragged") for part in parts(args)]
    )
    assert main(["report", "--out", str(out), "--simulate", "sm_80", "--quick"]) == 0
    text = out.read_text()
    assert "NVRTC" in text and "1 passed, 0 failed." in text and "<path>" in text and " /" not in text
