"""The public names, signatures and flags are a promise. Add to public_api.txt, but change nothing in it.

A signature or a command that gains options gets a new line below its old one.
"""

import argparse
import importlib
import inspect
import pickle
import re
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver

import nvfp4_gemm as nv
from nvfp4_gemm import cli

PROMISED = Path(__file__).with_name("public_api.txt")
ADAPTERS = ["torch", "transformers"]
DOCS = Path(__file__).parents[2] / "docs"


def public_things(owner=nv, prefix=""):
    """Of a `Simulator` and of the errors, only the class itself is public."""
    if inspect.ismodule(owner):
        names = owner.__all__
    elif inspect.isclass(owner) and owner is not nv.Simulator and not issubclass(owner, Exception | tuple):
        ours = [vars(base) for base in owner.__mro__ if base.__module__.startswith("nvfp4_gemm")]
        names = {name for each in ours for name in each if not name.startswith("_") or name == "__call__"}
    else:
        names = []
    for name in sorted(names):
        yield prefix + name, getattr(owner, name)
        yield from public_things(getattr(owner, name), f"{prefix}{name}.")


def described(name, thing):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return f"{name}: {thing.__base__.__name__}"
    if not callable(thing) or thing in (
        nv.Plan,
        nv.PreparedWeights,
        nv.Support,
        nv.FunctionalMoE,
        nv.Checkpoint,
    ):  # only we make these
        return name
    parameters = inspect.signature(thing).parameters.values()
    return name + str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def described_commands(parser):
    words, commands = [parser.prog], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            commands = action.choices.values()
        elif action.dest != "help":
            words += action.option_strings or [action.metavar]
    yield " ".join(words)
    for command in commands:
        yield from described_commands(command)


def keeps(current, promised):
    """Whether a line says all that an older one did. Only keywords with defaults, or flags, may follow."""
    if promised.startswith("nvfp4-gemm"):
        return set(promised.split()) <= set(current.split())
    current, promised = (line.replace(", **keywords)", ")") for line in (current, promised))
    added = current.removeprefix(promised.removesuffix(")"))
    return current == promised or bool(re.fullmatch(r"(, \*)?(, \w+=[^=,]+)+\)", added))


def assert_kept(found, listed):
    assert found == [line for line in listed if line in found]
    for line in listed:
        assert any(keeps(current, line) for current in found), line


def test_names_signatures_and_flags():
    found = [*(described(*pair) for pair in public_things()), *described_commands(cli._parser())]
    assert_kept(
        found, [line for line in PROMISED.read_text().splitlines() if line.split(".")[0] not in ADAPTERS]
    )


@pytest.mark.parametrize(
    "current, is_kept",
    [("f(a, *, b=1, c=None)", True), ("f(a, *, b=2)", False), ("f(a, *, b=1, c)", False), ("f(a)", False)],
)
def test_only_an_addition_keeps_a_promise(current, is_kept):
    assert keeps(current, "f(a, *, b=1)") == is_kept


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
def test_the_names_of_an_adapter(name):
    adapter = importlib.import_module(f"nvfp4_gemm.{name}")
    found = [described(*pair) for pair in public_things(adapter, f"{name}.")]
    assert_kept(found, [line for line in PROMISED.read_text().splitlines() if line.startswith(f"{name}.")])


def test_the_attributes_of_results():
    device, q = nv.Simulator("sm_80"), nv.quantize(np.ones((1, 16), np.float32))
    plan = nv.plan_grouped_gemm([], [], device=device)
    assert {name for name in vars(plan) if name[0] != "_"} == {"out", "kernel", "staged", "scratch_bytes"}
    assert vars(nv.supports("portable", q, q, device=device)) == {"reason": None}


def test_everything_has_a_docstring_of_its_own():
    for name, thing in public_things():
        if callable(thing) or isinstance(thing, property):
            # Dataclasses and named tuples make one up from their signature.
            assert thing.__doc__ and not re.match(r"\w+\(", thing.__doc__), name


def test_the_manual_lists_every_name():
    listing = (DOCS / "api.md").read_text(encoding="utf-8").partition("## What is public")[2]
    listed = set(re.findall(r"`(\w+)`", listing.partition("\n## ")[0]))
    assert {*nv.__all__, *nv.leaderboard.__all__, *nv.reference.__all__} - listed == set()


def test_the_package_shows_only_what_is_public_and_has_types():
    assert set(dir(nv)) == {*nv.__all__, "__version__"}
    assert resources.files(nv).joinpath("py.typed").is_file()


@pytest.mark.parametrize(
    "kind, arguments",
    [
        (nv.CheckpointError, ["a file is missing"]),
        (nv.CompileError, ["it does not compile", "a log"]),
        (nv.CudaError, ["launch", driver.CUresult.CUDA_ERROR_INVALID_VALUE]),
        (nv.NoGpuError, ["there is no driver"]),
        (nv.PrebuiltError, ["it is stale"]),
        (nv.SelfCheckError, ["it is wrong"]),
        (nv.SimulationError, ["deadlock", "all warps wait"]),
    ],
)
def test_an_error_can_leave_a_worker_process(kind, arguments, monkeypatch):
    monkeypatch.setattr(driver, "cuGetErrorString", lambda status: (0, b"invalid argument"))
    error = kind(*arguments)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))
