"""Compresses integer arrays for embedding in a page. `decodeIntegers` in viewer_data.js is the inverse."""

from __future__ import annotations

import base64
import zlib

import numpy as np

COMPRESSION_LEVEL = 1  # of 9; higher levels take several times longer, for a slightly smaller page


def encode_integers(values: np.ndarray) -> dict[str, object]:
    """Return `values`, rounded and flattened in C order, as a JSON record. Their magnitudes must be below 2**29.

    Smooth data compress well as differences between neighbours, zigzag-coded and grouped by byte significance.
    """
    deltas = np.diff(np.rint(values).astype(np.int32).reshape(-1), prepend=np.int32(0))
    zigzag = ((deltas << 1) ^ (deltas >> 31)).astype("<u4")
    byte_count = (int(zigzag.max(initial=0)).bit_length() + 7) // 8
    byte_planes = zigzag.view(np.uint8).reshape(-1, 4).T[:byte_count].tobytes()
    return {"length": len(deltas), "base64": base64.b64encode(zlib.compress(byte_planes, COMPRESSION_LEVEL)).decode()}
