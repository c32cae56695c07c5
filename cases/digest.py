"""Hashes nested records, containers and arrays."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import PurePath

import numpy as np
from pydantic import BaseModel


def compute_digest(*parts: object) -> str:
    """Return a hash of 32 hexadecimal digits that depends only on the values in `parts` and on their order."""
    sha = hashlib.sha256()
    for chunk in _iterate_chunks(parts):
        sha.update(len(chunk).to_bytes(8))
        sha.update(chunk)
    return sha.hexdigest()[:32]


def _iterate_chunks(value: object) -> Iterator[bytes]:
    """Yield byte strings that encode `value`. Raise TypeError for an unsupported type."""
    if isinstance(value, np.ndarray):
        yield from (f"{value.dtype.str}{value.shape}".encode(), value.tobytes())
    elif isinstance(value, np.generic):
        yield from _iterate_chunks(value.item())
    elif value is None or isinstance(value, str | bytes | int | float | PurePath):
        yield ascii(value).encode()
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}".encode()
        for item in value:
            yield from _iterate_chunks(item)
    elif isinstance(value, set | frozenset):
        yield from _iterate_chunks(sorted(map(compute_digest, value)))
    elif isinstance(value, Mapping):
        yield from _iterate_chunks(list(value.items()))
    elif isinstance(value, BaseModel):
        yield from _iterate_chunks(dict(value))
    elif is_dataclass(value):
        yield from _iterate_chunks({field.name: getattr(value, field.name) for field in fields(value)})
    else:  # a repr might omit a field or contain a memory address
        raise TypeError(f"cannot digest a {type(value).__name__}")
