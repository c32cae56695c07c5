"""The data of the report's viewer: the limits on its size, and the structures' colours."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from matplotlib.colors import to_rgb

from beamzero import load_case
from beamzero.cases.geometry.structure import Structure
from beamzero.cases.patient import Patient
from beamzero.cases.protocols.protocol_file import load_protocol
from beamzero.reports.colours import extend_colours
from beamzero.reports.figures import ORGAN_COLOURS, TARGET_COLOURS
from beamzero.reports.viewer import structures
from beamzero.reports.viewer.volumes import choose_slice_indices


@pytest.fixture(scope="module")
def patient():
    return Patient(load_case("synthetic:7"), load_protocol("prostate"))


@pytest.mark.parametrize("reduction", [1, 2, 3, 200])
def test_subsampling_meets_the_limit_and_retains_the_targets_longest(patient, reduction):
    required_voxel, max_voxel_count = patient.voxels[[1234]], len(patient.voxels) // reduction
    is_stored = np.zeros(patient.grid.shape, dtype=bool)
    is_stored[np.ix_(*choose_slice_indices(patient, required_voxel, max_voxel_count))] = True
    assert max_voxel_count / 4 < is_stored.flat[patient.voxels].sum() <= max_voxel_count
    assert is_stored.flat[required_voxel].all()
    assert is_stored.flat[patient.voxels].all() == (reduction == 1)
    assert is_stored.flat[patient.target_voxels].all() == (reduction < 200)


def test_masks_over_the_limit_are_omitted_but_their_structures_remain(patient, monkeypatch):
    case = patient.case
    scattered = Structure.from_voxels(case.grid, patient.voxels[::2])
    patient = Patient(replace(case, structures={"scattered": scattered, **case.structures}), patient.protocol)
    monkeypatch.setattr(structures, "MAX_BOUNDARY_COUNT", len(scattered.voxels))
    data = structures.encode_structures(patient, [np.ones(case.grid.shape, dtype=np.float32)], {})
    assert [record["name"] for record in data["structures"]] == list(patient.case.structures)
    assert [record["name"] for record in data["structures"] if not np.ptp(record["boundaryRange"])] == ["scattered"]


def test_central_voxel_of_a_hollow_structure_is_inside_it():
    ring = np.array([(x, y, 0) for x in range(5) for y in range(5) if {x, y} & {0, 4}])
    assert structures.find_central_voxel(ring.T) in ([0, 2, 0], [2, 0, 0], [2, 4, 0], [4, 2, 0])


def test_colours_never_repeat_and_added_ones_are_far_from_all_others():
    palette = {colour: colour for colour in (*TARGET_COLOURS, *ORGAN_COLOURS)}
    colours = extend_colours(palette, map(str, range(490)))
    assert palette.items() <= colours.items() and len(set(colours.values())) == len(palette) + 490
    for first, second in combinations(list(colours.values())[:30], 2):
        assert second in palette or np.linalg.norm(np.subtract(to_rgb(first), to_rgb(second))) > 0.2
