"""Paired comparisons between networks, against SciPy and hand calculations."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from beamzero.selfplay.records.validation_history import PairedChange, ValidationHistory

PATIENTS = [*"abcdefgh"] * 3
START, NOISE = np.random.default_rng(0).normal(size=(2, 24)) * [[0.2], [0.01]]


def create_history(*changes):
    """Return the history of the start and, 10 steps apart, of networks whose scores differ from it by `changes`."""
    history = ValidationHistory()
    for index, change in enumerate((0, *changes)):
        history.add_network(10 * index, (START + change).tolist(), PATIENTS)
    return history


def test_the_interval_is_over_patients_unless_they_are_too_few():
    by_patient = ttest_rel((START + NOISE).reshape(3, 8).mean(axis=0), START.reshape(3, 8).mean(axis=0))
    assert PairedChange.from_scores(START, START + NOISE, PATIENTS).interval == pytest.approx(
        by_patient.confidence_interval()
    )
    assert PairedChange.from_scores(START, START + NOISE, [*"ab"] * 12).interval == pytest.approx(
        ttest_rel(START + NOISE, START).confidence_interval()
    )


def test_one_patient_cannot_promote_a_network_but_a_small_consistent_gain_does():
    outlier = -5.0 * (np.array(PATIENTS) == "a")
    assert create_history(outlier).best_index == 0
    assert create_history(NOISE - 0.02, NOISE - 0.02 + outlier).best_index == 1
    assert create_history(NOISE - 0.02, NOISE - 0.01, -0.04, np.nan).best_index == 3


@pytest.mark.parametrize(
    ("change", "verdict", "best_step"),
    [(-0.05, "helped", 10), (0.05, "made the network worse", 0), (0, "made no measurable difference", 0)],
)
def test_the_verdict_follows_the_interval(change, verdict, best_step):
    first, second = create_history(NOISE - NOISE.mean() + change).format_verdict(PATIENTS)
    assert first.startswith(f"Training {verdict}:") and f"{abs(np.expm1(change)):.1%} (95% interval" in first
    assert "24 tasks of 8" in first and f"network of step {best_step}" in second


def test_strength_compares_with_the_start_the_best_and_the_previous_network():
    strength = create_history(-0.3, -0.1).compute_strength((START - 0.2).tolist())
    ratios = [strength[f"strength/objective_over_{name}"] for name in ("start", "best", "previous")]
    assert np.log(ratios) == pytest.approx([-0.2, 0.1, -0.1]) and strength["strength/win_rate"] == pytest.approx(2 / 3)
