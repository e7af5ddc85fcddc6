import errno
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from nvfp4_gemm.compiler import CompileError, cache_folder, load_binary, load_ptx, loading, unit
from nvfp4_gemm.compiler import cache as kernel_cache


def test_a_second_load_returns_the_stored_binary(sound, kernels, compiled):
    assert load_binary(sound, "sm_90a", kernels=kernels) == load_binary(sound, "sm_90a", kernels=kernels)
    assert len(compiled) == 1


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_100f"])
def test_ptx_alone_is_stored_and_is_that_of_the_binary(sound, kernels, compiled, monkeypatch, architecture):
    ptx = load_ptx(sound, architecture, kernels=kernels)
    monkeypatch.delattr(loading, "compile_to_ptx")
    assert load_ptx(sound, architecture, kernels=kernels) == ptx and not compiled
    binary = load_binary(sound, architecture, kernels=kernels)
    assert binary.ptx == ptx and binary.cubin.startswith(b"\x7fELF")


def test_a_stored_binary_supplies_the_ptx(sound, kernels, monkeypatch):
    monkeypatch.delattr(loading, "compile_to_ptx")
    assert load_binary(sound, "sm_90a", kernels=kernels).ptx == load_ptx(sound, "sm_90a", kernels=kernels)


@pytest.mark.parametrize("changed", ["source", "header", "define", "option", "architecture", "compiler"])
def test_every_input_is_in_the_key(sound, kernels, compiled, change_header, monkeypatch, changed):
    architecture = "sm_90a"
    load_binary(sound, architecture, kernels=kernels)
    match changed:
        case "source":
            (kernels / sound.source).write_text('extern "C" __global__ void kernel() {}')
        case "header":
            change_header()
        case "define":
            sound = replace(sound, defines=(("WORDS", 64),))
        case "option":
            monkeypatch.setattr(unit, "OPTIONS", (*unit.OPTIONS, "--fmad=false"))
        case "architecture":
            architecture = "sm_80"
        case "compiler":
            next_patch = loading.nvrtc_version() + "1"
            monkeypatch.setattr(loading, "nvrtc_version", lambda: next_patch)
    load_binary(sound, architecture, kernels=kernels)
    assert len(compiled) == 2


