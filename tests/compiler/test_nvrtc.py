import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest

from nvfp4_gemm.compiler import CompileError, compile_variant, nvrtc, nvrtc_version
from nvfp4_gemm.compiler.architectures import ARCHITECTURES
from nvfp4_gemm.compiler.binary import parse_resources
from nvfp4_gemm.compiler.variant import Variant


def run_python(script, **environment):
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def library_of(wheel, name):
    return Path(next(file for file in metadata.files(wheel) if file.name == name).locate())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_gives_ptx_a_cubin_and_a_report(sound, kernels, architecture):
    binary = compile_variant(sound, architecture, kernels=kernels)
    assert f".target {ARCHITECTURES[architecture].target}\n" in binary.ptx
    assert "\0" not in binary.ptx + binary.log
    assert binary.cubin.startswith(b"\x7fELF")
    assert f"Used {binary.resources.registers} registers" in binary.log
    assert binary.resources.static_shared_bytes == 4 * 32
    assert binary.resources.faults == ()


def test_division_is_correctly_rounded_and_keeps_subnormals(sound, kernels):
    assert "div.rn.f32" in compile_variant(sound, "sm_90a", kernels=kernels).ptx


def test_ptx_does_not_depend_on_where_the_sources_are(sound, kernels, tmp_path):
    # assert() puts the source's name into the PTX.
    (kernels / sound.source).write_text('extern "C" __global__ void kernel(int n) { assert(n); }')
    moved = shutil.copytree(kernels, tmp_path / "elsewhere")
    first, second = (compile_variant(sound, "sm_90a", kernels=folder).ptx for folder in (kernels, moved))
    assert "__assertfail" in first
    assert first == second


@pytest.mark.parametrize("source", ["wgmma.cu", "setmaxnreg.cu"])
def test_a_lost_pipeline_is_reported(kernels, source):
    resources = compile_variant(Variant("slow", source, "kernel"), "sm_90a", kernels=kernels).resources
    assert resources.performance_losses
    assert "C75" in resources.faults[0]


def test_spills_are_reported(kernels):
    resources = compile_variant(Variant("slow", "spill.cu", "kernel"), "sm_90a", kernels=kernels).resources
    assert resources.registers == 32
    assert min(resources.spill_store_bytes, resources.spill_load_bytes) >= 4 * 32
    assert not resources.performance_losses


@pytest.mark.parametrize("source", ["stack.cu", "wgmma.cu"])
def test_faults_belong_to_one_entry_point(kernels, source):
    faulty, neighbour = (
        compile_variant(Variant(entry, source, entry), "sm_90a", kernels=kernels).resources
        for entry in ("kernel", "neighbour")
    )
    assert faulty.faults
    assert not neighbour.faults


def test_an_unknown_report_is_not_taken_for_a_clean_one():
    with pytest.raises(CompileError, match="unknown form"):
        parse_resources("Compiling entry function 'kernel' for 'sm_90a'\nUsed 8 registers", "kernel")


def test_a_compile_error_carries_the_log(sound, kernels):
    (kernels / "ptx" / "constant.cuh").write_text("\nconstexpr float kConstant = misspelt;\n")
    with pytest.raises(CompileError, match=r"(?s)sound for sm_90a.*misspelt") as caught:
        compile_variant(sound, "sm_90a", kernels=kernels)
    assert "ptx/constant.cuh(2)" in caught.value.log


def test_an_instruction_that_the_target_lacks_is_an_error(kernels):
    with pytest.raises(CompileError, match="wgmma"):
        compile_variant(Variant("misplaced", "wgmma.cu", "kernel"), "sm_80", kernels=kernels)


def test_a_header_in_the_working_directory_is_never_used(sound, kernels, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(kernels, tmp_path / "decoy"))
    shutil.copytree("ptx", "nested/ptx")
    (kernels / "ptx" / "divide.cuh").unlink()
    with pytest.raises(CompileError, match=r"ptx/divide\.cuh"):
        compile_variant(sound, "sm_90a", kernels=kernels)


def test_bad_variants_are_explained(sound, kernels):
    with pytest.raises(CompileError, match=r"entry='absent'.*\['kernel'\]"):
        compile_variant(replace(sound, entry="absent"), "sm_90a", kernels=kernels)
    with pytest.raises(CompileError, match=r"absent\.cu is missing"):
        compile_variant(replace(sound, source="absent.cu"), "sm_90a", kernels=kernels)
    with pytest.raises(ValueError, match=r"architecture='sm_75'.*sm_80"):
        compile_variant(sound, "sm_75", kernels=kernels)
    with pytest.raises(TypeError, match="variant='sound'"):
        compile_variant("sound", "sm_90a", kernels=kernels)


