"""The density of drawn lungs in a case without an image."""

import numpy as np
import pytest

from beamzero.cases.geometry.resample import RasterisedStructure
from beamzero.cases.geometry.structure import Grid, Structure
from beamzero.cases.readers.assemble import assemble_case
from beamzero.cases.readers.overrides import Override

GRID = Grid((40, 40, 10), (5.0, 5.0, 5.0), (-97.5, -97.5, -22.5))
X_MM, Y_MM, _ = np.meshgrid(*map(GRID.compute_centres_mm, range(3)), indexing="ij")


def build_cylinder(x_mm, radius_mm):
    return np.hypot(X_MM - x_mm, Y_MM) < radius_mm


LUNG, GTV, PTV, SECOND_PTV = (build_cylinder(*pair) for pair in ((40, 40), (30, 8), (30, 16), (62, 8)))


def build_case(masks, hu=None, overrides=None):
    masks = {"BODY": build_cylinder(0, 95)} | masks
    placed = {
        name: RasterisedStructure(Structure.from_voxels(GRID, np.flatnonzero(mask)), 0.0)
        for name, mask in masks.items()
    }
    return assemble_case("chest", GRID, placed, hu, overrides=overrides)


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({"Lung_L": LUNG}, LUNG),
        ({"Lungs": LUNG, "PTV": PTV}, LUNG & ~PTV),
        ({"Lt Lung": LUNG, "PTV": PTV, "GTV": GTV}, LUNG & ~GTV),
        ({"Lungs": LUNG, "PTV": PTV, "Tumor": GTV}, LUNG & ~GTV),
        ({"Lungs": LUNG, "PTV1": PTV, "GTV1": GTV, "PTV2": SECOND_PTV}, LUNG & ~GTV & ~SECOND_PTV),
        ({"Lung_LUL": LUNG & (Y_MM > 0), "Lung_LLL": LUNG & (Y_MM < 0)}, LUNG),
        (dict.fromkeys(("Heart_P", "Esophagus_P", "SpinalCord_P"), build_cylinder(-40, 9)) | {"Lung_L_P": LUNG}, LUNG),
        ({"Lungs-GTV": LUNG & ~GTV, "PTV": PTV, "GTV": GTV}, LUNG & ~GTV),
    ],
)
def test_lung_has_its_density_outside_the_narrowest_target(masks, expected):
    case = build_case(masks)
    assert np.array_equal(~np.isnan(case.density_override), expected)
    assert case.density_override[expected] == pytest.approx(0.26)
    assert "lung is given 0.26 times" in case.notes[-1]


def test_an_image_a_declared_density_or_a_target_name_takes_precedence():
    assert build_case({"Lungs": LUNG}, hu=np.where(build_cylinder(0, 95), 0, -1000)).density_override is None
    assert build_case({"PTV_Lung": PTV}).density_override is None
    case = build_case({"Lungs": LUNG, "Lung_L": PTV}, overrides={"Lungs": Override(0.4)})
    assert case.density_override[LUNG] == pytest.approx(0.4)
