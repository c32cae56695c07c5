"""Tests that a patient's fingerprint does not depend on the structures."""

import shutil
import tarfile

import numpy as np
import pytest
from dicom_writer import SLICES_MM, build_pelvis_rois, compute_pelvis_hu, write_pelvis

from beamzero.benchmarks.dicom_series import SyntheticRoi, make_cylinder
from beamzero.cases.cohort import compute_all_fingerprints, compute_fingerprint, load_case
from beamzero.cases.digest import compute_digest
from beamzero.scripts.main import main


@pytest.mark.parametrize("image", [compute_pelvis_hu, None], ids=["with a CT", "without"])
def test_the_fingerprint_depends_on_anatomy_and_not_on_structures(image, tmp_path):
    def compute_export_fingerprint(name, rois, image=image):
        write_pelvis(tmp_path / name, rois=rois, image=image)
        return compute_fingerprint(load_case(tmp_path / name))

    body, *others = build_pelvis_rois()
    outside = SyntheticRoi("Marker", make_cylinder((101.3, 80.7), (7, 7), SLICES_MM), "ORGAN")  # it widens the grid
    variants = {
        "plain": [body, *others],
        "deleted": [body, *others[:-1]],
        "added": [body, *others, outside],
        "renamed": [SyntheticRoi("External", body.contours, "EXTERNAL"), *others],
    }
    if image:
        variants["no body"] = others
    same = {compute_export_fingerprint(name, rois) for name, rois in variants.items()}
    thinner = SyntheticRoi("BODY", make_cylinder((0, 0), (89, 64), SLICES_MM), "EXTERNAL")
    other = compute_export_fingerprint(
        "other", [thinner, *others], image and (lambda x, y, z: compute_pelvis_hu(1.02 * x, y, z))
    )
    assert len(same) == 1 and other not in same


@pytest.mark.parametrize(
    ("source", "released_digest"),
    [
        ("dicom/breast", "40941115a527b90b"),
        ("dicom/raystation_phantom", "6238ee347e983a06"),
        ("cort/prostate", "96a8a7558b2f9f31"),
        ("matrad/tg119_small_matrad.mat", "b9e9dc8840afbc7e"),
        ("thorax/lung", "df03d440f4b1ae01"),
    ],
)
def test_the_digests_of_release_0_2_0_are_still_known(source, released_digest, data):
    assert released_digest in compute_all_fingerprints(load_case(data / source))


def test_a_training_patient_is_recognised_without_one_of_its_structures(data, tmp_path, capsys):
    with tarfile.open(data / "openkbp" / "train.tar.xz") as archive:
        for member in archive:  # the first patient only
            if member.isfile() and len(member.name.split("/")) > 2:
                patient = next(tmp_path.glob("train/*"), None)
                if patient and patient.name != member.name.split("/")[-2]:
                    break
                archive.extract(member, tmp_path, filter="data")
    renamed = shutil.move(patient, tmp_path / "train" / "new")
    (renamed / "PTV70.csv").rename(renamed / "PTV_7000.csv")
    next(path for path in renamed.iterdir() if "Parotid" in path.name).unlink()
    command = ["evaluate", f"cases={renamed.parent}", "methods=[policy]", "workers=1", f"out={tmp_path}/out"]
    assert main(command) == 2 and "training patients" in capsys.readouterr().err
    assert main([*command, "checkpoint=head_and_neck"]) == 0
    assert "used to choose the checkpoint" in capsys.readouterr().err


def test_a_digest_depends_on_shape_type_and_nesting():
    zeros = np.zeros(4, dtype=np.int32)
    values = [zeros, zeros.reshape(2, 2), zeros.view(np.float32), [[1], 2], [[1, 2]], [1, 2], "1", 1, None, {"a": 1}]
    assert len(set(map(compute_digest, values))) == len(values)
    with pytest.raises(TypeError):
        compute_digest(object())
