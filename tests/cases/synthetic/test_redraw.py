"""Tests the random deformation of a patient's contours."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from phantoms import make_supplied_cylinder

from beamzero.cases.cohort import compute_fingerprint, load_case
from beamzero.cases.synthetic.redraw import redraw


@cache
def load_neck():
    """Return a head-and-neck case with two nested dose levels, marked as a real patient."""
    return replace(load_case("synthetic:head_and_neck:10"), synthetic=False, isocentre_mm=(0.0, 0.0, 0.0))


@cache
def redraw_neck(seed):
    return redraw(load_neck(), np.random.default_rng(seed))


@pytest.mark.parametrize("seed", range(4))
def test_contours_change_within_the_body_and_the_patient_stays_the_same(seed):
    old, new = load_neck(), redraw_neck(seed)
    assert new.hu is old.hu and new.body is old.body and compute_fingerprint(new) == compute_fingerprint(old)
    assert list(new.structures) == list(old.structures) and new.isocentre_mm is None and "redrawn" in new.notes[-1]
    for name, structure in new.structures.items():
        assert len(structure.voxels) and new.body.reshape(-1)[structure.voxels].all()
        assert np.array_equal(structure.voxels, old.structures[name].voxels) == (name == "Body"), name
        if name.endswith(("_L", "_R")):
            assert (structure.centroid_mm[0] > 0) == name.endswith("_L"), name
    boost, elective = (s.voxels for name, s in new.structures.items() if name.startswith("PTV"))
    assert np.isin(boost, elective).all()
    for nerve in ("SpinalCord", "Brainstem"):
        assert not np.isin(new.structures[nerve].voxels, elective).any()


def test_the_seed_determines_the_contours():
    name = next(iter(load_neck().structures))
    again = redraw(load_neck(), np.random.default_rng(0))
    assert all(np.array_equal(again.structures[n].voxels, s.voxels) for n, s in redraw_neck(0).structures.items())
    volumes_cc = [redraw_neck(seed).structures[name].volume_cc for seed in range(4)]
    assert max(volumes_cc) > 1.5 * min(volumes_cc)


def test_supplied_matrices_keep_their_contours():
    case = make_supplied_cylinder().case
    assert redraw(case, np.random.default_rng(0)) is case
