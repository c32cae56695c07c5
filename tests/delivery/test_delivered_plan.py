"""A plan's delivered dose: against its own RTPLAN, against the ideal, and under shifts."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import torch
from dicom_writer import CYLINDERS, write_pelvis
from leaf_motion import simulate_leaf_motion
from phantoms import CPU, PENALTIES, get_voxel_coordinates_mm, load_generic_machine, make_cylinder_patient
from scipy.io import loadmat
from small import plan_at_angles

from beamzero import InputError, load_case, score_angles
from beamzero.cases.geometry.structure import Structure
from beamzero.cases.protocols.goals import Goal
from beamzero.delivery.delivered import DeliverySimulator
from beamzero.delivery.traced import TracedBeams
from beamzero.dose.fidelity import Fidelity
from beamzero.dose.machine.linac import MILLENNIUM_120, Linac, Output
from beamzero.dose.pencil import PencilBeam
from beamzero.planning.config import PlanConfig
from beamzero.planning.goals import metrics
from beamzero.planning.goals.restoration import restore_goals
from beamzero.planning.task import PlanningInputs

ANGLES = [0, 100, 245]
LEAKY = Linac(replace(MILLENNIUM_120, transmission=0.05, jaws="fixed"))


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Return a feet-first case with an off-axis isocentre, so that any mirroring changes the dose."""
    directory = tmp_path_factory.mktemp("pelvis")
    write_pelvis(directory, "FFS", pixels=(60, 50), spacing_mm=(4.0, 4.0))
    return replace(load_case(directory), isocentre_mm=(-2.0, 3.0, -6.0))


@pytest.fixture(scope="module")
def scored(case):
    return score_angles(case, ANGLES)


@pytest.fixture(scope="module")
def output_directory(scored, tmp_path_factory):
    return scored.write(tmp_path_factory.mktemp("out"), ["dicom", "fluence", "matrad"])[0].parent


def plan_case(case, linac, **settings):
    config = PlanConfig(**settings)
    return plan_at_angles(replace(PlanningInputs.from_case(case, config), linac=linac), config, ANGLES)


def compute_rtplan_fluence(beam, monitor_units, x_mm, y_mm):
    """Return the fluence in MU of the RTPLAN `beam`, on cells `x_mm` by `y_mm` that lie within one leaf each."""
    points = beam.ControlPointSequence
    weights = [float(point.CumulativeMetersetWeight) for point in points]
    x_jaws, y_jaws, leaves = (
        np.array([point.BeamLimitingDevicePositionSequence[device].LeafJawPositions for point in points], dtype=float)
        for device in range(3)
    )
    centres_mm = (y_mm[1:] + y_mm[:-1]) / 2
    pairs = np.searchsorted(beam.BeamLimitingDeviceSequence[2].LeafPositionBoundaries, centres_mm) - 1
    leaves = leaves.reshape(-1, 2, 60)[..., pairs]
    opened, behind_leaves = simulate_leaf_motion(weights, leaves, np.stack([x_jaws, y_jaws], axis=1), x_mm, y_mm, 1.2)
    return monitor_units * (opened + 0.015 * behind_leaves)


def test_the_rtplan_alone_gives_the_fluence_maps_and_the_dose(scored, output_directory):
    rtplan, maps = pydicom.dcmread(output_directory / "rtplan.dcm"), np.load(output_directory / "fluence.npz")
    metersets = [float(use.BeamMeterset) for use in rtplan.FractionGroupSequence[0].ReferencedBeamSequence]
    beams = list(zip(rtplan.BeamSequence, metersets, strict=True))
    np.testing.assert_allclose(
        [compute_rtplan_fluence(*beam, maps["x_mm"], maps["y_mm"]) for beam in beams], maps["mu"], atol=0.3
    )
    summary, first = json.loads((output_directory / "plan.json").read_text()), rtplan.BeamSequence[0]
    assert summary["monitor_units"] == pytest.approx(sum(metersets)) == pytest.approx(summary["beam_on_s"] * 400 / 60)
    assert (first.TreatmentMachineName, first.ControlPointSequence[0].NominalBeamEnergy) == ("generic_6mv", 6)

    # An engine of its own, on narrower beamlets. Feet first, its view is the collimator's upside down.
    patient, frames = scored.patient, [scored.task.setup.candidates.frames[beam] for beam in scored.beams]
    narrow = Fidelity(2.5, None, 3.0, 1e-4, leaf_mm=5.0)
    engine = PencilBeam(patient, load_generic_machine(), frames, patient.voxels, narrow, CPU, 100, field_mm=(120, 80))
    mu = np.array(
        [
            compute_rtplan_fluence(*beam, engine.grid.get_edges_mm(0), engine.grid.get_edges_mm(1))[::-1, ::-1]
            for beam in beams
        ]
    )
    fluence = (
        mu
        * rtplan.FractionGroupSequence[0].NumberOfFractionsPlanned
        / Output().compute_mu_per_fluence(load_generic_machine())
    )
    dose_gy = (
        engine.build_operator(np.array([[0, 1, 2]]))
        .compute_dose(torch.tensor(fluence.reshape(1, 3, -1)).float())[0]
        .numpy()
    )
    assert np.abs(dose_gy - scored.dose_gy.flat[patient.voxels]).mean() < 0.2
    in_target = np.isin(patient.voxels, patient.drawn["PTV"])
    assert dose_gy[in_target].mean() == pytest.approx(scored.dose_gy.flat[patient.drawn["PTV"]].mean(), rel=0.002)


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="dciodvfy, of dicom3tools, is not installed")
def test_the_rtplan_passes_dciodvfy(output_directory):
    findings = subprocess.run(
        ["dciodvfy", output_directory / "rtplan.dcm"], capture_output=True, text=True, check=True
    ).stderr
    assert "RTPlan" in findings and "Error" not in findings


