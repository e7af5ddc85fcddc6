"""ptx/ and cubin/manifest.json match the sources, and the check that says so notices when they do not."""

import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

tool = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "tools" / "build_cubins.py")))


def test_the_committed_files_are_current(capsys):
    assert tool.main(["--check"]) == 0, capsys.readouterr().err


@pytest.fixture
def variants(sound):
    return [
        replace(sound, architectures=("sm_80", "sm_100a")),
        replace(sound, name="blackwell_small", architectures=("sm_100a",)),
    ]


@pytest.fixture
def root(tmp_path, variants, kernels):
    tool.regenerate(tmp_path, variants, kernels)
    return tmp_path


def test_a_rebuild_reproduces_what_is_tracked(root, variants, kernels):
    def tracked():
        return {path.name: path.read_bytes() for path in (*root.glob("ptx/*"), root / "cubin/manifest.json")}

    first = tracked()
    assert sorted(first) == ["blackwell_small.ptx", "manifest.json"]
    assert b".target sm_100a" in first["blackwell_small.ptx"]
    tool.regenerate(root, variants[::-1], kernels)
    assert tracked() == first


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("header", "has fingerprint"),
        ("header", "blackwell_small.ptx is not what NVRTC"),
        ("edited ptx", "blackwell_small.ptx is not what NVRTC"),
        ("deleted ptx", "blackwell_small.ptx is missing"),
        ("compiler", "has compiler nvcc"),
        ("shared memory", "has dynamic_shared_bytes 0 for sound for sm_80, which is now 64"),
        ("new variant", "lacks another for sm_80"),
        ("no variants", "lists sound for sm_80"),
        ("no variants", "blackwell_small.ptx belongs to no variant"),
    ],
)
def test_staleness_is_found_and_a_rebuild_cures_it(root, variants, kernels, change_header, change, expected):
    assert tool.stale_files(root, variants, kernels) == []
    ptx, manifest = root / "ptx" / "blackwell_small.ptx", root / "cubin" / "manifest.json"
    match change:
        case "header":
            change_header()
        case "edited ptx":
            ptx.write_text(ptx.read_text().replace("div.rn", "div.approx"))
        case "deleted ptx":
            ptx.unlink()
        case "compiler":
            manifest.write_text(manifest.read_text().replace("NVRTC", "nvcc"))
        case "shared memory":
            variants[0] = replace(variants[0], shared_bytes=64)
        case "new variant":
            variants.append(replace(variants[0], name="another"))
        case "no variants":
            variants.clear()
    assert expected in "\n".join(tool.stale_files(root, variants, kernels))
    tool.regenerate(root, variants, kernels)
    assert tool.stale_files(root, variants, kernels) == []