@pytest.mark.parametrize(("architecture", "needed"), [("sm_100a", "12.9"), ("sm_110", "13.0")])
def test_an_old_compiler_is_refused_with_the_version_needed(
    sound, kernels, monkeypatch, architecture, needed
):
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: "12.4.127")
    with pytest.raises(CompileError, match=f"12.4.127 is too old for {architecture}.*{needed}.*pip install"):
        compile_variant(sound, architecture, kernels=kernels)


def test_the_version_is_the_one_that_signs_the_ptx(sound, kernels, monkeypatch):
    assert f"V{nvrtc_version()}\n" in compile_variant(sound, "sm_90a", kernels=kernels).ptx
    from_wheel = nvrtc_version()
    monkeypatch.setattr(metadata, "distributions", lambda name: ())
    assert nvrtc.nvrtc_version.__wrapped__() == from_wheel


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
def test_nvrtc_comes_from_pypi_with_no_toolkit_on_any_path(sound, kernels):
    maps = run_python(
        "from pathlib import Path\n"
        "from nvfp4_gemm.compiler import compile_variant\n"
        "from nvfp4_gemm.compiler.variant import Variant\n"
        f"compile_variant({sound!r}, 'sm_100a', kernels=Path({str(kernels)!r}))\n"
        "print(Path('/proc/self/maps').read_text())",
        PATH="",
    )
    loaded = {line.split(maxsplit=5)[-1] for line in maps.splitlines() if "libnvrtc" in line}
    assert loaded
    assert loaded <= {os.path.realpath(file.locate()) for file in metadata.files("nvidia-cuda-nvrtc")}


@pytest.mark.slow
def test_importing_loads_no_compiler_and_prints_nothing():
    script = "import nvfp4_gemm.compiler; print('libnvrtc' in open('/proc/self/maps').read())"
    assert run_python(script, **os.environ) == "False\n"


def test_without_the_wheel_a_toolkit_serves(tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc, "_WHEEL", "no-such-wheel")
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    (tmp_path / "lib64").symlink_to(library_of("nvidia-cuda-nvrtc", "libnvrtc.so.13").parent)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert nvrtc._library.__wrapped__()._name == str(tmp_path / "lib64" / "libnvrtc.so.13")


def test_with_no_nvrtc_13_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(nvrtc, "_LIBRARY", "libnvrtc-absent.so")
    with pytest.raises(CompileError, match=r"NVRTC 13 could not be loaded.*pip install.*nvidia-cuda-nvrtc"):
        nvrtc._library.__wrapped__()


BESIDE_NVRTC_12 = """
import ctypes, re
from nvfp4_gemm.compiler import compile_variant, nvrtc_version
from nvfp4_gemm.kernels.blackwell.variants import BLACKWELL

def load_as_torch_does():
    ctypes.CDLL({library!r}, ctypes.RTLD_GLOBAL)

def build():  # NVRTC 12.8 does not know this target
    print(nvrtc_version(), re.search(r"V(1[.\\d]+)", compile_variant(BLACKWELL[2], "sm_103a").ptx)[1])

{steps}
import cupy
from cuda.bindings import nvrtc
major, minor = ctypes.c_int(), ctypes.c_int()
ctypes.CDLL(None).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
print(major.value, nvrtc.nvrtcVersion()[1], cupy.cuda.nvrtc.getVersion()[0])
"""
IS_CUPY_14_2 = metadata.version("cupy-cuda13x").startswith("14.2.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "others"),
    [
        ("load_as_torch_does(); build()", "12 12 12"),
        # With both loaded before it first asks, CuPy 14.2 takes the newer, for which it is built.
        ("build(); load_as_torch_does(); build()", "12 12 13" if IS_CUPY_14_2 else "12 12 12"),
    ],
)
def test_nvrtc_12_in_the_process_is_neither_used_nor_displaced(steps, others):
    """`others` is what the process's global symbols, cuda.bindings and CuPy get."""
    try:
        library = library_of("nvidia-cuda-nvrtc-cu12", "libnvrtc.so.12")
    except metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvrtc-cu12, of the `slow` extra")
    script = BESIDE_NVRTC_12.format(library=str(library), steps=steps)
    *builds, last = run_python(script, **os.environ).splitlines()
    ours = metadata.version("nvidia-cuda-nvrtc")
    assert builds == [f"{ours} {ours}"] * steps.count("build")
    assert last == others
