"""The dose metrics and histograms that an evaluation stores for each plan."""

from __future__ import annotations

from typing import NotRequired, TypedDict

import numpy as np

from beamzero.cases.patient import Patient
from beamzero.cases.protocols.goals import Goal
from beamzero.planning.goals.metrics import check_goals, compute_ntcp_percent

METRICS = ("mean", "D99", "D95", "D2", "D0.03cc")  # of every structure, beside those of its goals
REPORTED_METRICS = {"target": ("D95", "D2"), "organ": ("mean",)}  # by role, in addition to those of goals
DVH_PERCENT = np.linspace(100, 0, 201)


class Reading(TypedDict):
    value: float
    unit: str  # Gy, % or cc; a ratio has none
    is_reported: bool  # whether reports show it
    higher_is_better: bool


class StructureDose(TypedDict):
    role: str
    prescription_gy: float | None  # of a target
    readings: dict[str, Reading]  # by metric
    dvh_gy: list[float]  # the minimum dose in each of DVH_PERCENT of the volume
    ntcp_endpoint: NotRequired[str]  # of an organ with the reading NTCP


def compute_structure_doses(patient: Patient, dose_gy: np.ndarray) -> dict[str, StructureDose]:
    """Return the metrics of the volume `dose_gy` in each whole structure of `patient`, by the protocol's name."""
    goal_results, doses = check_goals(patient, dose_gy), {}
    for name in patient.regions:
        role, sample = patient.protocol.structures[name].role, patient.sample_dose(dose_gy, name)
        readings = {
            metric: Reading(
                value=sample.compute_metric(metric),
                unit="Gy",
                is_reported=metric in REPORTED_METRICS.get(role, ()),
                higher_is_better=role == "target" and metric in ("D99", "D95"),
            )
            for metric in METRICS
        }
        for goal_result in goal_results:
            if goal_result.structure == name:
                higher_is_better = goal_result.goal.at_least is not None
                readings[get_metric_name(goal_result.goal)] = Reading(
                    value=goal_result.value, unit=goal_result.unit, is_reported=True, higher_is_better=higher_is_better
                )
        dvh_gy = sample.compute_dose_to(DVH_PERCENT / 100).astype(float).round(3).tolist()
        doses[name] = StructureDose(
            role=role, prescription_gy=patient.targets.get(name), readings=readings, dvh_gy=dvh_gy
        )
        if model := patient.protocol.structures[name].ntcp:
            percent = compute_ntcp_percent(patient, name, sample)
            readings["NTCP"] = Reading(value=percent, unit="%", is_reported=True, higher_is_better=False)
            doses[name]["ntcp_endpoint"] = model.endpoint or "the protocol’s model"
    return doses


def compute_normal_tissue_mean_gy(patient: Patient, dose_gy: np.ndarray) -> float | None:
    """Return the mean of the volume `dose_gy` in the patient outside the targets, or None if they fill the body."""
    case = patient.case
    is_tissue = (case.body if case.bolus is None else case.body & ~case.bolus).reshape(-1)
    tissue_gy = dose_gy.reshape(-1)[is_tissue & (patient.nearest_target_mm > 0)]
    return float(tissue_gy.mean(dtype=np.float64)) if len(tissue_gy) else None


def get_metric_name(goal: Goal) -> str:
    """Return the canonical name of the metric of `goal`, such as `D95`, `V20`, `V20[cc]` or `gEUD(a=8)`."""
    metric = goal.parsed
    if metric.kind == "geud":
        return f"gEUD{goal.parameter_suffix}"
    if metric.kind in ("mean", "max", "min"):
        return metric.kind + goal.parameter_suffix
    if metric.kind in ("ci", "r50", "ntcp"):
        return metric.kind.upper()
    suffix = metric.unit if metric.unit == ("cc" if metric.kind == "d" else "%") else ""
    unit = "" if goal.limit_unit == metric.units[0] else f"[{goal.limit_unit}]"
    return f"{metric.kind.upper()}{metric.number:g}{suffix}{unit}"
