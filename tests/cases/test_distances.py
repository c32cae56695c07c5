import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt

from beamzero.cases.geometry.distances import compute_distance_map_mm


@pytest.mark.parametrize(
    ("box", "fraction"), [(np.s_[3:9, 10:, :4], 0.05), (np.s_[:], 0.002), (np.s_[5:6, :1, -1:], 1)]
)
def test_distances_are_scipys(box, fraction):
    region, spacing_mm = np.zeros((17, 31, 23), dtype=bool), (3.9, 1.0, 2.5)
    region[box] = np.random.default_rng(0).random(region[box].shape) < fraction
    np.testing.assert_allclose(
        compute_distance_map_mm(region, spacing_mm), distance_transform_edt(~region, spacing_mm), 1e-14
    )
