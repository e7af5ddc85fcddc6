"""The streams that callers bring, as CuPy streams: its memory pool reuses blocks in stream order."""

import functools
import sys
from typing import Any

import cupy


class _Handle:
    """A bare stream handle, in the protocol that `Stream.from_external` takes."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@functools.lru_cache(maxsize=256)
def from_handle(handle: int) -> Any:
    # 1 is the driver's name for the legacy default stream.
    return cupy.cuda.Stream.null if handle in (0, 1) else cupy.cuda.Stream.from_external(_Handle(handle))


def resolve_stream(requested: Any, gpu: int, follow_torch: bool) -> Any:
    """Return the stream that a `stream=` argument names."""
    if requested is None:
        if follow_torch:
            return from_handle(sys.modules["torch"].cuda.current_stream(gpu).cuda_stream)
        return cupy.cuda.get_current_stream(gpu)
    if isinstance(requested, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        if requested.device_id not in (-1, gpu):
            raise ValueError(
                f"stream belongs to GPU {requested.device_id}, but the arrays are on GPU {gpu}. "
                f"Create the stream inside `with cupy.cuda.Device({gpu})`."
            )
        return requested
    if hasattr(requested, "__cuda_stream__"):
        return cupy.cuda.Stream.from_external(requested)
    handle = getattr(requested, "cuda_stream", requested)
    if isinstance(handle, int) and not isinstance(handle, bool) and handle >= 0:
        return from_handle(handle)
    raise TypeError(
        f"stream={requested!r} is not a stream. Pass a CuPy or torch stream, an object with "
        "__cuda_stream__, or a stream's handle as an int."
    )
