import json
import subprocess
import sys

import pytest
from cli.sample_reports import timed_report

import nvfp4_gemm as nv
from nvfp4_gemm.benchmark.results import Failure
from nvfp4_gemm.cli import bench, main


@pytest.fixture
def stand_in(monkeypatch):
    """Replace the GPU and the measuring. Returns a function that runs the command, and its requests."""
    requests = []

    def run(*arguments, architecture="sm_90a", afterwards=lambda report: None):
        def measure(by_section, device, progress):
            requests.append(by_section)
            progress.report.timings += timed_report().timings
            afterwards(progress.report)

        monkeypatch.setattr(bench, "why_no_gpu", lambda: None)
        monkeypatch.setattr(bench, "cuda_device", lambda: nv.Simulator(architecture))
        monkeypatch.setattr(bench, "_measure", measure)
        return main(["bench", *map(str, arguments)])

    return run, requests


def test_without_a_gpu_it_says_so_and_leaves_files_as_they_were(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(bench, "why_no_gpu", lambda: "it was unplugged")
    (tmp_path / "old.json").write_text("kept")
    for name in ("old.json", "new.json"):
        assert main(["bench", "--json", str(tmp_path / name)]) == 1
    output = capsys.readouterr()
    assert "no GPU to time: it was unplugged" in output.err
    assert output.out == ""
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.json": "kept"}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--shapes E", 2, "invalid choice: 'E'"),
        ("--kernel fast", 2, "invalid choice: 'fast'"),
        ("--activations float32", 2, "invalid choice: 'float32'"),
        ("--rounds 0", 2, "whole number from 1 up"),
        ("--json missing/out.json", 1, "--json missing/out.json cannot be written"),
        ("--json .", 1, "--json . cannot be written"),
        ("--chart missing/out.png", 1, "--chart missing/out.png cannot be written"),
        ("--chart out.txt", 1, "must end in one of .png"),
        ("--chart out.png --json out.png", 1, "Give each its own file"),
        ("--host --chart out.png", 1, "--chart draws the times of --compare"),
        ("--leaderboard --shapes decode", 1, "only the shapes A, B, C, D"),
        ("--leaderboard --raw", 1, "the task's own operands"),
        ("--sweep --models Qwen3-30B/3", 2, "'Qwen3-30B/3' must be one of DeepSeek-R1"),
        ("--sweep --tokens 0", 2, "whole number from 1 up"),
        ("--sweep --shapes A", 1, "--shapes applies only to --compare"),
        ("--models Qwen3-30B", 1, "--models applies only to --sweep"),
        ("--routings --tokens 8", 1, "--tokens applies only to --sweep"),
        ("--computed-scales", 1, "--computed-scales applies only to --moe"),
        ("--moe --computed-scales --activations float16", 1, "only to W4A4"),
        ("--sweep --precision fp8", 1, "--precision applies only to --compare or --moe or --linear"),
        ("--precision fp8 --activations nvfp4", 1, "takes float16 or bfloat16"),
        ("--precision fp8 --kernel portable", 1, "--precision fp8 cannot run"),
        ("--moe --raw", 1, "Omit --raw"),
        ("--quantizer --activations nvfp4", 1, "takes 16-bit inputs"),
        ("--quantizer --kernel hopper", 1, "runs no GEMM"),
    ],
)
def test_bad_arguments_are_refused_up_front(
    arguments, status, message, stand_in, capsys, monkeypatch, tmp_path
):
    run, requests = stand_in
    monkeypatch.chdir(tmp_path)
    assert run(*arguments.split()) == status
    assert message in capsys.readouterr().err
    assert requests == []


