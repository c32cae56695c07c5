"""Writes a small synthetic pelvis as a DICOM export, with analytically known volumes and centroids."""

import numpy as np
import pydicom
import pytest
from pydicom import uid

from beamzero.benchmarks.dicom_series import (
    PATIENT_ID,
    Study,
    SyntheticRoi,
    make_cylinder,
    make_dataset,
    make_item,
    write_ct,
    write_structure_set,
)
from beamzero.cases.readers import read_case
from beamzero.errors import InputError

SLICES_MM = np.arange(-30.0, 31.0, 3.0)
BODY_RADII_MM = (90.0, 65.0)
BODY_CC = np.pi * np.prod(BODY_RADII_MM) * 63 / 1000
BONE_MM = (45.0, -25.0)  # a rod 10 mm in radius, left and anterior, so that any mirroring shows
# Name: centre, radius and half length in mm, and interpreted type.
CYLINDERS = {
    "PTV": ((10.0, -5.0), 18.0, 13.5, "PTV"),
    "Rectum": ((5.0, 30.0), 10.0, 22.5, "ORGAN"),
    "Bladder": ((0.0, -42.0), 14.0, 10.5, "ORGAN"),
    "Femoral Head Lt": ((60.0, 10.0), 14.0, 10.5, "ORGAN"),
    "Femoral Head Rt": ((-60.0, 10.0), 14.0, 10.5, "ORGAN"),
}


def compute_pelvis_hu(x, y, z):
    """Return the CT numbers at `x`, `y` and `z`, in mm, of a water ellipse with a bone rod above a couch."""
    hu = np.where(np.hypot(x / BODY_RADII_MM[0], y / BODY_RADII_MM[1]) < 1, 0, -1000)
    hu = np.where((np.abs(x) < 100) & (y > 74) & (y < 86), 50, hu)
    return np.where(np.hypot(x - BONE_MM[0], y - BONE_MM[1]) < 10, 900, hu)


SMALL_CT = (compute_pelvis_hu, SLICES_MM[:4], (60, 50), (4.0, 4.0))


def build_pelvis_rois(slices_mm=SLICES_MM):
    """Return the ROIs of the body and then of `CYLINDERS`, drawn on the z positions `slices_mm`."""
    rois = [SyntheticRoi("BODY", make_cylinder((0, 0), BODY_RADII_MM, slices_mm), "EXTERNAL")]
    for name, (centre, radius, half_length, kind) in CYLINDERS.items():
        drawn_on = [z for z in slices_mm if abs(z) < half_length]
        rois.append(SyntheticRoi(name, make_cylinder(centre, (radius, radius), drawn_on), kind))
    return rois


def write_pelvis(
    directory,
    position="HFS",
    rois=None,
    slices_mm=SLICES_MM,
    image=compute_pelvis_hu,
    pixels=(120, 100),
    spacing_mm=(2.0, 2.0),
    **ct_tags,
):
    """Write the CT slices and RS.dcm into `directory`, and return the `Study`. `image=None` omits the CT."""
    study = Study(position)
    if image is not None:
        write_ct(directory, study, image, slices_mm, pixels, spacing_mm, **ct_tags)
    write_structure_set(directory / "RS.dcm", study, build_pelvis_rois(slices_mm) if rois is None else rois)
    return study


def build_beam_item(
    gantry_deg, isocentre_mm=(10.0, -5.0, 0.0), couch_deg=0.0, rotation="NONE", delivery="TREATMENT", **tags
):
    """Return an item of BeamSequence with one control point."""
    start = make_item(
        GantryAngle=gantry_deg,
        GantryRotationDirection=rotation,
        PatientSupportAngle=couch_deg,
        IsocenterPosition=list(isocentre_mm),
    )
    return make_item(TreatmentDeliveryType=delivery, ControlPointSequence=[start], **tags)


