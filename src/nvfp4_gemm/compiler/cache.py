"""The on-disk cache.

An entry is one file: a checksum line, a line of lengths, then either cubin, PTX and log, or PTX alone.
"""

import hashlib
import os
import re
import warnings
from collections.abc import Collection
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path

from nvfp4_gemm.compiler.binary import Binary, parse_resources
from nvfp4_gemm.compiler.storage import binary_parts, checksum, write_atomically
from nvfp4_gemm.compiler.unit import Unit

CACHE_VARIABLE = "NVFP4_GEMM_CACHE_DIR"

# Part of the key, so that releases with different entry layouts can share a folder.
_LAYOUT_VERSION = 1
_PTX_ALONE = ", PTX alone"  # also part of the key, so that such an entry is never taken for a binary

_MOST_BYTES = 256 * 2**20
# An entry, or the part of one that a killed writer left. Nothing else in the folder is ours to remove.
_OWN_FILE = re.compile(r".+-[0-9a-f]{32}\.kernel(\.[0-9a-f]{32})?")


def cache_folder() -> Path:
    """Return `NVFP4_GEMM_CACHE_DIR`, or else nvfp4-gemm in the XDG cache. It may not exist yet."""
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).expanduser()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification has a relative path ignored.
    return (base if base.is_absolute() else Path.home() / ".cache") / "nvfp4-gemm"


def read_cached(unit: Unit, compiler_version: str) -> Binary | None:
    """Return the stored binary, or None when it is absent, unreadable or damaged."""
    if (parts := _read(_entry_name(unit, compiler_version))) is None:
        return None
    cubin, ptx, log = parts
    return Binary(ptx.decode(), cubin, parse_resources(log.decode(), unit.variant.entry), log.decode())


def read_cached_ptx(unit: Unit, compiler_version: str) -> str | None:
    """Return the PTX of the stored binary, or else that which was stored alone."""
    if binary := read_cached(unit, compiler_version):
        return binary.ptx
    parts = _read(_entry_name(unit, compiler_version + _PTX_ALONE))
    return parts[0].decode() if parts else None


def write_cached(unit: Unit, compiler_version: str, binary: Binary) -> None:
    _write(_entry_name(unit, compiler_version), binary_parts(binary).values())


def write_cached_ptx(unit: Unit, compiler_version: str, ptx: str) -> None:
    _write(_entry_name(unit, compiler_version + _PTX_ALONE), [ptx.encode()])


def _read(name: str) -> list[bytes] | None:
    try:
        stored_checksum, _, body = (cache_folder() / name).read_bytes().partition(b"\n")
    except (OSError, RuntimeError):  # RuntimeError: the user has no home folder
        return None
    if stored_checksum != checksum(name, body):
        return None
    _mark_used(cache_folder() / name)
    lengths, _, parts = body.partition(b"\n")
    return [parts[start:end] for start, end in pairwise(accumulate(map(int, lengths.split()), initial=0))]


def _write(name: str, parts: Collection[bytes]) -> None:
    """A folder that cannot take the entry costs a warning, never the call."""
    body = b" ".join(b"%d" % len(part) for part in parts) + b"\n" + b"".join(parts)
    try:
        write_atomically(cache_folder() / name, checksum(name, body) + b"\n" + body)
    except (OSError, RuntimeError) as error:
        # The text is the same for every kernel, so Python shows it once.
        reason = error.strerror if isinstance(error, OSError) else error
        warnings.warn(
            f"The kernel cache cannot be written ({reason}), so every process compiles its own kernels. "
            f"Set {CACHE_VARIABLE} to a writable folder.",
            RuntimeWarning,
            stacklevel=1,
        )
    else:
        _evict(cache_folder())


def _mark_used(entry: Path) -> None:
    """Many file systems keep no access times, so the time of modification stands for the last use."""
    with suppress(OSError):
        os.utime(entry)


def _evict(folder: Path) -> None:
    """Remove the least recently used entries past the bound. A process that then misses one compiles it."""
    entries = []
    with suppress(OSError):
        for path in folder.iterdir():
            if _OWN_FILE.fullmatch(path.name):
                with suppress(OSError):  # another process may remove it at any moment
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > _MOST_BYTES:
            with suppress(OSError):
                path.unlink()


def _entry_name(unit: Unit, compiler_version: str) -> str:
    key = hashlib.sha256(f"{_LAYOUT_VERSION} {compiler_version} {unit.fingerprint}".encode()).hexdigest()
    return f"{unit.variant.name}-{unit.architecture}-{key[:32]}.kernel"
