"""A plan's output directory: plan.json, the report, the exports and the files of studies."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from beamzero.cases.case import Case
from beamzero.cases.cohort import compute_fingerprint
from beamzero.cases.digest import compute_digest
from beamzero.exports.kinds import EXPORT_FILE_NAMES, resolve_exports, write_exports
from beamzero.exports.problem import check_problem_size
from beamzero.output import OutputDirectory, StagedFiles
from beamzero.planning.attempt import ProgressCallback, ignore_progress
from beamzero.planning.plan import PlanResult
from beamzero.reports.baselines import Baselines, run_baselines
from beamzero.reports.plan import render_plan_report
from beamzero.reports.render import REPORT_FILE_NAME
from beamzero.reports.studies import REPORTS, Study, format_study_page, format_study_table
from beamzero.thread_limits import limit_library_threads

SUMMARY = "plan.json"
PLAN_FILE_NAMES = (SUMMARY, REPORT_FILE_NAME, *EXPORT_FILE_NAMES.values())
CASE_FILE_NAMES = (*PLAN_FILE_NAMES, *(name for report in REPORTS.values() for name in (report.table, report.page)))

logger = logging.getLogger("beamzero")


def list_file_names(exports: Sequence[str]) -> list[str]:
    """Return the names of the files that a plan with these `exports` writes."""
    return [SUMMARY, REPORT_FILE_NAME, *(EXPORT_FILE_NAMES[export] for export in exports)]


def write_plan(plan: PlanResult, out: Path, requested_exports: Sequence[str]) -> list[Path]:
    """Write `plan` with `requested_exports` to the directory `out`, and return the paths of its files."""
    output_directory = OutputDirectory(out)
    exports = resolve_exports(requested_exports, plan.config.objective, plan.method, plan.technique)
    output_directory.check_writable(list_file_names(exports))
    with limit_library_threads():
        if "problem" in exports:
            check_problem_size(plan, out)
        write_plan_files(plan, exports, output_directory)
    for note in output_directory.notes:
        logger.warning(note)
    return [out / name for name in list_file_names(exports)]


def write_plan_files(
    plan: PlanResult,
    exports: Sequence[str],
    output_directory: OutputDirectory,
    progress: ProgressCallback = ignore_progress,
    studies: Sequence[Study] | None = None,
) -> Baselines:
    """Replace the plan in `output_directory` by `plan` with its `exports` in one step, and return its baselines.

    `studies` go into the report, and their tables replace those of earlier studies. With None, those stay.
    """
    summary = json.dumps(plan.summary(), indent=2)
    baselines = run_baselines(plan, progress)
    progress("drawing the report", 2, 3)
    sections = [REPORTS[type(study)].section(study) for study in studies or ()]
    report = render_plan_report(plan, baselines, sections)
    obsolete_names = PLAN_FILE_NAMES if studies is None else CASE_FILE_NAMES
    with _stage_case_files(plan, output_directory, obsolete_names) as staged_files:
        staged_files.write_text(SUMMARY, summary)
        staged_files.write_text(REPORT_FILE_NAME, report)
        for study in studies or ():
            staged_files.write_text(REPORTS[type(study)].table, format_study_table(study))
        if exports:
            write_exports(plan, exports, staged_files, progress)
    return baselines


def write_study(study: Study, out: Path) -> Path:
    """Write the table and the page of `study` to the directory `out` in one step, and return the page's path."""
    output_directory, report = OutputDirectory(out), REPORTS[type(study)]
    output_directory.check_writable([report.table, report.page])
    with _stage_case_files(study.plan, output_directory) as staged_files:
        staged_files.write_text(report.table, format_study_table(study))
        staged_files.write_text(report.page, format_study_page(study))
    for note in output_directory.notes:
        logger.warning(note)
    return out / report.page


def _stage_case_files(
    plan: PlanResult, output_directory: OutputDirectory, obsolete_names: Sequence[str] = ()
) -> AbstractContextManager[StagedFiles]:
    """Return `output_directory.stage_files`, set to archive the results of any case other than that of `plan`."""
    return output_directory.stage_files(obsolete_names, _compute_case_key(plan.patient.case), CASE_FILE_NAMES)


def _compute_case_key(case: Case) -> str:
    """Return a digest of the image, the structures and the structure set's path of `case`. It reveals none of them."""
    voxels = {name: structure.voxels for name, structure in case.structures.items()}
    return compute_digest(compute_fingerprint(case), voxels, case.dicom_source and case.dicom_source.resolve())