def test_the_matrad_workspace_holds_the_case_and_the_dose(scored, output_directory, case):
    again, workspace = (
        load_case(output_directory / "matrad.mat"),
        loadmat(output_directory / "matrad.mat", simplify_cells=True),
    )
    assert again.position == "FFS"
    for name in CYLINDERS:
        assert again.structures[name].centroid_mm == pytest.approx(case.structures[name].centroid_mm, abs=1.5)
    assert workspace["pln"]["propStf"]["gantryAngles"].tolist() == [0, 260, 115]
    target, dose_gy = workspace["cst"][0], workspace["resultGUI"]["physicalDose"].ravel(order="F")
    mean_gy = workspace["pln"]["numOfFractions"] * dose_gy[target[3].astype(int) - 1].mean()
    expected_gy = scored.dose_gy.flat[scored.patient.drawn["PTV"]].mean()  # a workspace has no partial volumes
    assert (target[1], target[2], mean_gy) == ("PTV", "TARGET", pytest.approx(expected_gy))


def test_sequencing_costs_little_and_can_be_turned_off(scored, case):
    assert scored.delivered_objective < scored.objective < scored.final.delivery.objective < 1.03 * scored.objective
    assert scored.final.delivery.ideal_objective == pytest.approx(scored.objective, rel=1e-4)
    ideal = plan_case(case, Linac(), sequence=False)
    assert ideal.monitor_units is None and ideal.summary()["dose"].startswith("ideal") and not ideal.final.notes
    np.testing.assert_allclose(ideal.dose_gy, scored.final.ideal_gy, atol=1e-3)
    assert 0.01 < np.abs(scored.dose_gy - ideal.dose_gy)[case.body].mean() < 0.5


def test_a_beam_beyond_the_collimator_raises(case):
    with pytest.raises(InputError, match=r"beam 0 needs a field of at least \d+ mm along Y.* covers 20 mm"):
        plan_case(case, Linac(replace(MILLENNIUM_120, leaves=((4, 5.0),))))


@pytest.mark.parametrize("family", ["penalty", "least_squares", "linear"])
def test_the_correction_lowers_the_cost_of_leakage(case, family):
    """The leaves are also twice as wide as the beamlets."""
    linac = Linac(replace(LEAKY.mlc, leaves=((40, 5.0 if family == "linear" else 10.0),)))
    leaky = plan_case(case, linac, objective=family)
    deliverer = DeliverySimulator(TracedBeams(leaky.scorer, leaky.beams), linac, leaky.final.ideal_normalisation)
    plain = deliverer.sequence_maps(deliverer.traced.to_maps(leaky.fluence))
    uncorrected = deliverer.traced.compute_objective(plain.dose_gy, deliverer.average_over_beamlets(plain))
    assert 0 < leaky.final.delivery.objective - leaky.objective < 0.9 * (uncorrected - leaky.objective)


