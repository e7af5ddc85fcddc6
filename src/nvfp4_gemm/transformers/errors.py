"""Names the file at fault when transformers fails to read it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nvfp4_gemm import CheckpointError


@contextmanager
def reading(path: str | Path, files: str) -> Iterator[None]:
    """A damaged file makes transformers and its dependencies raise errors of any class."""
    try:
        yield
    except Exception as error:
        # transformers replaces these, which say what is wrong with the text.
        is_bad_text = isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError)
        cause = error.__context__ if is_bad_text else error
        raise CheckpointError(f"{path}: check {files}, which transformers cannot read: {cause}") from error
