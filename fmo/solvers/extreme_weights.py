"""Name the weights that keep a solve from converging."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from beamzero.cases.patient import Patient
from beamzero.fmo.solvers.problem import NotConverged

MIN_WEIGHT, MAX_WEIGHT = 1e-3, 1e3  # the shipped protocols' weights lie well within this range


@contextmanager
def report_extreme_weights(
    patient: Patient, weights: Mapping[str, float], growth: Mapping[tuple[str, int], float]
) -> Iterator[None]:
    """Add the non-zero weights outside [MIN_WEIGHT, MAX_WEIGHT] to the message of a `NotConverged` from the block.

    `weights` are those of the structures of `patient`. `growth` holds the factors by which tuning has raised goal
    weights, by structure and goal index, so that each goal's weight is reported as the user gave it.
    """
    try:
        yield
    except NotConverged as error:
        settings = {"the protocol's smoothing": patient.protocol.smoothing}
        for name, rule in patient.protocol.structures.items():
            if name in patient.matched or not rule.is_drawn:
                label = patient.matched.get(name, name)
                settings[f"the weight of {label}"] = weights.get(name, 0)
                term_weights = {
                    "penalty": [penalty.weight for penalty in rule.penalties],
                    "linear term": [term.weight for term in rule.linear],
                    "goal": [(goal.weight or 0) / growth.get((name, i), 1) for i, goal in enumerate(rule.goals)],
                }
                for kind, values in term_weights.items():
                    settings |= {f"the weight of {kind} {i + 1} of {label}": value for i, value in enumerate(values)}
        causes = [
            f"{setting} is {value:g}"
            for setting, value in settings.items()
            if value and not MIN_WEIGHT <= value <= MAX_WEIGHT
        ]
        if not causes:
            raise
        suggestion = f"use 0, or values from {MIN_WEIGHT:g} to {MAX_WEIGHT:g}, in weights= and in the protocol"
        raise NotConverged(f"{error}; the likely cause is that {' and '.join(causes)}: {suggestion}") from None