def test_goals_that_ideal_fluence_only_just_meets_are_restored_and_only_an_infeasible_one_is_dropped(scored):
    patient, ideal_gy = scored.patient, scored.final.ideal_gy
    deliverer = DeliverySimulator(TracedBeams(scored.scorer, scored.beams), LEAKY, scored.final.ideal_normalisation)
    start = deliverer.sequence_with_correction(deliverer.traced.to_maps(scored.fluence), scored.scorer.solver.objective)

    def compute_metric(name, goal, dose_gy):
        return metrics.compute_goal_value(patient, name, goal, metrics.make_sample_getter(patient, dose_gy))

    requested = [("PTV", "D95", "at_least"), ("PTV", "D2", "at_most"), ("Rectum", "mean", "at_most")]
    requested += [("Bladder", "V20", "at_most"), ("Rectum", "D0.03cc", "at_most")]
    tight = [
        (name, Goal(metric=metric, **{side: compute_metric(name, Goal(metric=metric, **{side: 1}), ideal_gy)}))
        for name, metric, side in requested
    ]

    def check_met(sequenced, scale):
        return [metrics.GoalResult(*named, compute_metric(*named, scale * sequenced.dose_gy)).met for named in tight]

    assert not all(check_met(start, metrics.compute_normalisation(patient, start.dose_gy)))
    restored, scale = restore_goals(deliverer, start, tight, ideal_gy)
    assert all(check_met(restored, scale))
    means_gy = [compute_metric("PTV", Goal(metric="mean", at_least=1), each.dose_gy) for each in (restored, start)]
    assert means_gy[0] == pytest.approx(means_gy[1], rel=1e-5)  # J of the delivery is read before normalisation
    fluence_mu = np.array([deliverer.sequencer.compute_fluence_mu(parts) for parts in restored.fields])
    np.testing.assert_allclose(fluence_mu / deliverer.mu_per_fluence, restored.fluence, rtol=1e-5, atol=1e-9)
    assert all(
        check_met(*restore_goals(deliverer, start, [("Bladder", Goal(metric="max", at_most=0.1)), *tight], ideal_gy))
    )


def test_a_goal_that_transmission_makes_infeasible_is_reported():
    """The organ lies beside the field, where most of its dose comes through leaves that no jaw backs up."""
    patient = make_cylinder_patient(PENALTIES)
    x, _, z = get_voxel_coordinates_mm(patient.grid)
    organ = Structure.from_voxels(patient.grid, np.flatnonzero(patient.case.body & (x > 60) & (abs(z) < 10)))
    case = replace(patient.case, structures=patient.case.structures | {"Organ": organ}, isocentre_mm=(30, 0, 0))

    def plan_for(limit_gy):
        protocol = make_cylinder_patient(
            PENALTIES | {"Organ": {"goals": [{"metric": "mean", "at_most": limit_gy}]}}
        ).protocol
        protocol = protocol.model_copy(update={"limit_maximum": False})  # a single beam exceeds the default maximum
        linac = Linac(replace(LEAKY.mlc, jaws="y_only"))
        return plan_at_angles(PlanningInputs(case, protocol, load_generic_machine(), None, linac), PlanConfig(), [0])

    loose = plan_for(100)
    tight = plan_for(1.2 * metrics.check_goals(loose.patient, loose.final.ideal_gy)[-1].value)
    assert not tight.goals[-1].met and "ideal fluence meets it" in tight.goals[-1].verdict
    assert tight.structure_doses["PTV"]["d95_gy"] == pytest.approx(60, abs=0.01)
    assert any("no leaf sequence was found" in note for note in tight.all_notes)


def test_a_shift_moves_the_dose_the_other_way_in_the_patient(scored):
    """By one voxel along the phantom, which is the same on every slice."""
    patient, step_mm = scored.patient, scored.patient.grid.spacing_mm[2]
    shifted = scored.under_shifts(step_mm)
    for shift, slices in (("superior", -1), ("inferior", 1)):
        expected = metrics.check_goals(patient, np.roll(scored.dose_gy, slices, axis=2))
        values = [goal.results[shift].value for goal in shifted.goals]
        assert values == pytest.approx([goal.value for goal in expected], rel=0.01, abs=0.02, nan_ok=True)
    rectum = next(goal for goal in shifted.goals if goal.worst.structure == "Rectum" and goal.worst.value)
    assert rectum.worst_shift == "anterior"  # into the target's dose
    nominal = patient.sample_dose(scored.dose_gy, "PTV").compute_dvh(shifted.levels_gy)
    low, high = shifted.bands["PTV"]
    assert np.all((low <= nominal) & (nominal <= high)) and (nominal - low).max() > 5
    tiny = scored.under_shifts(1e-4).objectives.values()
    assert list(tiny) == pytest.approx([scored.delivered_objective] * 6, rel=5e-3)


def test_zero_shift_skips_robustness_and_an_excessive_shift_raises(scored):
    assert scored.under_shifts(0) is None
    for shift_mm in (-1, 31, float("nan")):
        with pytest.raises(InputError, match="shift_mm must be 0 to 30"):
            scored.under_shifts(shift_mm)


def test_a_plan_provides_its_curves_and_its_display(scored):
    levels_gy, percent = scored.dvhs()
    assert np.trapezoid(percent["PTV"], levels_gy) / 100 == pytest.approx(
        scored.structure_doses["PTV"]["mean_gy"], abs=0.1
    )
    for delivered, ideal in zip(scored.fluence_maps(), scored.fluence_maps(delivered=False), strict=True):
        assert delivered.mu.mean() == pytest.approx(ideal.mu.mean(), rel=0.05)
    html = scored._repr_html_()
    assert "0° 100° 245°" in html and scored.goals[0].label in html and "<style" not in html
    assert scored.patient.case.name not in repr(scored)  # a notebook stores that too
