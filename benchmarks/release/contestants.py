"""Runs a BeamZero source tree in subprocesses, and interleaves the measurements of two trees."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import beamzero

DRIVER = Path(__file__).parents[1] / "peers" / "release_peer.py"
CURRENT_TREE = Path(beamzero.__file__).parents[1]
RELEASE = "0.3.0"
WARM_UP = {"budget": 24, "finalists": 2}  # a search that is long enough to load all its compiled code

Response = dict[str, Any]  # includes the key `seconds`


class TreeRunner:
    """Runs the current source tree, or the release unpacked in `release_tree`, with `threads` threads."""

    def __init__(self, release_tree: Path | None = None, threads: int = 1) -> None:
        self._version = RELEASE if release_tree else "current"
        tree = (release_tree or CURRENT_TREE).absolute()
        path = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
        self._environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": str(threads)}
        self._driver: subprocess.Popen[str] | None = None
        self._has_planned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._driver:
            self._driver.kill()
            with suppress(BrokenPipeError):
                self._driver.communicate()

    def send_request(self, function: str, **keywords: Any) -> Any:
        """Call the driver's `function` with `keywords` and return the result. The process persists between requests."""
        if not self._driver:
            command, pipe = [sys.executable, "-P", str(DRIVER)], subprocess.PIPE
            self._driver = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=self._environment)
        assert self._driver.stdin and self._driver.stdout
        print(json.dumps([function, keywords]), file=self._driver.stdin, flush=True)
        if not (response := self._driver.stdout.readline()):
            raise RuntimeError(f"BeamZero ({self._version}) failed in {function}")
        return json.loads(response)

    def fill_caches(self) -> None:
        """Run one plan, on the first call only, to fill the caches of compiled code, fonts and files."""
        if not self._has_planned:
            self.run_plan("synthetic", *(f"{name}={value}" for name, value in WARM_UP.items()))
            self._has_planned = True

    def run_plan(self, case: str, *options: str, **variables: str) -> Response:
        """Run `beamzero plan` on `case` with `options` and the extra environment `variables`, and time it."""
        with tempfile.TemporaryDirectory() as out:
            # Without -P, a checkout in the working directory would come before the tree.
            command = [sys.executable, "-P", "-m", "beamzero.scripts.main", "plan", f"case={case}", f"out={out}"]
            started = time.perf_counter()
            run = subprocess.run(
                [*command, *options], env=self._environment | variables, capture_output=True, text=True
            )
            seconds = time.perf_counter() - started
            if run.returncode:
                raise RuntimeError(f"`beamzero plan` ({self._version}) failed:\n{run.stderr[-2000:]}")
            summary = json.loads(Path(out, "plan.json").read_bytes())
        return {"seconds": seconds, "objective": summary["objective"], "printed": run.stdout + run.stderr}


def run_interleaved(
    sides: Sequence[TreeRunner], jobs: Sequence[Callable[[TreeRunner], Response]], rounds: int = 1
) -> list[list[Response]]:
    """Run each of `jobs` on each of `sides` `rounds` times, and return the fastest responses [sides][jobs].

    The sides alternate, and their order is reversed for each successive job and round.
    """
    responses: list[list[list[Response]]] = [[[] for _ in jobs] for _ in sides]
    for round_ in range(rounds):
        for index, job in enumerate(jobs):
            for side, per_job in list(zip(sides, responses, strict=True))[:: -1 if (round_ + index) % 2 else 1]:
                per_job[index].append(job(side))
    return [[min(repeats, key=lambda response: response["seconds"]) for repeats in per_job] for per_job in responses]


def sum_key(responses: Sequence[Response], key: str = "seconds") -> float:
    """Return the sum of the field `key` over `responses`."""
    return sum(response[key] for response in responses)
