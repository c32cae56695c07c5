"""The checks of a dose, against spheres in doses with known isodose radii."""

import numpy as np
import pytest
from phantoms import get_voxel_coordinates_mm, make_centred_grid

from beamzero.cases.case import Case
from beamzero.cases.geometry.structure import Structure
from beamzero.cases.patient import Patient
from beamzero.cases.protocols.goals import Goal
from beamzero.cases.protocols.protocol import Protocol
from beamzero.planning.goals.checks import check_dose, format_verdict
from beamzero.planning.goals.metrics import GoalResult, compute_dvh_levels_gy

GRID = make_centred_grid((121, 61, 61), 1.0)


def compute_radius_mm(centre_x_mm):
    x, y, z = get_voxel_coordinates_mm(GRID)
    return np.sqrt((x - centre_x_mm) ** 2 + y**2 + z**2)


def build_patient(masks, prescriptions_gy):
    rules = {name: {"role": "target", "prescription_gy": dose_gy} for name, dose_gy in prescriptions_gy.items()}
    structures = {name: Structure.from_voxels(GRID, np.flatnonzero(mask)) for name, mask in masks.items()}
    case = Case("spheres", GRID, structures, np.ones(GRID.shape, dtype=bool))
    return Patient(case, Protocol(name="spheres", structures=rules, skin_crop_mm=0))


def build_cone_gy(radius_mm, prescription_gy, isodose_mm):
    """A dose that falls linearly from 150% at the centre, through 100% at `isodose_mm`, to 50% at twice that."""
    return (prescription_gy * (1.5 - 0.5 * radius_mm / isodose_mm)).clip(0).astype(np.float32)


def test_each_lesion_has_its_own_indices_and_the_maximum_is_located():
    left, right = compute_radius_mm(-30), compute_radius_mm(30)
    patient = build_patient({"PTV_A": left < 8.1, "PTV_B": right < 10.1}, {"PTV_A": 24, "PTV_B": 18})
    dose_gy = build_cone_gy(left, 24, 10.1) + build_cone_gy(right, 18, 8.1)
    checks = check_dose(patient, dose_gy)
    for indices in checks.targets.values():  # one isodose is too large, and the other too small, by the same ratio
        assert indices.paddick_conformity == pytest.approx((8.1 / 10.1) ** 3, rel=0.03)
        assert indices.gradient_index == pytest.approx(8, rel=0.03)
    maximum = checks.maximum
    assert (maximum.dose_gy, maximum.percent, maximum.position_mm) == (36, 150, [-30, 0, 0])
    assert maximum.structures == ["PTV_A"] and not checks.maximum_outside_targets.structures
    assert checks.maximum_outside_targets.dose_gy == pytest.approx(24 * (1.5 - 0.5 * 8.1 / 10.1), abs=0.1)
    cones_gy_mm3 = np.pi / 3 * (36 * 30.3**3 + 27 * 24.3**3)
    assert checks.integral_dose_gy_l == pytest.approx(cones_gy_mm3 / 1e6, rel=0.01)
    assert compute_dvh_levels_gy(patient, dose_gy)[-1] > 36


def test_a_lower_level_conforms_together_with_the_boost_that_it_surrounds():
    radius_mm = compute_radius_mm(0)
    masks = {"PTV_High": radius_mm < 8, "PTV_Low": (radius_mm >= 8) & (radius_mm < 14)}
    dose_gy = np.select([radius_mm < 8, radius_mm < 14], [70, 56]).astype(np.float32)
    checks = check_dose(build_patient(masks, {"PTV_High": 70, "PTV_Low": 56}), dose_gy)
    assert [indices.paddick_conformity for indices in checks.targets.values()] == pytest.approx([1, 1])
    assert check_dose(build_patient(masks, {"PTV_High": 80}), dose_gy).targets["PTV_High"].gradient_index is None


def test_an_unrecognised_structure_in_a_high_dose_is_in_the_verdict_and_prevents_all_met():
    radius_mm, near, far = compute_radius_mm(0), compute_radius_mm(14) < 3, compute_radius_mm(25) < 3
    masks = {"PTV": radius_mm < 10, "Qwxy 1": near, "Qwxy 2": far, "GTV": radius_mm < 5}
    checks = check_dose(build_patient(masks, {"PTV": 20}), build_cone_gy(radius_mm, 20, 10))
    goals = [GoalResult("PTV", Goal(metric="D95", at_least=20), 20.0)]
    assert list(checks.unrecognised_gy) == ["Qwxy 1"] and format_verdict(goals, {}) == "1 of 1 met"
    verdict = format_verdict(goals, checks.unrecognised_gy)
    assert verdict.startswith("1 of 2 met, 1 not assessed; NOT RECOGNISED") and "Qwxy 1 (" in verdict
    assert checks.unrecognised_gy["Qwxy 1"] == pytest.approx(17, abs=0.3)  # 0.03 cc is a cap that ends 13 mm out
