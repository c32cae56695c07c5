"""`beamzero evaluate`."""

from __future__ import annotations

from math import isnan
from pathlib import Path

from beamzero.api.evaluation import check_results_writable, evaluate_on_cores, write_results
from beamzero.cases.cohort import list_cases
from beamzero.evaluation.config import EvaluateConfig
from beamzero.evaluation.groups import PatientGroup, group_by_coverage, group_by_prescription
from beamzero.evaluation.output_directory import DOSES_FILE_NAME, RESULTS_FILE_NAME
from beamzero.evaluation.paired_doses import DoseRow, compute_dose_rows, get_reference_method, summarise_differences
from beamzero.evaluation.results import Evaluation
from beamzero.reports.cohort import group_notes, list_caveats
from beamzero.reports.render import REPORT_FILE_NAME
from beamzero.runtime.executors import MAX_DEFAULT_WORKERS
from beamzero.scripts.cli.options import parse_options
from beamzero.scripts.cli.terminal import print_note, print_table, show_progress

BASELINE_METHODS = ("equispaced", "column_generation")


def run(options: list[str]) -> int:
    config = parse_options(EvaluateConfig, options)
    sources, out = list_cases(config.cases, config.count, "test"), Path(config.out).expanduser()
    check_results_writable(out)
    return write_and_print_results(evaluate_with_progress(config, sources), out)


def evaluate_with_progress(config: EvaluateConfig, sources: list[str]) -> Evaluation:
    with show_progress() as progress:
        return evaluate_on_cores(config, sources, progress, print_note, MAX_DEFAULT_WORKERS)


def write_and_print_results(evaluation: Evaluation, out: Path) -> int:
    """Write `evaluation` to `out` and print its tables. Return the exit status, which is 1 if any run failed."""
    write_results(evaluation, out)
    for name, description in evaluation.arms.items():
        print(f"Arm {name}: {description}")
    sections = [(group, compute_dose_rows(group)) for group in group_by_prescription(evaluation)]
    for group, rows in sections:
        _print_differences(group, rows)
    for group, rows in sections:
        _print_doses(group, rows)
    for group in group_by_coverage(evaluation):
        _print_objectives(group)
    for note in group_notes(evaluation):
        print_note(note)
    for method, reason in evaluation.left_out.items():
        scope = " for some patients" if method in evaluation.methods else ""
        print_note(f"{evaluation.get_label(method)} is left out{scope}: {reason}")
    for caveat in list_caveats(evaluation):
        print_note(caveat)
    if evaluation.cache_note:
        print(f"{evaluation.cache_note}.")
    for case, reason in evaluation.failures.items():
        print_note(f"{case} FAILED: {reason}")
    print(f"Results: {out / RESULTS_FILE_NAME}, {out / DOSES_FILE_NAME}\nReport: {out / REPORT_FILE_NAME}")
    return 1 if evaluation.failures else 0


def _print_differences(group: PatientGroup, dose_rows: list[DoseRow]) -> None:
    """Print the `dose_rows` in which each method of `group` is better and worse than the reference method."""
    reference, get_label = get_reference_method(group), group.evaluation.get_label
    for method in group.methods:
        if method != reference and dose_rows:
            print(f"{get_label(method)} against {get_label(reference)}, paired, with 95% intervals: {group.title}")
            for verdict, lines in summarise_differences(dose_rows, method).items():
                for line in lines or ([] if verdict == "unclear" else ["nothing clear"]):
                    print(f"  {verdict:<8}{line}")


def _print_doses(group: PatientGroup, dose_rows: list[DoseRow]) -> None:
    """Print each method's means in `dose_rows`, with paired differences from the reference method of `group`."""

    def format_cell(row: DoseRow, method: str) -> str:
        if not (paired := row.by_method.get(method)):
            return "–"
        difference = "" if paired.difference is None else f" ({paired.difference:+z.{row.decimal_count}f})"
        return f"{paired.mean:.{row.decimal_count}f}{difference}"

    rows = [
        [f"{row.structure} {row.metric}", row.unit, str(row.case_count), *(format_cell(row, m) for m in group.methods)]
        for row in dose_rows
    ]
    if rows:
        reference = group.evaluation.get_label(get_reference_method(group))
        suffix = f" (and paired differences from {reference})" if len(group.methods) > 1 else ""
        header = ["dose", "unit", "patients", *map(group.evaluation.get_label, group.methods)]
        print_table(f"Means over {group.title}{suffix}", header, rows)


def _print_objectives(group: PatientGroup) -> None:
    """Print each method's mean objective, gap, wins over the baselines and cost on `group`."""
    evaluation, rows = group.evaluation, []
    baselines = [method for method in BASELINE_METHODS if method in group.methods]
    for s in map(evaluation.summary, group.methods):
        pairings = [
            evaluation.compare_methods(s.method, method) if method != s.method else None for method in baselines
        ]
        gap = f"{s.gap:.1%}" + (f" ({s.gap_interval[0]:.1%} to {s.gap_interval[1]:.1%})" if s.cases > 1 else "")
        search_gap = "–" if isnan(s.search_gap) else f"{s.search_gap:.1%}"
        rates = [search_gap, *(f"{p.wins:.0%}" if p else "" for p in pairings), f"{s.goals_met:.1%}"]
        costs = [f"{s.fmo_calls:.0f}", f"{s.seconds:.2f}"]
        rows.append([evaluation.get_label(s.method), f"{s.objective:.5g}", gap, *rates, *costs])
    wins = (f"wins over {method.replace('_', ' ')}" for method in baselines)
    header = ["method", "mean J", "gap (95% interval)", "search gap", *wins, "goals met", "calls", "seconds"]
    print_table(f"Means over {group.title}{' (synthetic)' if evaluation.synthetic else ''}", header, rows)