def test_chart_is_refused_up_front_without_matplotlib(stand_in, monkeypatch, capsys, tmp_path):
    run, requests = stand_in
    monkeypatch.delitem(sys.modules, "nvfp4_gemm.benchmark.chart", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert run("--chart", tmp_path / "out.png") == 1
    assert "nvfp4-gemm[chart]" in capsys.readouterr().err
    assert requests == []


def test_a_kernel_for_another_gpu_is_refused(stand_in, capsys):
    run, requests = stand_in
    assert run("--kernel", "hopper", architecture="sm_80") == 1
    assert "--kernel hopper cannot run: it needs sm_90a" in capsys.readouterr().err
    assert requests == []


def test_every_combination_of_the_options_is_requested_once(stand_in):
    run, requests = stand_in
    options = "--kernel default hopper --activations nvfp4 float16 nvfp4 --form grouped --form expert"
    assert run(*options.split(), "--shapes", "D", "A", "D", "--raw", "--no-peers") == 0
    ((section, request),) = requests[0].items()
    assert len(request.settings) == len({setting.name for setting in request.settings}) == 8
    assert all(setting.is_raw for setting in request.settings)
    assert [shape.name for shape in request.shapes] == ["D", "A"]
    assert (section, request.with_peers) == ("compare", False)


def test_the_sweep_and_the_layers_have_their_own_activation_types(stand_in):
    run, requests = stand_in
    assert run("--sweep", "--moe", "--models", "GLM-4/4", "--tokens", 64, 1, 64) == 0
    assert list(requests[0]) == ["routings", "scaling", "sweep", "moe"]
    routings, scaling, sweep, moe = requests[0].values()
    names = [f"nvfp4-gemm ({each}, expert)" for each in ("nvfp4", "float16", "bfloat16")]
    assert [setting.name for setting in sweep.settings] == names
    assert routings.settings == scaling.settings == sweep.settings
    assert [setting.activations for setting in moe.settings] == ["float16", "nvfp4"]
    assert (sweep.layers, sweep.token_counts, moe.token_counts) == (["GLM-4/4"], [64, 1], [64, 1])


@pytest.mark.parametrize("part", ["routings", "scaling"])
def test_a_part_of_the_sweep_runs_alone(stand_in, part):
    run, requests = stand_in
    assert run(f"--{part}", "--activations", "bfloat16") == 0
    ((section, request),) = requests[0].items()
    assert (section, [setting.activations for setting in request.settings]) == (part, ["bfloat16"])


def test_fp8_runs_beside_exact_in_the_sections_that_have_it(stand_in):
    run, requests = stand_in
    assert run("--compare", "--moe", "--host", "--precision", "exact", "fp8") == 0
    compare, moe, host = ([setting.name for setting in each.settings] for each in requests[0].values())
    assert compare == ["nvfp4-gemm (bfloat16, grouped)", "nvfp4-gemm (bfloat16, FP8, grouped)"]
    assert moe == ["nvfp4-gemm (bfloat16, expert)", "nvfp4-gemm (bfloat16, FP8, expert)"]
    assert host == ["nvfp4-gemm (nvfp4, grouped)"]
    assert run("--precision", "fp8", architecture="sm_100a") == 1


def test_the_quantizer_takes_bfloat16_and_token_counts(stand_in):
    run, requests = stand_in
    assert run("--quantizer", "--tokens", 64) == 0
    ((section, request),) = requests[0].items()
    assert [setting.activations for setting in request.settings] == ["bfloat16"]
    assert (section, request.token_counts) == ("quantizer", [64])


def test_files_are_written(stand_in, tmp_path):
    run, _ = stand_in
    assert run("--json", tmp_path / "out.json", "--chart", tmp_path / "out.png") == 0
    document = json.loads((tmp_path / "out.json").read_text())
    assert document["hardware"]["architecture"] == "sm_90a"
    assert "NVRTC" in document["versions"]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_results_are_printed_if_the_folder_vanishes(stand_in, tmp_path, capsys):
    run, _ = stand_in
    (folder := tmp_path / "results").mkdir()
    arguments = "--json", folder / "out.json", "--chart", folder / "out.png"
    assert run(*arguments, afterwards=lambda report: folder.rmdir()) == 1
    output = capsys.readouterr()
    assert output.err.count("could not be written") == 2
    assert len(json.JSONDecoder().raw_decode(output.out)[0]["timings"]) == 10


def test_an_interrupted_run_keeps_what_it_measured(stand_in, tmp_path):
    def interrupt(report):
        raise KeyboardInterrupt

    run, _ = stand_in
    assert run("--json", tmp_path / "out.json", afterwards=interrupt) == 130
    document = json.loads((tmp_path / "out.json").read_text())
    assert len(document["timings"]) == 10
    assert "ended early" in document["notes"][-1]


@pytest.mark.parametrize(("is_ours", "status"), [(True, 1), (False, 0)])
def test_only_our_own_failure_fails_the_run(stand_in, is_ours, status):
    run, _ = stand_in
    failure = Failure("someone", "A", is_ours, "it broke", "")
    assert run(afterwards=lambda report: report.failures.append(failure)) == status


@pytest.mark.slow
def test_the_command_line_starts_without_importing_a_peer_or_matplotlib():
    script = (
        "import sys; sys.modules.update(torch=None, humming=None, matplotlib=None);"
        "from nvfp4_gemm.cli import main; sys.exit(main(['bench', '--help']))"
    )
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    assert "--no-peers" in finished.stdout