def test_a_header_that_is_not_included_is_not_in_the_key(sound, kernels, compiled):
    load_binary(sound, "sm_90a", kernels=kernels)
    (kernels / "ptx" / "unused.cuh").write_text("#error unused")
    load_binary(sound, "sm_90a", kernels=kernels)
    assert len(compiled) == 1


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-1],
    "zeroed": lambda content: bytes(len(content)),
    "one bit": lambda content: content[:500] + bytes([content[500] ^ 1]) + content[501:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt_once(sound, kernels, cache, compiled, damage):
    original = load_binary(sound, "sm_90a", kernels=kernels)
    (entry,) = cache.iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    for _ in range(2):
        assert load_binary(sound, "sm_90a", kernels=kernels).ptx == original.ptx
        assert len(compiled) == 2


def test_an_entry_under_another_entrys_name_is_rebuilt(sound, kernels, cache):
    for architecture in ("sm_80", "sm_90a"):
        load_binary(sound, architecture, kernels=kernels)
    ampere, hopper = sorted(cache.iterdir())
    ampere.replace(hopper)
    assert ".target sm_90a" in load_binary(sound, "sm_90a", kernels=kernels).ptx


def test_a_failed_compilation_is_not_cached(sound, kernels, cache):
    with pytest.raises(CompileError, match="WORDS"):
        load_binary(replace(sound, defines=()), "sm_90a", kernels=kernels)
    assert not cache.exists()


def test_an_uncreatable_folder_is_survived(sound, kernels, cache, monkeypatch):
    cache.write_text("a file, where a folder is needed")
    monkeypatch.setenv("NVFP4_GEMM_CACHE_DIR", str(cache / "below"))
    with pytest.warns(RuntimeWarning, match="NVFP4_GEMM_CACHE_DIR"):
        assert load_binary(sound, "sm_90a", kernels=kernels).cubin


@pytest.mark.parametrize(("method", "code"), [("write_bytes", errno.EROFS), ("replace", errno.ENOSPC)])
def test_an_unwritable_folder_is_still_read(sound, kernels, cache, compiled, monkeypatch, method, code):
    load_binary(sound, "sm_90a", kernels=kernels)
    entries = list(cache.iterdir())

    # Permission bits would not stop root.
    def refuse(*_):
        raise OSError(code, "refused")

    monkeypatch.setattr(Path, method, refuse)
    load_binary(sound, "sm_90a", kernels=kernels)
    assert len(compiled) == 1
    with pytest.warns(RuntimeWarning, match="refused"):
        assert load_binary(sound, "sm_80", kernels=kernels).cubin
    assert list(cache.iterdir()) == entries


def test_the_least_recently_used_entries_make_room(sound, kernels, cache, compiled, monkeypatch):
    def load(name):
        load_binary(replace(sound, name=name), "sm_90a", kernels=kernels)
        (entry,) = cache.glob(f"{name}-*")
        return entry

    reused, idle, recent = map(load, ("reused", "idle", "recent"))
    abandoned, foreign = cache / f".{idle.name}.{'0' * 32}", cache / "notes.kernel"
    abandoned.write_bytes(b"half")
    foreign.write_bytes(bytes(10 * idle.stat().st_size))
    for seconds, path in enumerate((foreign, abandoned, reused, idle, recent)):
        os.utime(path, (seconds, seconds))
    monkeypatch.setattr(kernel_cache, "_MOST_BYTES", int(3.5 * idle.stat().st_size))

    load("reused")
    assert len(compiled) == 3
    new = load("new")
    assert set(cache.iterdir()) == {foreign, reused, recent, new}


@pytest.mark.parametrize("method", ["stat", "unlink"])
def test_eviction_goes_on_when_another_process_is_quicker(sound, kernels, cache, monkeypatch, method):
    cache.mkdir()
    for number in range(3):
        (cache / f"old-sm_80-{number:032}.kernel").write_bytes(b"old")
    original = getattr(Path, method)

    def too_late(path, **options):
        if path.name.startswith("old-"):
            os.unlink(path)
        return original(path, **options)

    monkeypatch.setattr(kernel_cache, "_MOST_BYTES", 0)
    monkeypatch.setattr(Path, method, too_late)
    assert load_binary(sound, "sm_90a", kernels=kernels).cubin
    assert os.listdir(cache) == []


def test_the_folder_follows_the_environment(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == cache
    monkeypatch.setenv("NVFP4_GEMM_CACHE_DIR", "")
    assert cache_folder() == tmp_path / "xdg" / "nvfp4-gemm"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache_folder() == Path.home() / ".cache" / "nvfp4-gemm"


WORKER = """
import sys
from pathlib import Path
from nvfp4_gemm.compiler import load_binary, load_ptx, loading
from nvfp4_gemm.compiler.variant import Variant

if {forbid_compiling}:
    loading.compile_with_nvrtc = None
print("ready", flush=True)
sys.stdin.read()
print(load_binary({variant!r}, "sm_90a", kernels=Path({kernels!r})).ptx)
"""


def load_in_processes(count, variant, kernels, forbid_compiling):
    script = WORKER.format(variant=variant, kernels=str(kernels), forbid_compiling=forbid_compiling)
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(count)]
    # They start together, once all have finished importing.
    greetings = [worker.stdout.readline() for worker in workers]
    for worker in workers:
        worker.stdin.close()
    outputs = set()
    for worker in workers:
        with worker:
            outputs.add(worker.stdout.read())
    assert greetings == [b"ready\n"] * count
    assert [worker.returncode for worker in workers] == [0] * count
    return outputs


@pytest.mark.slow
def test_eight_processes_share_an_empty_cache_and_a_ninth_compiles_nothing(sound, kernels, cache):
    (ptx,) = load_in_processes(8, sound, kernels, forbid_compiling=False)
    assert b".entry kernel" in ptx
    assert len(list(cache.iterdir())) == 1
    assert load_in_processes(1, sound, kernels, forbid_compiling=True) == {ptx}
