"""The directory that an evaluation writes its tables and report to."""

from __future__ import annotations

from pathlib import Path

from beamzero.output import OutputDirectory

RESULTS_FILE_NAME, DOSES_FILE_NAME = "results.csv", "doses.csv"


def get_results_directory(path: Path) -> OutputDirectory:
    """Return the output directory at `path`, whose files belong to the command `evaluate`."""
    return OutputDirectory(path, "evaluate")
