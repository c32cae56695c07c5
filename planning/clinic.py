"""The clinic's beams and dose, as far as they can be compared with a plan."""

from __future__ import annotations

import numpy as np

from beamzero.agent.search_state import MethodNotApplicableError
from beamzero.cases.case import Case
from beamzero.cases.patient import Patient
from beamzero.cases.protocols.adaptation.adapt import AdaptationRequest, Intent, adapt_protocol, find_clinic_mismatch
from beamzero.cases.protocols.adaptation.plan_evidence import find_exclusion
from beamzero.cases.protocols.adaptation.prescription import MAX_RELATIVE_DOSE_CHANGE
from beamzero.planning.config import PlanConfig
from beamzero.planning.task import PlanningInputs

ENERGY_TOLERANCE_MV, SAD_TOLERANCE_MM = 0.25, 1.0


def _find_beam_mismatch(case: Case, intent: Intent) -> str | None:
    """Return why the RTPLAN's angles are not for `intent`, or None. Unlike its dose, they suit a rescaled course."""
    mismatch = find_clinic_mismatch(case, intent)
    if not (mismatch and case.plan_doses):
        return mismatch
    scale = max(intent.doses_gy.values()) / max(dose.dose_gy for dose in case.plan_doses)
    is_rescaled = (
        abs(scale - 1) <= MAX_RELATIVE_DOSE_CHANGE
        and all(dose.structure in (None, *intent.doses_gy) for dose in case.plan_doses)
        and not any(find_exclusion(case, name, dose_gy / scale) for name, dose_gy in intent.doses_gy.items())
    )
    return None if is_rescaled else mismatch


def _adapt_case(inputs: PlanningInputs, config: PlanConfig) -> tuple[Case, Intent]:
    """Return the case of `inputs` with its derived structures, and the intent that `config` gives it."""
    request = AdaptationRequest.from_options(inputs.protocol, config, config.objective)
    adapted = adapt_protocol(inputs.case, inputs.protocol, request)
    return adapted.case, adapted.intent


def describe_beam_mismatch(inputs: PlanningInputs) -> str | None:
    """Return how a beam of the case's RTPLAN differs from the beam model of the machine, or None if none does."""
    output, machine = inputs.linac.output, inputs.machine
    for beam in inputs.case.clinic_beams:
        subject, model = f"beam {beam.number} of the RTPLAN", f"the machine {machine.name}"
        if beam.energy_mv and abs(beam.energy_mv - output.energy_mv) > ENERGY_TOLERANCE_MV:
            return f"{subject} has an energy of {beam.energy_mv:g} MV, and {model} has {output.energy_mv:g} MV"
        if beam.is_flattened not in (None, output.fluence_mode == "standard"):
            mode = "the standard fluence mode" if beam.is_flattened else "a non-standard fluence mode, such as FFF"
            return f"{subject} has {mode}, and {model} has fluence_mode: {output.fluence_mode}"
    return None


def check_clinic_method(inputs: PlanningInputs, config: PlanConfig, method: str) -> None:
    """Raise MethodNotApplicableError unless the case has what `method`, clinic_plan or clinic_dose, needs."""
    case, machine = inputs.case, inputs.machine
    if method == "clinic_dose" and case.clinic_dose_gy is None:
        causes = [note for note in case.notes if "RTDOSE" in note]
        raise MethodNotApplicableError(". ".join([f"{method} needs a usable RTDOSE beside the case", *causes]))
    if method == "clinic_plan":
        if case.clinic_unsupported_reason:
            raise MethodNotApplicableError(f"{method} cannot compute the dose, as {case.clinic_unsupported_reason}")
        if not case.clinic_beams:
            raise MethodNotApplicableError(f"{method} needs an RTPLAN beside the case, other than BeamZero's own")
        for beam in case.clinic_beams:
            if beam.sad_mm and abs(beam.sad_mm - machine.sad_mm) > SAD_TOLERANCE_MM:
                raise MethodNotApplicableError(
                    f"{method} needs a machine=FILE with the source-axis distance of beam {beam.number} of the RTPLAN, "
                    f"{beam.sad_mm:g} mm; {machine.name} has {machine.sad_mm:g} mm"
                )
        if (mismatch := describe_beam_mismatch(inputs)) and not config.allow_beam_mismatch:
            raise MethodNotApplicableError(
                f"{method} would give a wrong dose, as {mismatch}; give machine=FILE with a model of that beam, "
                "or allow_beam_mismatch=true to compute it with this one regardless"
            )
    if mismatch := find_clinic_mismatch(*_adapt_case(inputs, config)):
        raise MethodNotApplicableError(
            f"{method} needs the clinic's targets and doses to be the planned ones, but {mismatch}; "
            "set prescription= and fractions= to those of the RTPLAN"
        )


def get_clinic_beams_deg(inputs: PlanningInputs, config: PlanConfig) -> list[tuple[float, float]]:
    """Return the (gantry, couch) angles of the case's RTPLAN.

    Raise MethodNotApplicableError if it has none, or if it is a plan for other targets or doses than those of `config`.
    """
    if not (beams_deg := inputs.case.clinic_beams_deg):
        raise MethodNotApplicableError("clinic needs a plan with static photon beams beside the case")
    if mismatch := _find_beam_mismatch(*_adapt_case(inputs, config)):
        angles = ",".join(f"[{gantry:g},{couch:g}]" if couch else f"{gantry:g}" for gantry, couch in beams_deg)
        raise MethodNotApplicableError(
            f"clinic needs an RTPLAN for the planned targets and doses, but {mismatch}; "
            f"'angles=[{angles}]' uses its angles regardless"
        )
    return beams_deg


def get_clinic_dose_gy(patient: Patient) -> np.ndarray | None:
    """Return the case's RTDOSE in Gy, [x, y, z], or None if it has none or is for other targets or doses."""
    return None if find_clinic_mismatch(patient.case, patient.intent) else patient.case.clinic_dose_gy


def list_clinic_notes(patient: Patient) -> list[str]:
    """Return a note if the case's RTDOSE or the angles of its RTPLAN cannot be compared with a plan for `patient`."""
    case, intent = patient.case, patient.intent
    if not (intent and (mismatch := find_clinic_mismatch(case, intent))):
        return []
    omitted = ["dose"] if case.clinic_dose_gy is not None else []
    omitted += ["angles"] if case.clinic_beams_deg and _find_beam_mismatch(case, intent) else []
    if not omitted:
        return []
    return [f"this plan is not compared with the clinic's {' or '.join(omitted)}, as {mismatch}"]
