"""Prints Markdown tables of `beamzero plan` in both geometries on four real patients. Times are CPU seconds.

python -m beamzero.benchmarks.noncoplanar gain DATA_DIR
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from beamzero.planning.config import GEOMETRIES

# The subdirectory of DATA_DIR, the prescription in Gy and the fraction count.
CASES = (("thorax/lung", 60, 30), ("thorax/oesophagus", 41.4, 23), ("cort/liver", 50, 5), ("cort/prostate", 68, 34))
LONG_SEARCH = ("method=annealing", "budget=512")  # a second search for the best coplanar plan


def format_gain_tables(data: Path) -> Iterator[str]:
    """Yield the lines of the tables that compare the geometries on `CASES` in the directory `data`."""
    yield "| Patient | Best coplanar J | Non-coplanar J | Lower by | CPU seconds | Peak memory (GB) | Goals met |"
    yield "|---|---|---|---|---|---|---|"
    doses = ["", "| Patient | Structure | Mean (Gy) | D0.03cc (Gy) |", "|---|---|---|---|"]
    for case, dose_gy, fractions in CASES:
        options = f"case={data / case}", f"prescription={dose_gy}", f"fractions={fractions}"
        coplanar, sphere = (_run_plan(*options, f"geometry={geometry}") for geometry in GEOMETRIES)
        best = min(coplanar, _run_plan(*options, *LONG_SEARCH), key=lambda plan: plan["objective"])
        met = (sum(bool(goal["met"]) for goal in plan["goals"]) for plan in (best, sphere))
        yield _format_row(
            case, f"{best['objective']:.4g}", f"{sphere['objective']:.4g}",
            f"{1 - sphere['objective'] / best['objective']:.1%}", _format_pair("cpu_s", coplanar, sphere, ".0f"),
            _format_pair("peak_gb", coplanar, sphere), " → ".join(map(str, met)),
        )  # fmt: skip
        for name in sphere["matched_structures"].values():
            before, after = best["structures"][name], sphere["structures"][name]
            doses.append(
                _format_row(case, name, *(_format_pair(key, before, after) for key in ("mean_gy", "d0_03cc_gy")))
            )
    yield from doses


def _run_plan(*options: str) -> dict[str, Any]:
    """Run `beamzero plan` with `options`, and return plan.json with the command's CPU time and peak memory added."""
    with TemporaryDirectory() as out:
        command = [sys.executable, "-m", "beamzero.scripts.main", "plan", *options, f"out={out}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
        summary: dict[str, Any] = json.loads(Path(out, "plan.json").read_bytes())
    return summary | {"cpu_s": usage.ru_utime + usage.ru_stime, "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def _format_pair(key: str, before: dict[str, Any], after: dict[str, Any], spec: str = ".1f") -> str:
    return f"{before[key]:{spec}} → {after[key]:{spec}}"


def _format_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["gain"])
    parser.add_argument("data", type=Path)
    for line in format_gain_tables(parser.parse_args().data):
        print(line, flush=True)


if __name__ == "__main__":
    main()
