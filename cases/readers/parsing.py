"""Turns a parser's failure on a damaged file into one line that names the file."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from beamzero.errors import InputError


@contextmanager
def wrap_parse_errors(path: Path, expected: str) -> Iterator[None]:
    """Convert any parser error into an InputError that names `path` and the `expected` format.

    Parser warnings are suppressed, as they can quote patient tags.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[-1]
        if isinstance(error, KeyError):
            cause = f"{cause} is missing"
        raise InputError(f"{path} cannot be read as {expected}: {cause[:200]}") from error
