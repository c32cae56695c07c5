"""CUDA graphs. An iteration is about a hundred small kernels, which take longer to launch than to run."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch


class _CaptureState(threading.local):
    """A thread's stream for capturing, and its latest graph, which keeps their common memory pool alive."""

    stream: torch.cuda.Stream | None = None
    latest: torch.cuda.CUDAGraph | None = None


_capture = _CaptureState()


def capture_graph(function: Callable[[], None]) -> Callable[[], None]:
    """Capture `function` and return its replay. It must not synchronise, and must write its results in place.

    `torch.cuda.graph` is not used, as it collects garbage and empties the allocator, which takes longer than a solve.
    """
    graph, is_first_use = torch.cuda.CUDAGraph(), _capture.stream is None
    _capture.stream = _capture.stream or torch.cuda.Stream()
    with torch.cuda.stream(_capture.stream):
        if is_first_use:  # cuBLAS sets up a stream on first use, which cannot be captured
            square = torch.ones(2, 2, device="cuda")
            torch.addmm(square[0], square, square)
        # The first capture makes tensors for the random generator, which any later capture in the process updates.
        with torch.inference_mode(False):
            graph.capture_begin(_capture.latest.pool() if _capture.latest else None, capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
    _capture.latest = graph
    return graph.replay
