"""`nvfp4-gemm check`, `prove`, and that the comparison under them can fail."""

import numpy as np
import pytest
from operands import edge_case

from nvfp4_gemm import reference
from nvfp4_gemm.checking import MismatchError, Way, prove
from nvfp4_gemm.checking.calls import PlacedCall
from nvfp4_gemm.checking.products import products_of
from nvfp4_gemm.checking.verdict import verify
from nvfp4_gemm.cli import check, main
from nvfp4_gemm.execution import plan_cache
from nvfp4_gemm.kernels.dispatch import KERNELS
from nvfp4_gemm.planning.problem import Form


@pytest.fixture
def one_small_case(monkeypatch, device):
    cases = [edge_case("one token and one row", device), edge_case("K of zero", device)]
    monkeypatch.setattr(check, "edge_cases", lambda facts: cases)
    monkeypatch.setattr(check, "layer_cases", list)
    monkeypatch.setattr(check, "linear_cases", list)
    monkeypatch.setattr(check, "fp8_cases", lambda facts: [])


@pytest.fixture
def wrong_kernel(monkeypatch):
    """`hopper`, with every result doubled."""
    hopper = KERNELS["hopper"]

    def plan(problem, facts, builder):
        groups = tuple(group._replace(alpha=2.0) for group in problem.groups)
        hopper.plan(problem._replace(groups=groups), facts, builder)

    monkeypatch.setitem(KERNELS, "wrong", hopper._replace(name="wrong", plan=plan, forced_builds=()))
    yield "wrong"
    plan_cache.clear()


@pytest.mark.slow
def test_a_right_kernel_passes(one_small_case, capsys):
    assert main(["check", "--simulate", "sm_90a", "--kernel", "hopper", "--quick"]) == 0
    _, line, summary = capsys.readouterr().out.splitlines()
    assert line == "one token and one row  hopper  ok"
    assert summary == "1 passed, 0 failed."


@pytest.mark.slow
def test_a_wrong_kernel_fails(one_small_case, wrong_kernel, capsys):
    assert main(["check", "--simulate", "sm_90a", "--kernel", wrong_kernel]) == 1
    printed = capsys.readouterr().out
    assert "one token and one row  wrong  FAILED" in printed
    assert "and should be" in printed
    assert printed.endswith("1 passed, 1 failed.\n")


def test_with_no_gpu_it_says_how_to_simulate(monkeypatch, capsys):
    monkeypatch.setattr(check, "why_no_gpu", lambda: "it was unplugged")
    assert main(["check"]) == 1
    error = capsys.readouterr().err
    assert "it was unplugged" in error
    assert "--simulate" in error


def test_a_kernel_that_cannot_run_is_an_error(capsys):
    assert main(["check", "--simulate", "sm_80", "--kernel", "hopper"]) == 1
    assert "needs sm_90a" in capsys.readouterr().err


@pytest.mark.slow
def test_prove(wrong_kernel, device):
    prove("hopper", device)
    with pytest.raises(MismatchError, match="wrong on simulated sm_90a fails"):
        prove(wrong_kernel, device)


def answered(name, device):
    """Return a call whose output holds the reference's results, with a copy of that memory."""
    call = PlacedCall(edge_case(name, device), Way(Form.OFFSETS, False), device)
    (output,) = call.outputs
    memory = output.read_memory()
    for product, (_, rows) in zip(call.products, call.regions, strict=True):
        output.elements(memory)[rows] = product.exact_result
    store(call, memory)
    verify(call)
    return call, memory


def store(call, memory):
    (output,) = call.outputs
    call.device.write(output.array.address - output.start, memory, None)


@pytest.mark.parametrize("where", ["before", "between rows", "past the last offset", "after"])
def test_one_stray_byte_is_seen(where, device):
    call, memory = answered("K of 464", device)
    start, pitch = call.outputs[0].start, call.outputs[0].array.strides[0]
    places = {
        "before": start - 1,
        "between rows": start + pitch - 1,
        "past the last offset": start + pitch * sum(call.case.m),
        "after": -1,
    }
    memory[places[where]] = 0
    store(call, memory)
    with pytest.raises(MismatchError, match="1 bytes were written outside"):
        verify(call)


def test_one_wrong_bit_is_seen(device):
    call, memory = answered("K of 464", device)
    call.outputs[0].elements(memory).view(np.uint16)[10, 23] ^= 1
    store(call, memory)
    with pytest.raises(MismatchError, match=r"group 1, .* 1 wrong elements in \[1:2, 23:24\]"):
        verify(call)


def test_an_error_just_past_the_bound_is_seen(device):
    call, memory = answered("full range, nvfp4", device)
    first = call.products[0]
    call.outputs[0].elements(memory)[0, 0] = (first.truth() + 1.1 * first.error_bound())[0, 0]
    store(call, memory)
    with pytest.raises(MismatchError, match="1 wrong elements"):
        verify(call)


def test_an_unwritten_element_does_not_pass_for_nan(device):
    call, memory = answered("NaN scales", device)
    token, row = np.argwhere(np.isnan(call.products[0].exact_result))[0]
    call.outputs[0].elements(memory).view(np.uint16)[token, row] = 0xFFFF
    store(call, memory)
    with pytest.raises(MismatchError, match="1 of them never written"):
        verify(call)


@pytest.mark.parametrize("name, side", [("every activation, nvfp4", "a"), ("every weight, nvfp4", "b")])
def test_every_code_meets_every_finite_scale(name, side, device):
    (product,) = products_of(edge_case(name, device))
    data, scales = getattr(product, side)
    pairs = {
        (code, scale)
        for codes in (data & 0xF, data >> 4)
        for code, scale in zip(codes.flat, scales.repeat(8, axis=1).flat, strict=True)
    }
    assert len(pairs) == 16 * 127
    result = product.exact_result if side == "a" else product.exact_result.T
    assert (result == reference.decode(data, scales)).all()
