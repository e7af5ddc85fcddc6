"""The check that a kernel must pass before its first use on an untested GPU."""

import re

import numpy as np
import pytest
from operands import assert_equal, filled, nans, product

import nvfp4_gemm as nv
from nvfp4_gemm import checking
from nvfp4_gemm.compiler import load_ptx
from nvfp4_gemm.execution import first_use

GPU = "Example GPU with driver 1"
KERNEL = "blackwell_1cta"
A, B = filled(3, 32), filled(8, 32)


class UntestedGpu(nv.Simulator):
    def __init__(self, name=GPU, architecture="sm_100a"):
        super().__init__(architecture, sm_count=4)
        self.untested = name


class FaultyGpu(UntestedGpu):
    """Its kernels leave the bias out."""

    def load(self, variant):
        ptx = load_ptx(variant, self.facts.architecture)
        return self.load_ptx(re.sub(r"fma(\.rn\.f32[^;]*),[^,;]*;", r"mul\1;", ptx), variant.entry)


def plan(device, a=A, b=B, kernel=KERNEL):
    return nv.plan_grouped_gemm([a], [b], kernel=kernel, device=device)


def forget():
    """Leave only what a new process would find."""
    first_use._proved.clear()


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    """The folder of verdicts starts empty. Compiled kernels stay in the usual cache."""
    monkeypatch.setattr(first_use, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(first_use, "_proved", set())
    return tmp_path / "verdicts"


@pytest.fixture
def proofs(monkeypatch):
    """The proofs asked for, each of which passes without running."""
    asked = []

    def prove(kernel, device, *, activation_type, is_prepared):
        asked.append((kernel, activation_type, is_prepared))

    monkeypatch.setattr(checking, "prove", prove)
    return asked


def test_planning_proves_once_and_running_never(verdicts):
    device = UntestedGpu()
    planned = plan(device)
    proving = len(device.launches)
    assert any("gemm" in launch.entry for launch in device.launches)
    plan(device)
    assert len(device.launches) == proving

    (record,) = verdicts.iterdir()
    record.unlink()
    forget()
    assert_equal(planned.run()[0], product(A, B))
    trusted = UntestedGpu(name=None)
    plan(trusted).run()
    assert len(device.launches) - proving == len(trusted.launches)
    assert not record.exists()


def test_a_tested_gpu_needs_no_proof(proofs, verdicts):
    plan(UntestedGpu(name=None))
    assert proofs == []
    assert not verdicts.exists()


ONE_SHOT_CALLS = {
    "grouped": lambda **where: nv.grouped_gemm([A], [B], **where),
    "expert": lambda **where: nv.expert_gemm(A, filled(1, 8, 32), [0, 3], **where),
    "masked": lambda **where: nv.masked_gemm(filled(1, 3, 32), filled(1, 8, 32), [2], **where),
    "leaderboard": lambda **where: nv.leaderboard.custom_kernel(
        nv.leaderboard.generate_input([3], [8], [32], on_gpu=False), **where
    ),
}


@pytest.mark.parametrize("form", ONE_SHOT_CALLS)
def test_one_shot_calls_prove_once(form, proofs):
    device = UntestedGpu()
    for _ in range(2):
        ONE_SHOT_CALLS[form](kernel=KERNEL, device=device)
    assert proofs == [(KERNEL, "nvfp4", False)]


def test_each_kernel_driver_and_gpu_has_a_verdict_that_outlives_the_process(proofs, verdicts):
    uses = [
        (GPU, KERNEL),
        (GPU, "blackwell_2cta"),
        ("Example GPU with driver 2", KERNEL),
        ("Another GPU with driver 1", KERNEL),
    ]
    for _ in range(2):
        for name, kernel in uses:
            plan(UntestedGpu(name), kernel=kernel)
        assert [kernel for kernel, *_ in proofs] == [kernel for _, kernel in uses]
        forget()
    assert len(list(verdicts.iterdir())) == len(uses)


@pytest.mark.slow
def test_each_activation_type_and_weight_layout_is_proved(proofs):
    device = UntestedGpu(architecture="sm_80")
    for a, b in [(A, B), (np.ones((3, 32), np.float16), B), (A, B.prepared(device=device))]:
        plan(device, a, b, kernel="portable")
    assert proofs == [
        ("portable", "nvfp4", False),
        ("portable", "float16", False),
        ("portable", "nvfp4", True),
    ]


def test_a_changed_kernel_is_proved_again(proofs, monkeypatch):
    plan(UntestedGpu())
    forget()
    monkeypatch.setattr(first_use, "load_binary", lambda *_: type("Binary", (), {"cubin": b"another build"}))
    plan(UntestedGpu())
    assert len(proofs) == 2


@pytest.mark.parametrize("damage", [b"", b"pass", b"passed\nand more", b"\xff\xfe"])
def test_a_damaged_record_is_redone(damage, proofs, verdicts):
    plan(UntestedGpu())
    (record,) = verdicts.iterdir()
    sound = record.read_bytes()
    record.write_bytes(damage)
    forget()
    plan(UntestedGpu())
    assert len(proofs) == 2
    assert record.read_bytes() == sound


def test_without_a_writable_folder_each_process_proves_once(proofs, verdicts):
    verdicts.write_text("a file in the folder's place")
    for processes in (1, 2):
        plan(UntestedGpu())
        plan(UntestedGpu())
        assert len(proofs) == processes
        forget()


@pytest.mark.slow
def test_a_wrong_kernel_is_refused_until_its_record_is_deleted(verdicts):
    out = nans(3, 8)
    with pytest.raises(nv.SelfCheckError) as refusal:
        nv.grouped_gemm([A], [B], out=[out], kernel=KERNEL, device=FaultyGpu())
    (record,) = verdicts.iterdir()
    for part in (KERNEL, GPU, 'kernel="portable"', "nvfp4-gemm check", f"delete {record}"):
        assert part in str(refusal.value)
    assert out.tobytes() == nans(3, 8).tobytes()

    forget()
    mended = UntestedGpu()
    with pytest.raises(nv.SelfCheckError) as remembered:
        plan(mended)
    assert str(remembered.value) == str(refusal.value)
    assert mended.launches == []

    record.unlink()
    assert_equal(plan(mended).run()[0], product(A, B))


def test_portable_is_not_offered_as_its_own_remedy(monkeypatch):
    def prove(*_, **__):
        raise checking.MismatchError("One element is wrong.")

    monkeypatch.setattr(checking, "prove", prove)
    with pytest.raises(nv.SelfCheckError, match="One element is wrong") as refusal:
        plan(UntestedGpu(architecture="sm_80"), kernel="portable")
    assert "kernel=" not in str(refusal.value)


@pytest.mark.parametrize("kernel", ["portable"])
def test_under_capture_the_error_says_how_to_warm_up(kernel, device, on_device, proofs, verdicts):
    device.untested = GPU
    a, b, out = on_device(np.ones((3, 32), np.float16)), B.prepared(device=device), on_device(nans(3, 8))

    def call(captures):
        device.is_capturing = lambda stream: captures
        launches = len(device.launches)
        nv.grouped_gemm([a], [b], out=[out], kernel=kernel)
        return len(device.launches) - launches

    before = len(device.launches)
    with pytest.raises(ValueError, match=r"first-use check of portable.*Warm up: make the same call once"):
        call(captures=True)
    assert (proofs, len(device.launches), verdicts.exists()) == ([], before, False)

    assert call(captures=False) == call(captures=True) == 1
    forget()
    assert call(captures=True) == 1  # a verdict on disk needs no warm-up
    assert len(proofs) == 1


def call_layer(device, dtype=np.float16, tokens=1, **options):
    layer = nv.MoE(*[filled(1, 16, 16)] * 3, device=device, **options)
    return layer(np.ones((tokens, 16), dtype), np.zeros((tokens, 1), int), np.ones((tokens, 1), np.float32))


@pytest.mark.slow
def test_a_layer_is_proved_once_for_each_kernel_and_kind_of_activations(monkeypatch):
    asked = []
    monkeypatch.setattr(checking, "prove_layer", lambda kernel, _, **build: asked.append((kernel, build)))
    device = UntestedGpu()
    call_layer(device, tokens=0)
    assert asked == []
    for _ in range(2):
        call_layer(device)
        call_layer(device, quantize_activations=True, kernel=KERNEL)
        forget()
    assert asked == [
        ("portable", {"dtype": "float16", "quantizes": False}),
        (KERNEL, {"dtype": "float16", "quantizes": True}),
    ]


class GpuWithAWrongExponential(UntestedGpu):
    """Only the activation has one, so every plain GEMM is right."""

    def load(self, variant):
        ptx = load_ptx(variant, self.facts.architecture)
        return self.load_ptx(re.sub(r"ex2\.approx(\.ftz)?\.f32", "abs.f32", ptx), variant.entry)


@pytest.mark.slow
def test_a_fault_in_the_layer_alone_is_refused(verdicts):
    options = {"quantize_activations": True, "kernel": KERNEL}
    with pytest.raises(nv.SelfCheckError, match=f"{KERNEL} gave wrong results .* fails 'layer: "):
        call_layer(GpuWithAWrongExponential(), **options)
    (record,) = verdicts.iterdir()
    record.unlink()
    assert (call_layer(UntestedGpu(), **options) == 4096).all()  # 16 channels of 16 x 16
