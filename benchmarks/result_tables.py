"""Writes the tables of docs/results.md, and the figure of the gaps, from the CSVs in docs/results.

    make tables

A table is between the lines `<!-- table NAME -->` and `<!-- end table -->`. The statistics are those of `evaluate`.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from beamzero.benchmarks.figures.agent_tables import build_tables, draw_gaps
from beamzero.evaluation.results import Evaluation, PairedComparison, Result

PAGES = ("docs/results.md",)
AGENT_FILE = Path("agent", "gaps.csv")  # from `agent_gaps`
MARKED_TABLE = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end table -->)", re.DOTALL)
# By table: the cohort, the two methods, and an optional description of the comparison.
PAIRS = {
    "parts": (
        ("ablations", "dual_policy", "dual_policy:blind", "The duals, on head and neck"),
        ("self_play", "dual_policy", "dual_policy:supervised", "Self-play, on prostates"),
        ("left_out", "search@64:no_liver", "bayesian@64", "A network that never saw a liver, on livers"),
        ("left_out", "search@64", "search@64:no_liver", "Having seen livers"),
    ),
    "further": (
        ("demo", "policy:fitted_q", "policy", "Fitted Q"),
        ("demo", "policy:fitted_q", "equispaced", "Fitted Q"),
        ("ablations", "dual_policy:inverse", "dual_policy", "AC-State"),
        ("sphere", "hierarchical@64", "search@64", "Coarse to fine"),
        ("sphere", "hierarchical@64", "mcts@64", "Coarse to fine"),
        ("sphere", "hierarchical@64", "by_angle@64", "Its learnt map"),
    ),
}


def read_results(path: Path) -> Evaluation:
    """Return the part of an evaluation that the results.csv at `path` records."""
    with path.open(newline="", encoding="utf-8") as file:
        return Evaluation([_parse_result(row) for row in csv.DictReader(file)])


def _parse_result(row: dict[str, str]) -> Result:
    calls, seconds = int(row["fmo_calls"]), float(row["seconds"])
    return Result(
        case=row["case"],
        method=row["method"],
        seed=int(row["seed"]),
        angles_deg=[float(angle) for angle in row["angles_deg"].split()],
        objective=float(row["objective"]),
        search_objective=float(row["search_objective"]),
        fmo_calls=calls,
        seconds=seconds,
        goals={str(goal): goal < int(row["goals_met"]) for goal in range(int(row["goals"]))},
        trace=[(calls, seconds, float(row["best_search_objective"]))],
        scale=None,
        synthetic=row["synthetic"] == "True",
        notes=[],
    )


def format_tables(directory: Path) -> dict[str, str]:
    """Return every table as Markdown, by name, from the CSV files in `directory`."""
    cohorts = {path.stem: read_results(path) for path in directory.glob("*.csv")}
    pairs = {name: _format_pairs(cohorts, pairs) for name, pairs in PAIRS.items()}
    return pairs | {name: _format_table(*table) for name, table in build_tables(directory / AGENT_FILE).items()}


def replace_tables(page: str, by_name: dict[str, str]) -> str:
    """Return the text `page` with each marked table replaced by its entry in `by_name`."""
    return MARKED_TABLE.sub(lambda match: match[1] + by_name[match[2]] + match[3], page)


def _format_pairs(cohorts: dict[str, Evaluation], pairs: Iterable[tuple[str, str, str, str]]) -> str:
    """Return the table of the paired comparisons in `pairs`, an entry of `PAIRS`."""
    rows = []
    for name, method, other, description in pairs:
        pairing, title = _compare_pair(cohorts[name], method, other), f"`{method}` against `{other}`"
        outcome = [_format_difference(pairing), f"{pairing.wins:.0%}", f"{pairing.losses:.0%}"]
        rows.append([f"{description}: {title}" if description else title, *outcome])
    return _format_table(["Paired by patient", "Difference in gap, points (95% interval)", "Wins", "Losses"], rows)


def _compare_pair(cohort: Evaluation, method: str, other: str) -> PairedComparison:
    pairing = cohort.compare_methods(method, other)
    assert pairing, f"no patient has both {method} and {other}"
    return pairing


def _format_difference(pairing: PairedComparison) -> str:
    low, high = pairing.interval
    return f"{100 * pairing.difference:+.2f} ({100 * low:+.2f} to {100 * high:+.2f})".replace("-", "−")


def _format_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (titles, ["---" for _ in titles], *rows))


def main() -> None:
    """Rewrite the tables and the figure. The working directory must be the repository's root."""
    directory = Path("docs/results")
    by_name = format_tables(directory)
    for page in map(Path, PAGES):
        page.write_text(replace_tables(page.read_text("utf-8"), by_name), "utf-8")
    draw_gaps(directory / AGENT_FILE, Path("docs/gap_curves.png"))


if __name__ == "__main__":
    main()
