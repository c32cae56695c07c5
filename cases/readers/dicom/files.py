"""Opens DICOM files, reading no more of them than is needed."""

from __future__ import annotations

import io
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_partial
from pydicom.tag import BaseTag

from beamzero.errors import InputError

MAX_FILE_BYTES = 500 * 10**6
BLOCK_BYTES = 2**20
MAX_ZERO_BYTES = 64  # a complete file can end in a few zeros, such as the lengths of its last delimiters
UNDEFINED_LENGTH = 0xFFFFFFFF
LAST_RT_GROUP = 0x300C


def _strip_padding(file: BinaryIO, size: int) -> BinaryIO:
    """Return `file`, of `size` bytes, without trailing zeros, which pydicom would parse as millions of empty tags."""
    zeros, end = bytes(BLOCK_BYTES), size
    while end > 0:
        start = file.seek(max(end - BLOCK_BYTES, 0))
        if (block := file.read(end - start)) != zeros:
            end = start + len(block.rstrip(b"\0"))
            break
        end = start
    file.seek(0)
    return io.BytesIO(file.read(end + MAX_ZERO_BYTES)) if end + MAX_ZERO_BYTES < size and end < MAX_FILE_BYTES else file


def _read_dataset(
    file: BinaryIO, should_stop: Callable[[int], bool], tags: list[BaseTag | int] | None = None
) -> Dataset:
    """Return `tags`, or all tags, from `file`, up to the first tag for which `should_stop` is true."""
    return read_partial(
        file, lambda tag, _vr, _length: not tag or should_stop(int(tag)), force=True, specific_tags=tags
    )


def read_tags(path: Path, tags: list[BaseTag | int], should_stop: Callable[[int], bool]) -> Dataset:
    """Return `tags` from the file `path`, up to the first tag for which `should_stop` is true."""
    size = path.stat().st_size
    with path.open("rb") as file:
        return _read_dataset(_strip_padding(file, size) if size > BLOCK_BYTES else file, should_stop, tags)


def read_rt_dataset(path: Path) -> Dataset:
    """Return the RTSTRUCT or RTPLAN in `path`. Raise InputError if the file is too large or truncated."""
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 10**6} MB")
    with path.open("rb") as file:
        dataset = _read_dataset(_strip_padding(file, size), lambda tag: tag >> 16 > LAST_RT_GROUP)
    last = dataset.get_item(max(dataset.keys()))
    if isinstance(last, RawDataElement) and len(last.value or b"") < last.length < UNDEFINED_LENGTH:
        raise InputError(f"{path} was cut short; export it again")
    return dataset