def write_plan(path, study, beams, **tags):
    make_dataset(
        study,
        "RTPLAN",
        uid.RTPlanStorage,
        FrameOfReferenceUID=study.frame_uid,
        BeamSequence=list(beams),
        PatientSetupSequence=[make_item(PatientPosition=study.position)],
        ReferencedStructureSetSequence=[make_item(ReferencedSOPInstanceUID=study.structure_set_uid)],
        **tags,
    ).save_as(path, enforce_file_format=True)
    return path


def assert_is_pelvis(case):
    for name, (centre, radius, half_length, _) in CYLINDERS.items():
        structure, volume_cc = case.structures[name], np.pi * radius**2 * 2 * half_length / 1000
        assert structure.volume_cc == pytest.approx(volume_cc, rel=0.002)
        assert structure.centroid_mm == pytest.approx((*centre, 0), abs=0.02)
        assert len(structure.voxels) * case.grid.voxel_cc == pytest.approx(volume_cc, rel=0.03)
        assert case.grid.compute_points_mm(structure.voxels).mean(axis=0) == pytest.approx((*centre, 0), abs=0.7)
    assert case.body.sum() * case.grid.voxel_cc == pytest.approx(BODY_CC, rel=0.02)
    if case.hu is not None:
        bone_mm = case.grid.compute_points_mm(np.flatnonzero(case.hu > 450)).mean(axis=0)
        assert bone_mm[:2] == pytest.approx(BONE_MM, abs=0.7)
        assert not case.hu.flat[case.structures["PTV"].voxels].any()


def get_read_error(path):
    """Return the message of the InputError from reading `path`, and check that it does not identify the patient."""
    with pytest.raises(InputError) as error:
        read_case(path)
    message = str(error.value)
    assert "\n" not in message and "Madeup" not in message and PATIENT_ID not in message
    return message


def set_dicom_tags(path, **tags):
    """Set the attributes `tags` in the DICOM file `path`."""
    dataset = pydicom.dcmread(path)
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    dataset.save_as(path)


def build_prism(corners, slices_mm):
    """Return the polygon `corners` [n, 2] as one contour [n, 3] for each z in `slices_mm`."""
    return [np.array([(x, y, z) for x, y in corners], dtype=float) for z in slices_mm]


def build_square(x, y, half):
    """Return the corners of a square centred at (`x`, `y`) with the half width `half`."""
    return [(x - half, y - half), (x + half, y - half), (x + half, y + half), (x - half, y + half)]


def build_field_item(number=1, points=({}, {}), devices=None, boundaries_mm=(-20, -10, 0, 20), **tags):
    """Return a complete 6 MV item of BeamSequence. Each of `points` has the tags that its control point adds.

    `devices` are the first control point's positions by device type; a later point takes them as its key `devices`.
    """
    devices = devices or {"ASYMX": (-25, 25), "ASYMY": (-20, 20), "MLCX": (-20, -22, -24, 20, 22, 24)}
    start = {"GantryAngle": 0, "NominalBeamEnergy": 6, "IsocenterPosition": [10.0, -5.0, 0.0], "devices": devices}
    items = []
    for index, point in enumerate(points):
        point = {"CumulativeMetersetWeight": index} | (point if index else start | point)
        positions = [
            make_item(RTBeamLimitingDeviceType=device_type, LeafJawPositions=list(positions_mm))
            for device_type, positions_mm in point.pop("devices", {}).items()
        ]
        items.append(make_item(BeamLimitingDevicePositionSequence=positions, **point))
    definitions = [make_item(RTBeamLimitingDeviceType=d, LeafPositionBoundaries=list(boundaries_mm)) for d in devices]
    return make_item(BeamNumber=number, BeamLimitingDeviceSequence=definitions, ControlPointSequence=items, **tags)


def build_group_item(mu_by_beam, fraction_count=25):
    """Return an item of FractionGroupSequence with the monitor units `mu_by_beam`, by beam number."""
    references = [make_item(ReferencedBeamNumber=number, BeamMeterset=mu) for number, mu in mu_by_beam.items()]
    return make_item(NumberOfFractionsPlanned=fraction_count, ReferencedBeamSequence=references)
