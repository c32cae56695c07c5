"""The collision model against geometry worked out by hand, and against a dense cloud of points."""

import numpy as np
import pytest
from phantoms import get_voxel_coordinates_mm, load_generic_machine, make_centred_grid, make_phantom_patient

from beamzero import InputError
from beamzero.cases.geometry.structure import Grid
from beamzero.dose.geometry.beams import Constraints
from beamzero.dose.geometry.candidates import Candidates, list_sphere_angles_deg
from beamzero.dose.geometry.collisions import CollisionModel
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.machine.model import Clearance
from beamzero.planning.config import ProblemConfig
from beamzero.planning.directions import select_candidate_beams

POSITIONS = ("HFS", "HFP", "FFS", "FFP")
GRID = make_centred_grid((60, 32, 41), 8.0)
X, Y, Z = get_voxel_coordinates_mm(GRID)
TRUNK = np.hypot(X / 232, Y / 120) < 1
SPHERE = Candidates.from_angles([*range(0, 360, 6), *list_sphere_angles_deg()])


def make_patient(body, target_mm=(0, 0, 0), position="HFS"):
    target = np.sqrt((X - target_mm[0]) ** 2 + (Y - target_mm[1]) ** 2 + (Z - target_mm[2]) ** 2) < 20
    return CollisionModel(make_phantom_patient(GRID, body, {"PTV": target}, position=position))


def get_directions(*angles_deg, position="HFS"):
    return np.array([BeamFrame(*pair, position).direction for pair in angles_deg])


def test_the_head_meets_a_trunk_that_goes_on_where_a_dense_cloud_of_points_says():
    turns, heights_mm = np.meshgrid(np.radians(np.arange(0, 360, 3)), np.arange(-1100, 1100, 8))
    skin_mm = np.column_stack([232 * np.cos(turns.ravel()), 120 * np.sin(turns.ravel()), heights_mm.ravel()])

    def detect_collisions(margin_mm):
        along_mm = (skin_mm @ direction for direction in SPHERE.directions)
        squared = np.sum(skin_mm**2, axis=1)
        return np.array([np.any((a > 415 - margin_mm) & (squared - a**2 < (380 + margin_mm) ** 2)) for a in along_mm])

    found = make_patient(TRUNK).mask_patient_collisions(SPHERE.directions, Clearance())
    assert np.all(found >= detect_collisions(22)) and np.all(found <= detect_collisions(38)) and 400 < found.sum() < 900


@pytest.mark.parametrize("position", POSITIONS)
def test_the_couch_is_under_the_patient_however_they_lie(position):
    angles_deg, surroundings = [(0, 0), (90, 0), (180, 0), (30, 90), (150, 90)], make_patient(TRUNK, position=position)
    detect_collisions = surroundings.mask_couch_collisions(get_directions(*angles_deg, position=position), Clearance())
    assert detect_collisions.tolist() == [False, False, False, False, True]


def test_a_lateral_isocentre_brings_the_far_edge_of_the_couch_into_the_ring():
    # The far lower edge is 265 + 120 mm to the right and 170 mm down: 421 mm away, at gantry 246°.
    surroundings, ring = make_patient(TRUNK, (120, 0, 0)), get_directions((246, 0), (114, 0))
    assert surroundings.mask_couch_collisions(ring, Clearance()).tolist() == [True, False]
    assert not surroundings.mask_couch_collisions(ring, Clearance(couch_width_mm=400)).any()
    assert not surroundings.mask_couch_collisions(ring, Clearance(head_face_mm=470)).any()


@pytest.mark.parametrize("air_beyond", [False, True])
def test_a_beam_through_a_cut_end_of_the_scan_is_excluded(air_beyond):
    # From the target's top, 24 mm under the cut, an anterior ray leaves the skin in time if it rises by under 11°.
    top_mm = 124 if air_beyond else 164
    surroundings = make_patient(TRUNK & (top_mm > Z), (0, 0, top_mm - 44))
    lost = surroundings.mask_unscanned_entries(
        get_directions((0, 0), (6, 270), (18, 270), (90, 270), (342, 270)), 1000.0
    )
    assert lost.tolist() == [False, False, True, True, False]


def test_a_whole_head_is_open_to_a_vertex_beam_but_its_body_goes_on_below():
    head = (np.sqrt((X / 75) ** 2 + (Y / 95) ** 2 + (Z / 110) ** 2) < 1) | ((np.hypot(X, Y) < 55) & (Z < 0))
    whole, cut, axial = make_patient(head), make_patient(head & (Z < 60)), get_directions((90, 270), (90, 90))
    assert whole.mask_patient_collisions(axial, Clearance()).tolist() == [False, True]
    assert whole.mask_unscanned_entries(axial, 1000.0).tolist() == [False, True]
    assert cut.mask_unscanned_entries(axial, 1000.0).all()
    assert not whole.mask_couch_collisions(axial[:1], Clearance()).any()
    assert make_patient(head, position="FFS").mask_couch_collisions(axial[:1], Clearance()).all()


@pytest.mark.parametrize("slice_mm", [1.0, 3.0, 5.0])
def test_a_head_that_closes_in_a_cap_at_the_last_slice_keeps_its_vertex_beam(slice_mm):
    def is_vertex_excluded(top_mm):
        slice_count = int((top_mm + 40) / slice_mm)
        grid = Grid(
            (44, 44, slice_count), (4.0, 4.0, slice_mm), (-86.0, -86.0, top_mm - (slice_count - 0.5) * slice_mm)
        )
        radius_mm = np.linalg.norm(get_voxel_coordinates_mm(grid), axis=0)
        surroundings = CollisionModel(make_phantom_patient(grid, radius_mm < 80, {"PTV": radius_mm < 15}))
        return surroundings.mask_unscanned_entries(get_directions((90, 270)), 1000.0)[0]

    assert [is_vertex_excluded(top_mm) for top_mm in (80, 78, 70, 50)] == [False, False, True, True]


def test_coplanar_and_noncoplanar_geometries_exclude_the_same_beams():
    def select_beams(target_x_mm, explicit_deg=(), **settings):
        patient = make_phantom_patient(GRID, TRUNK, {"PTV": np.sqrt((X - target_x_mm) ** 2 + Y**2 + Z**2) < 20})
        return select_candidate_beams(patient, load_generic_machine(), ProblemConfig(**settings), explicit_deg)

    ring, sphere = select_beams(120), select_beams(120, geometry="noncoplanar").candidates
    assert len(ring.candidates) == 180 and ring.excluded[246 // 2] and "would collide" in ring.notes[0]
    assert ring.candidates.gantry_deg[~ring.excluded].tolist() == sphere.gantry_deg[sphere.couch_deg == 0].tolist()
    assert not select_beams(0).excluded.any() and not select_beams(0).notes and not select_beams(120, [0, 114]).notes
    assert "beam 246 would collide with the couch, so do not rely" in select_beams(120, [246]).notes[0]
    with pytest.raises(InputError, match="beam 246 would collide"):
        select_beams(120, constraints=Constraints(fixed=[246]))
