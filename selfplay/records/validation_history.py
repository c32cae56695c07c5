"""The validation scores of a run's networks, and paired comparisons between them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit

from beamzero.networks.storage import store_as

MIN_PATIENT_COUNT = 5  # with fewer, an interval over patients is too wide to use, so tasks are the sampling units
INTERVAL_QUANTILE = 0.975  # of Student's t, for a two-sided 95% interval
# Against the best network, one-sided. An improvement on one unit alone gives t = 1, which is always below this.
PROMOTION_QUANTILE = 0.9


@dataclass(frozen=True)
class PairedChange:
    """The mean change in log J from one network to another on the same tasks. Negative is better."""

    mean: float
    standard_error: float
    unit_count: int  # of patients or of tasks

    @classmethod
    def from_scores(cls, before: list[float], after: list[float], patients: list[str]) -> Self:
        """Compare the scores `before` and `after` [tasks]. `patients` holds each task's patient."""
        changes, (_, indices) = np.subtract(after, before), np.unique(patients, return_inverse=True)
        if indices.max() + 1 >= MIN_PATIENT_COUNT:  # one patient's tasks are correlated
            changes = np.bincount(indices, changes) / np.bincount(indices)
        return cls(float(changes.mean()), float(changes.std(ddof=1) / np.sqrt(len(changes))), len(changes))

    def compute_bound(self, quantile: float) -> float:
        """Return the confidence bound of the mean at this `quantile` of Student's t distribution."""
        return self.mean + float(stdtrit(self.unit_count - 1, quantile)) * self.standard_error

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the mean."""
        return self.compute_bound(1 - INTERVAL_QUANTILE), self.compute_bound(INTERVAL_QUANTILE)

    def format_percent(self) -> str:
        """Return the change in J and its interval as percentages."""
        mean, low, high = np.expm1([self.mean, *self.interval])
        return f"{mean:+.1%} (95% interval {low:+.1%} to {high:+.1%})"


@dataclass
class ValidationHistory:
    """One entry for each validated network. The first is the baseline, with which the run started."""

    steps: list[int] = store_as("steps", default_factory=list)
    scores: list[list[float]] = store_as("scores", default_factory=list)  # [networks, tasks] log J over equispaced
    best_index: int = store_as("best_index", default=0)
    reference_objectives: dict[int, float] = store_as("references", default_factory=dict)  # J by task index, for gaps
    held_out_episodes: dict[str, Any] | None = store_as("episodes", default=None)  # from `pack_episodes`

    def add_network(self, step: int, scores: list[float], patients: list[str]) -> bool:
        """Append the `scores` of the network of `step` on tasks of `patients`. Return whether it is now the best.

        It must improve significantly on both the baseline and the best network so far.
        """
        self.steps.append(step)
        self.scores.append(scores)
        over_start, over_best = (
            PairedChange.from_scores(self.scores[index], scores, patients) for index in (0, self.best_index)
        )
        if over_start.interval[1] < 0 and over_best.compute_bound(PROMOTION_QUANTILE) < 0:
            self.best_index = len(self.steps) - 1
        return self.best_index == len(self.steps) - 1

    def compute_strength(self, scores: list[float]) -> dict[str, float]:
        """Return the metrics, by tag, that compare a new network's `scores` [tasks] with those in the history."""
        changes = np.subtract(scores, self.scores or [scores])
        rows = {"start": 0, "previous": -1, "best": self.best_index}
        ratios = {f"strength/objective_over_{name}": float(np.exp(changes[row].mean())) for name, row in rows.items()}
        return ratios | {"strength/win_rate": float((1 - np.sign(changes)).mean() / 2)}

    def format_verdict(self, patients: list[str]) -> list[str]:
        """Return lines that say whether training helped on the tasks of `patients`, and which network is best.pt.

        The verdict is on the last network, as the best one's scores are biased by its selection.
        """
        if len(self.steps) < 2:
            return []
        last, best = (PairedChange.from_scores(self.scores[0], self.scores[i], patients) for i in (-1, self.best_index))
        (low, high), patient_count = last.interval, len(set(patients))
        verdict = "helped" if high < 0 else "made the network worse" if low > 0 else "made no measurable difference"
        lines = [
            f"Training {verdict}: from step {self.steps[0]} to step {self.steps[-1]}, J changed by "
            f"{last.format_percent()} on {len(patients)} tasks of {patient_count} held-out "
            f"patient{'s' * (patient_count > 1)}."
        ]
        if patient_count < MIN_PATIENT_COUNT:
            lines.append(f"With fewer than {MIN_PATIENT_COUNT} patients, the interval does not extend to other ones.")
        if not self.best_index:
            return [
                *lines,
                f"best.pt is still the network of step {self.steps[0]}, as no later one was clearly better.",
            ]
        selected = f"best.pt is the network of step {self.steps[self.best_index]}"
        return [*lines, f"{selected}: {np.expm1(best.mean):+.1%} on those tasks, which also selected it."]
