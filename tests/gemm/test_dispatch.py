"""What the registered kernels declare, and that a declaration is all that a new kernel needs."""

import numpy as np
import pytest

import nvfp4_gemm as nv
from nvfp4_gemm.compiler.architectures import ARCHITECTURES
from nvfp4_gemm.kernels.builds import VARIANTS
from nvfp4_gemm.kernels.dispatch import KERNELS, forced_builds, kernel_named, prepared_layout, refusal
from nvfp4_gemm.planning.gemm_kernel import Formats


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_one_prepared_copy_serves_every_kernel_of_a_device(architecture):
    layout = prepared_layout(nv.Simulator(architecture).facts)
    assert layout == (
        "blocked" if architecture in ("sm_100a", "sm_103a", "sm_100f", "sm_110") else "repacked"
    )
    for kernel in KERNELS.values():
        if architecture in kernel.architectures:
            assert layout in (kernel.prepared_layout, "blocked"), kernel.name


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=list(KERNELS))
def test_a_declaration_is_consistent(kernel):
    assert set(kernel.native_formats) <= set(kernel.formats)
    # A W4A4 layer hands float16 to a kernel that would dequantize its activations.
    assert kernel.is_native("nvfp4") or Formats("float16") in kernel.formats
    for variant in kernel.variants:
        assert set(kernel.architectures) <= set(variant.architectures)
        assert [each.name for each in VARIANTS].count(variant.name) == 1


def test_forced_builds_have_names_of_their_own():
    builds = forced_builds("hopper")
    assert [kernel_named(name).name for name in builds] == [
        f"hopper ({width} build)" for width in ("wide", "medium", "narrow", "relay")
    ]
    assert forced_builds("portable") == ["portable"]


def test_a_cluster_needs_its_sms():
    facts = nv.Simulator("sm_100a", sm_count=1).facts
    assert (
        refusal("blackwell_2cta", facts, "nvfp4") == f"it runs on clusters of 2 SMs, and {facts.name} has 1"
    )
    assert refusal("blackwell_1cta", facts, "nvfp4") is None


@pytest.fixture
def native_kernels_decline(monkeypatch):
    for name, kernel in KERNELS.items():
        if kernel.native_formats:
            monkeypatch.setitem(KERNELS, name, kernel._replace(suits=lambda problem, facts: False))


@pytest.mark.slow
def test_a_layer_quantizes_for_the_kernel_that_it_runs(native_kernels_decline):
    """`portable` is then the default, so the layer must launch just what it does when that is named."""
    weights = nv.quantize(np.ones((2, 64, 64), np.float32))
    call = np.ones((3, 64), np.float16), np.zeros((3, 1), np.int32), np.ones((3, 1), np.float32)
    launched = {}
    for kernel in (None, "portable"):
        device = nv.Simulator("sm_100a", sm_count=2)
        layer = nv.MoE(weights, weights, weights, quantize_activations=True, kernel=kernel, device=device)
        names = launched[kernel] = []
        device.load = lambda variant, names=names, load=device.load: (
            names.append(variant.name) or load(variant)
        )
        layer(*call)
    assert "portable_raw_float16" in launched[None]
    assert set(launched[None]) == set(launched["portable"])
