from dataclasses import replace

import numpy as np
import pytest
import torch
from phantoms import (
    CANDIDATES,
    PENALTIES,
    get_voxel_coordinates_mm,
    load_generic_machine,
    make_centred_grid,
    make_phantom_patient,
)

from beamzero.dose.geometry.candidates import Candidates
from beamzero.fmo.scorer import Setup
from beamzero.legacy.ring_features import (
    FEATURE_COUNT,
    NODE_ANGLES_DEG,
    NODE_COUNT,
    STATISTIC_COUNT,
    STATISTIC_NAMES,
    VOXEL_COUNT,
    encode_anatomy,
)
from beamzero.legacy.ring_network import mirror_ring


def create_asymmetric_setup(side):
    """A target under the skin of one side (1 is the left), in front of an organ. Every voxel is encoded."""
    grid = make_centred_grid((34, 28, 12), 6.0)
    x, y, z = get_voxel_coordinates_mm(grid)
    x = side * x
    target = np.sqrt((x - 58) ** 2 + (y + 17) ** 2 + (z - 4) ** 2) < 25
    target |= np.sqrt((x - 20) ** 2 + (y + 40) ** 2 + z**2) < 14
    body = np.hypot(x / 95, y / 75) < 1
    patient = make_phantom_patient(
        grid, body, {"PTV": target & body, "Organ": np.hypot(x - 40, y - 20) < 18}, PENALTIES
    )
    assert len(patient.voxels) < VOXEL_COUNT
    return Setup(patient, load_generic_machine(), CANDIDATES, patient.protocol.get_weights())


@pytest.fixture(scope="module")
def features():
    return {side: encode_anatomy(create_asymmetric_setup(side)) for side in (1, -1)}


@pytest.mark.parametrize("name", STATISTIC_NAMES)
def test_mirroring_the_patient_reverses_the_ring(features, name):
    column = STATISTIC_NAMES.index(name)
    original, other = (features[side][:, [column, STATISTIC_COUNT + column]] for side in (1, -1))
    assert mirror_ring(torch.from_numpy(other)[None])[0].numpy() == pytest.approx(original, abs=1e-3)
    assert np.abs(other - original).max() > 0.05


def test_the_target_is_shallowest_from_its_own_side(features):
    assert features[1].shape == (NODE_COUNT, FEATURE_COUNT) == (60, 56)
    depth, shallow = (features[1][:, STATISTIC_NAMES.index(name)] for name in ("target_depth", "shallow_target"))
    assert 30 < NODE_ANGLES_DEG[depth.argmin()] < 90 and 30 < NODE_ANGLES_DEG[shallow.argmax()] < 120


def test_features_do_not_depend_on_how_the_patient_lies_or_the_scale_of_the_weights(features):
    setup = create_asymmetric_setup(1)
    setup.patient.case = replace(setup.patient.case, position="FFP")
    heavier = {name: 8 * weight for name, weight in setup.weights.items()}
    setup = replace(setup, candidates=Candidates.from_gantry_angles([0, 90], "FFP"), weights=heavier)
    assert encode_anatomy(setup) == pytest.approx(features[1], abs=1e-4)
