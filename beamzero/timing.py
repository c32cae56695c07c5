"""Attributes the wall-clock time of an episode to its stages."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class StageTimer:
    """Accumulates seconds by stage. Time outside any `measure_stage` block counts towards the stage `tree`."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("setup", "fmo", "features", "network", "tree"), 0.0)
        self._stage, self._start_time = "tree", time.perf_counter()

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Count a block, or a decorated function, towards `stage`. Nested blocks count towards their own stages."""
        outer = self.switch_stage(stage)
        yield
        self.switch_stage(outer)

    def switch_stage(self, stage: str) -> str:
        """Add the elapsed time to the current stage, make `stage` current, and return the previous one."""
        now, previous = time.perf_counter(), self._stage
        self.seconds[previous] += now - self._start_time
        self._stage, self._start_time = stage, now
        return previous
