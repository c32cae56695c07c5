"""The tables and the figure of the agent's gaps, from the CSV file that `agent_gaps` writes."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from beamzero.evaluation.results import compute_bootstrap_interval

SETS = {"validation": "head and neck", "weights": "other weights", "sphere": "sphere", "real": "real patients"}
PARTS = {
    "the tree": "no_tree@32",
    "the posterior": "mcts@32",
    "extrapolation": "no_extrapolation@32",
    "self-play": "no_self_play@32",
}
CURVES = {"search": ("search, with the network", "#c0392b"), "bayesian": ("bayesian, without one", "#1f6fa5")}
Table = tuple[Sequence[str], list[list[str]]]  # the titles of the columns, and the rows


class SetResults:
    """The `rows` of one set. `gaps` in percent and `seconds` are [tasks] by arm, for the arms that ran on all tasks."""

    def __init__(self, rows: list[dict[str, str]]) -> None:
        tasks, by_arm = sorted({row["task"] for row in rows}), defaultdict[str, dict[str, tuple[float, float]]](dict)
        for row in rows:
            by_arm[row["arm"]][row["task"]] = float(row["objective"]), float(row["seconds"] or "nan")
        best = np.array([min(each[task][0] for each in by_arm.values() if task in each) for task in tasks])
        values = {
            arm: np.array([each[task] for task in tasks]).T for arm, each in by_arm.items() if len(each) == len(tasks)
        }
        self.gaps = {arm: 100 * (objectives / best - 1) for arm, (objectives, _) in values.items()}
        self.seconds, self.task_count = {arm: seconds for arm, (_, seconds) in values.items()}, len(tasks)

    def list_budgets(self, method: str) -> list[str]:
        """Return the arms of today's `method`, by ascending budget."""
        arms = [arm for arm in self.gaps if arm.startswith(f"{method}@") and ":" not in arm]
        return sorted(arms, key=lambda arm: int(arm.partition("@")[2]))

    def select_rival(self, arm: str) -> str:
        """Return the release's version of `arm`, today's included, that does best against `search` at equal seconds."""
        versions = [each for each in self.gaps if each.partition(":")[0] == arm]
        return max(versions, key=lambda each: self.interpolate_search(each).mean() / self.gaps[each].mean())

    def interpolate_search(self, arm: str) -> np.ndarray:
        """Return the gap [tasks] of `search` in the seconds of `arm`, interpolated in log seconds between budgets."""
        arms = self.list_budgets("search")
        seconds, gaps = (np.array([table[each] for each in arms]).T for table in (self.seconds, self.gaps))
        by_task = zip(np.log(self.seconds[arm]), np.log(np.maximum.accumulate(seconds, axis=1)), gaps, strict=True)
        return np.array([np.interp(*each) for each in by_task])


def read_sets(path: Path) -> dict[str, SetResults]:
    """Return the results in the CSV file at `path` by the title of their set."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return {title: SetResults([row for row in rows if row["set"] == name]) for name, title in SETS.items()}


def build_tables(path: Path) -> dict[str, Table]:
    """Return the tables of the CSV file at `path`, by name."""
    sets = read_sets(path)
    rivals, parts = [], []
    for title, results in sets.items():
        for arm in map(results.select_rival, ("bayesian@16", "bayesian@32")):
            ours, rival = results.interpolate_search(arm), results.gaps[arm]
            gaps = [f"{rival.mean():.2f}%", f"{ours.mean():.2f}%", f"{ours.mean() / rival.mean():.2f}"]
            rivals.append(
                [title, f"`{arm}`", f"{results.seconds[arm].mean():.1f}", *gaps, _format_interval(ours - rival)]
            )
    for part, arm in PARTS.items():
        measured = [results for results in sets.values() if arm in results.gaps]
        differences = np.concatenate([results.interpolate_search(arm) - results.gaps[arm] for results in measured])
        parts.append([part, f"`{arm}`", str(len(differences)), _format_interval(differences)])
    arms = dict.fromkeys(
        arm for results in sets.values() for arm in sorted(results.gaps, key=lambda a: results.gaps[a].mean())
    )
    difference = "Difference, points (95% interval)"
    return {
        "rivals": (["Tasks", "Rival", "Seconds", "Its gap", "Gap of `search`", "Ratio", difference], rivals),
        "agent_parts": (["Part", "Without it", "Tasks", difference], parts),
        "arms": (
            ["Arm", *(f"{title} ({results.task_count})" for title, results in sets.items())],
            [[f"`{arm}`", *(_format_cell(results, arm) for results in sets.values())] for arm in arms],
        ),
    }


def draw_gaps(path: Path, image_path: Path) -> None:
    """Save a PNG to `image_path` with the mean gap against seconds on each set of the CSV file at `path`."""
    figure, sets = Figure((9.6, 2.9), dpi=150, layout="constrained"), read_sets(path)
    for axes, (title, results) in zip(figure.subplots(1, len(sets)), sets.items(), strict=True):
        for method, (label, colour) in CURVES.items():
            arms = results.list_budgets(method)
            gaps = np.array([results.gaps[arm].mean() for arm in arms])
            errors = np.abs(np.transpose([compute_bootstrap_interval(results.gaps[arm]) for arm in arms]) - gaps)
            axes.errorbar(
                [results.seconds[arm].mean() for arm in arms], gaps, errors, fmt="-o", color=colour, label=label
            )
        axes.set(xscale="log", xlabel="CPU seconds", title=f"{title}, {results.task_count} tasks", ylim=(0, None))
        axes.set_xticks([tick for tick in (0.5, 1, 2, 5, 10, 20, 50) if np.digitize(tick, axes.get_xlim()) == 1])
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Mean gap (%), 95% interval")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=2)
    figure.savefig(image_path)


def _format_cell(results: SetResults, arm: str) -> str:
    """Return the mean and the worst gap of `arm` in `results`, with its mean seconds if they are known."""
    if arm not in results.gaps:
        return ""
    gaps, seconds = results.gaps[arm], results.seconds[arm].mean()
    return f"{gaps.mean():.2f}% ({gaps.max():.1f})" + (f", {seconds:.1f} s" if np.isfinite(seconds) else "")


def _format_interval(differences: np.ndarray) -> str:
    low, high = compute_bootstrap_interval(differences)
    return f"{differences.mean():+.2f} ({low:+.2f} to {high:+.2f})".replace("-", "−")
