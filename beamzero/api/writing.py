"""Writes the API's results to the same files as the commands do."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from beamzero.api.evaluation import check_results_writable, write_results
from beamzero.api.planning import Plan
from beamzero.errors import InputError
from beamzero.evaluation.results import Evaluation
from beamzero.reports.plan_directory import write_study
from beamzero.reports.render import REPORT_FILE_NAME
from beamzero.reports.studies import Study


def write_report(result: Plan | Evaluation | Study, out: str | Path, *, export: str | Sequence[str] = ()) -> Path:
    """Write the HTML report and tables of `result` to the directory `out`, and return the report's path.

    `export` lists further formats, and applies only if `result` is a plan.
    """
    output_directory = Path(out).expanduser()
    if isinstance(result, Plan):
        result.write(output_directory, export)
    elif not isinstance(result, Evaluation | Study):
        raise InputError("write_report takes the result of planning, of evaluating, of a sweep or of a trade-off")
    elif export:
        raise InputError("export goes with a plan only")
    elif isinstance(result, Evaluation):
        check_results_writable(output_directory)
        write_results(result, output_directory)
    else:
        return write_study(result, output_directory)
    return output_directory / REPORT_FILE_NAME
