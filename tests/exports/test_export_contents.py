"""The exports describe what the dose was computed with: bolus, machine, dose levels, densities and names."""

import csv
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from dicom_writer import SLICES_MM, build_pelvis_rois, build_prism, build_square, write_pelvis
from scipy.io import loadmat
from small import make_plan_config, plan_at_angles

from beamzero.benchmarks.dicom_series import SyntheticRoi
from beamzero.cases.cohort import load_case
from beamzero.evaluation.results import escape_csv_cell
from beamzero.exports.dicom import DicomExport
from beamzero.exports.kinds import write_dvh
from beamzero.exports.matrad import write_matrad
from beamzero.planning.task import PlanningInputs

AWKWARD_NAMES = ["Aid\\Left", 'Aid, "2"', "Hüftkopf; ü"]


def build_box(name, x_mm, y_mm, interpreted_type="ORGAN", **attributes):
    return SyntheticRoi(
        name, build_prism(build_square(x_mm, y_mm, 12), SLICES_MM[5:16]), interpreted_type, **attributes
    )


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """A plan without a leaf sequence, with two dose levels, a bolus and two density overrides."""
    directory = tmp_path_factory.mktemp("case")
    rois = [
        *build_pelvis_rois(),
        build_box("PTV_Nodes", -30, -20, "PTV", number=20),
        build_box("Wax", 96, 0, "BOLUS", number=21, density=1.0),
        build_box("Gas", 45, -30, number=22, density=0.465),
        build_box("Metal", 35, 35, number=23, density=4.5),
        *(build_box(name, -30, 35, number=number) for number, name in enumerate(AWKWARD_NAMES, start=30)),
    ]
    write_pelvis(directory, rois=rois, pixels=(60, 50), spacing_mm=(4.0, 4.0))
    config = make_plan_config(sequence=False, prescription={"PTV": 70, "PTV_Nodes": 56})
    return plan_at_angles(PlanningInputs.from_case(load_case(directory), config), config, [0, 120])


def export_rtplan(plan, directory):
    DicomExport(plan).write_plan(directory / "rtplan.dcm", with_dose=False)
    return pydicom.dcmread(directory / "rtplan.dcm")


def test_each_beam_has_the_bolus_the_machine_and_the_energy(plan, tmp_path):
    beams = export_rtplan(plan, tmp_path).BeamSequence
    assert len(beams) == 2
    for beam in beams:
        assert beam.NumberOfBoli == 1 and [bolus.ReferencedROINumber for bolus in beam.ReferencedBolusSequence] == [21]
        assert (beam.TreatmentMachineName, beam.ControlPointSequence[0].NominalBeamEnergy) == ("generic_6mv", 6)


def test_rtplan_lists_every_dose_level_with_its_roi(plan, tmp_path):
    levels = [
        (reference.DoseReferenceNumber, reference.ReferencedROINumber, reference.TargetPrescriptionDose)
        for reference in export_rtplan(plan, tmp_path).DoseReferenceSequence
    ]
    assert levels == [(1, 2, 70), (2, 20, 56)]


def test_without_a_structure_set_rtplan_names_the_bolus_and_references_no_roi(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(plan.patient, "case", replace(plan.patient.case, dicom_source=None))
    rtplan = export_rtplan(plan, tmp_path)
    assert rtplan.BeamSequence[0].NumberOfBoli == 0 and "Wax" in rtplan.BeamSequence[0].BeamDescription
    assert not any(element.keyword == "ReferencedROINumber" for element in rtplan.iterall())


# In the default table, 0.465 lies halfway from -1000 HU (0) to -100 HU (0.93), and 4.5 is 1.9 above 3000 HU (2.6).
@pytest.mark.parametrize(
    ("point_mm", "expected_hu"), [((102, 0), 0), ((45, -30), -550), ((35, 35), 4900), ((10, -5), 0), ((0, -80), -1000)]
)
def test_matrad_ct_numbers_hold_the_density_overrides(plan, tmp_path, point_mm, expected_hu):
    write_matrad(plan, tmp_path / "matrad.mat")
    ct = loadmat(tmp_path / "matrad.mat", simplify_cells=True)["ct"]
    x, y, z = (np.abs(ct[axis] - value).argmin() for axis, value in zip("xyz", (*point_mm, 0), strict=True))
    assert ct["cubeHU"][y, x, z] == pytest.approx(expected_hu, abs=0.1)


def test_a_formula_is_escaped_and_stays_distinct_from_a_name_that_looks_escaped():
    assert list(map(escape_csv_cell, ["=1+1", "'=1+1", " -5mm", "'Eye'"])) == ["'=1+1", "''=1+1", "' -5mm", "'Eye'"]


def test_dvh_header_keeps_structure_names(plan, tmp_path):
    write_dvh(plan, tmp_path / "dvh.csv")
    with (tmp_path / "dvh.csv").open(newline="", encoding="utf-8") as file:
        assert set(AWKWARD_NAMES) < set(next(csv.reader(file)))
