"""OpenKBP patients, and telling one case from a cohort."""

import shutil

import numpy as np
import pytest
from dicom_writer import SLICES_MM, write_pelvis

from beamzero.cases.readers import find_cases, read_case
from beamzero.errors import InputError


def test_openkbp_axes_are_lps_and_volumes_count_the_rows(openkbp):
    directory = openkbp / "pt_201"
    case = read_case(directory)
    at = {name: structure.centroid_mm for name, structure in case.structures.items()}
    assert at["LeftParotid"][0] > at["SpinalCord"][0] > at["RightParotid"][0]
    assert at["SpinalCord"][1] > at["Mandible"][1] and at["Brainstem"][2] > at["Larynx"][2]
    rows = len((directory / "PTV70.csv").read_text().splitlines()) - 1
    assert case.structures["PTV70"].volume_cc == pytest.approx(rows * 5.422**2 * 3 / 1000)
    assert np.median(case.hu.flat[case.structures["Brainstem"].voxels]) == pytest.approx(35, abs=15)


@pytest.mark.parametrize("name", ["pt_215", "pt_230", "pt_236"])
def test_the_body_holds_the_patient_but_not_the_couch(openkbp, name):
    case = read_case(openkbp / name)
    assert all(case.body.flat[structure.voxels].all() for structure in case.structures.values())
    assert case.body[np.abs(case.hu) < 100].mean() > 0.94
    assert (case.hu[case.body] < -700).sum() * case.grid.voxel_cc > 500  # the lungs
    # Beside the neck, only hardware lies more than 11 cm from the spinal cord.
    level = int(case.structures["Larynx"].centroid_mm[2] / case.grid.spacing_mm[2]) + 12
    x_mm = np.arange(128) * case.grid.spacing_mm[0] - case.structures["SpinalCord"].centroid_mm[0]
    beside = np.abs(x_mm) > 110
    assert (case.hu[beside, :, level] > -500).any() and not case.body[beside, :, level].any()


def test_the_known_faulty_patients_carry_a_note(openkbp):
    assert "SpinalCord is 543 cc" in read_case(openkbp / "pt_216").notes[0]
    assert "shifted" in read_case(openkbp / "pt_221").notes[0]
    assert read_case(openkbp / "pt_201").notes == ()


@pytest.fixture
def patient(openkbp, tmp_path):
    return shutil.copytree(openkbp / "pt_201", tmp_path / "pt_201")


def test_an_empty_mask_and_windows_line_ends_are_read(patient):
    volume_cc = read_case(patient).structures["PTV70"].volume_cc
    (patient / "Larynx.csv").write_text(",data\n")
    text = (patient / "PTV70.csv").read_text()
    (patient / "PTV70.csv").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (patient / "voxel_dimensions.csv").write_text('"5.422",\n"5.422",\n"3",\n,\n')
    case = read_case(patient / "ct.csv")
    assert (case.structures["Larynx"].volume_cc, case.structures["PTV70"].volume_cc) == (0, volume_cc)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("ct.csv", lambda text: text[: text.index("\n", len(text) * 3 // 4) + 1]),
        ("ct.csv", lambda text: text.replace("810.0", "nan")),
        ("ct.csv", lambda text: ",data\n"),
        ("PTV70.csv", lambda text: text[:-5]),
        ("PTV70.csv", lambda text: text + "2097152,\n"),
        ("PTV70.csv", lambda text: "\0" * 100),
        ("PTV70.csv", lambda text: text.replace("762046", "#VALUE!")),
        ("PTV70.csv", lambda text: ""),
        ("voxel_dimensions.csv", lambda text: "3\n3\n"),
        ("voxel_dimensions.csv", lambda text: "3\n3\n0\n"),
        ("voxel_dimensions.csv", lambda text: "3,9\n3,9\n2,5\n"),
    ],
)
def test_a_damaged_file_is_named(patient, name, damage):
    (patient / name).write_text(damage((patient / name).read_text()))
    with pytest.raises(InputError, match=f"pt_201.{name}"):
        read_case(patient)


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_a_cohort_lists_broken_patients_in_natural_order_without_strays(tmp_path):
    create_empty_files(tmp_path, "pt_10/ct.csv", "pt_2/ct.csv", "pt_3/readme.txt", "pt_4.mat")
    create_empty_files(tmp_path, "notes.txt", "stray.dcm", ".cache/ct.csv", "__MACOSX/pt_2/ct.csv")
    cases = find_cases(tmp_path)
    assert [path.name for path in cases] == ["pt_2", "pt_3", "pt_4.mat", "pt_10"]
    for path in cases:
        with pytest.raises(InputError, match=path.name):
            read_case(path)
    assert find_cases(cases[0]) == cases[:1] and find_cases(cases[2]) == [cases[2]]
    with pytest.raises(InputError, match=r"holds 3 cases \(pt_2, pt_4\.mat, pt_10\)"):
        read_case(tmp_path)


def test_image_directories_are_one_case_or_many_by_where_the_cts_are(tmp_path):
    create_empty_files(
        tmp_path, "one/image/ct.nii", "one/masks/PTV.nii", "many/a/ct.nii", "many/a/PTV.nii", "many/b/PTV.nii"
    )
    assert find_cases(tmp_path / "one") == [tmp_path / "one"]
    assert [path.name for path in find_cases(tmp_path / "many")] == ["a", "b"]


def test_dicom_directories_are_one_case_or_many_by_what_each_holds(tmp_path):
    write_pelvis(tmp_path / "a" / "CT", slices_mm=SLICES_MM[9:12])
    create_empty_files(tmp_path, "b/broken.dcm")
    assert find_cases(tmp_path) == [tmp_path / "a", tmp_path / "b"]
    assert read_case(tmp_path / "a").name == "a"
    (tmp_path / "a" / "RTSTRUCT").mkdir()
    (tmp_path / "a" / "CT" / "RS.dcm").rename(tmp_path / "a" / "RTSTRUCT" / "RS.dcm")
    assert find_cases(tmp_path / "a") == [tmp_path / "a"]
    shutil.copytree(tmp_path / "a", tmp_path / "c")
    assert [path.name for path in find_cases(tmp_path)] == ["a", "b", "c"]


def test_the_samples_are_cohorts(data):
    assert [len(find_cases(data / name)) for name in ("dicom", "matrad", "cort")] == [4, 3, 2]


@pytest.mark.parametrize("function", [read_case, find_cases])
def test_a_missing_or_caseless_path_is_refused(tmp_path, function):
    with pytest.raises(InputError, match="absent does not exist"):
        function(tmp_path / "absent")
    create_empty_files(tmp_path, "notes.txt", "pictures/a.png")
    with pytest.raises(InputError, match="holds no case"):
        function(tmp_path)
