from dicom_writer import build_pelvis_rois, write_pelvis

from beamzero.scripts.crossval import assign_folds


def test_cases_that_share_a_ct_share_a_fold(tmp_path):
    write_pelvis(tmp_path / "first")
    write_pelvis(tmp_path / "boost", rois=build_pelvis_rois()[:-1])
    sources = [str(tmp_path / "first"), "synthetic:1", str(tmp_path / "boost"), str(tmp_path / "missing")]
    for seed in range(3):
        folds = assign_folds(sources, 3, seed)
        assert folds[0] == folds[2] and set(folds) == {0, 1, 2}
