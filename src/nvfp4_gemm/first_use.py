"""A kernel proves itself against the reference before its first use on an untested GPU family."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from nvfp4_gemm.compiler import cache_folder, load_binary
from nvfp4_gemm.compiler.storage import write_atomically
from nvfp4_gemm.execution import refuse_capture
from nvfp4_gemm.planning.gemm import PlannedGemm
from nvfp4_gemm.runtime.device import Device, Stream

_PASSED = "passed\n"
_FAILED = "failed: "

_is_checking: ContextVar[bool] = ContextVar("is_checking", default=False)
_proved: set[tuple[object, ...]] = set()


class SelfCheckError(RuntimeError):
    """A kernel gave wrong results on this GPU, and will not be used."""


@contextlib.contextmanager
def checking_results() -> Iterator[None]:
    """Skip the proof for calls whose results the caller compares with the reference itself."""
    token = _is_checking.set(True)
    try:
        yield
    finally:
        _is_checking.reset(token)


def prove_on_first_use(planned: PlannedGemm, device: Device, stream: Stream) -> None:
    if device.untested is None or _is_checking.get():
        return
    for build in planned.builds:
        key = (device.untested, planned.kernel, *build)
        if key not in _proved:
            _prove(planned, build, device, stream)
            _proved.add(key)


def _prove(planned: PlannedGemm, build: tuple[str, bool], device: Device, stream: Stream) -> None:
    from nvfp4_gemm.checking import MismatchError, prove  # which calls the functions that call this one

    record = _record_path(planned, build, device)
    verdict = ""
    with contextlib.suppress(OSError, UnicodeError):
        verdict = record.read_text(encoding="utf-8")
    if verdict != _PASSED and not verdict.startswith(_FAILED):
        what = f"the first-use check of {planned.kernel} on this GPU"
        refuse_capture(device, stream, what, "Warm up: make the same call once before the capture.")
        try:
            prove(planned.kernel, device, activation_type=build[0], is_prepared=build[1])
            verdict = _PASSED
        except MismatchError as error:
            verdict = f"{_FAILED}{error}"
        with contextlib.suppress(OSError):  # without a record, the next process checks again
            write_atomically(record, verdict.encode())
    if verdict != _PASSED:
        other = "" if planned.kernel == "portable" else 'Pass kernel="portable" for now. '
        raise SelfCheckError(
            f"{planned.kernel} gave wrong results on {device.untested}: {verdict.removeprefix(_FAILED)} "
            f"{other}Please report the output of `nvfp4-gemm info` and `nvfp4-gemm check`. "
            f"To try again, delete {record}."
        )


def _record_path(planned: PlannedGemm, build: tuple[str, bool], device: Device) -> Path:
    """A new driver, GPU or build of the kernel has no verdict yet."""
    digest = hashlib.sha256(repr((device.untested, planned.kernel, build)).encode())
    digest.update(load_binary(planned.recipe.launches[-1].variant, device.facts.architecture).cubin)
    try:
        folder = cache_folder()
    except RuntimeError:  # the user has no home folder
        folder = Path(os.devnull)
    return folder / "verdicts" / f"{planned.kernel}-{digest.hexdigest()[:32]}.txt"
