from itertools import permutations

import numpy as np
import pytest

from beamzero.dose.geometry.candidates import Candidates, list_sphere_angles_deg
from beamzero.dose.geometry.frame import measure_arc_deg
from beamzero.errors import InputError

POSITIONS = ["HFS", "HFP", "FFS", "FFP"]
# As supplied matrices might have them: in no order, and with the couch turned. (gantry, couch)
SCATTERED = [(90, 270), (0, 0), (270, 0), (90, 90), (180, 0), (90, 0), (45, 270), (90, 45), (270, 315)]


def make_candidates(pairs, position="HFS"):
    return Candidates(*np.array(pairs, dtype=float).T, position)


def sphere():
    return make_candidates([(gantry, couch) for couch in range(-80, 90, 10) for gantry in range(5, 360, 10)])


@pytest.mark.parametrize("position", POSITIONS)
def test_on_a_ring_directions_agree_with_gantry_angles(position):
    rng = np.random.default_rng(0)
    ring = Candidates.from_gantry_angles([*range(0, 360, 10), 33.3, 34, 359.5], position)
    gantry_deg, count = ring.gantry_deg, len(ring)
    assert ring.separation_deg == pytest.approx(measure_arc_deg(gantry_deg[:, None], gantry_deg))
    for beam, turn_deg in enumerate(rng.uniform(-360, 360, count)):
        among = rng.permutation(count)[:20]
        expected = among[measure_arc_deg(gantry_deg[among], gantry_deg[beam] + turn_deg).argmin()]
        assert ring.find_rotated(beam, turn_deg, among) == expected
        assert ring.find_opposed(beam) == measure_arc_deg(gantry_deg, gantry_deg[beam] + 180).argmin()
        assert ring.find_mirrored(beam) == measure_arc_deg(gantry_deg, -gantry_deg[beam]).argmin()


def test_the_first_of_two_equally_near_candidates_wins():
    ring = Candidates.from_gantry_angles(np.arange(36) * 10.0)
    for beam in range(34):
        assert ring.find_rotated(beam, 15, np.array([beam + 2, beam + 1])) == beam + 2
        assert ring.find_rotated(beam, 15, np.array([beam + 1, beam + 2])) == beam + 1


@pytest.mark.parametrize("position", POSITIONS)
def test_opposed_and_mirrored_beams_take_the_couch_into_account(position):
    candidates = make_candidates(SCATTERED, position)
    opposed, mirrored = (
        {pair: SCATTERED[relative(beam)] for beam, pair in enumerate(SCATTERED)}
        for relative in (candidates.find_opposed, candidates.find_mirrored)
    )
    assert (opposed[90, 270], opposed[90, 0], opposed[0, 0]) == ((90, 90), (270, 0), (180, 0))
    assert (mirrored[90, 45], mirrored[90, 0], mirrored[45, 270]) == ((270, 315), (270, 0), (45, 270))


def test_either_side_keeps_to_the_heading_and_needs_both_sides():
    candidates = make_candidates([(90, 0), (96, 40), (96, 0), (84, 0), (90, 354), (90, 6)])
    assert candidates.sides[0].tolist() == [[2, 3], [4, 5]] and candidates.sides[2, 0].tolist() == [2, 2]
    assert Candidates.from_gantry_angles(np.arange(180) * 2.0).sides[0].tolist() == [[2, 178], [0, 0]]
    assert (Candidates.from_gantry_angles(np.arange(36) * 10.0).sides == np.arange(36)[:, None, None]).all()


def test_the_sphere_has_no_hole_and_no_direction_twice():
    sphere = Candidates.from_angles([*range(0, 360, 6), *list_sphere_angles_deg()])
    probes = np.random.default_rng(0).normal(size=(2000, 3))
    cosines = (probes @ sphere.directions.T).max(axis=1) / np.linalg.norm(probes, axis=1)
    assert np.degrees(np.arccos(cosines)).max() < 5
    assert np.sort(sphere.separation_deg, axis=1)[:, 1].min() > 4
    assert np.all((sphere.couch_deg <= 90) | (sphere.couch_deg >= 270))


def test_any_set_lists_its_beams_in_an_order_that_moves_the_couch_least():
    rng, sphere = np.random.default_rng(0), Candidates.from_angles([0, 90, *list_sphere_angles_deg()])
    for _ in range(10):
        couch_deg = sphere.couch_deg[np.sort(rng.choice(len(sphere), 5, replace=False))]
        turns_deg = np.where(couch_deg > 180, couch_deg - 360, couch_deg)
        assert np.abs(np.diff(turns_deg)).sum() == min(np.abs(np.diff(p)).sum() for p in permutations(turns_deg))


def test_neighbours_are_the_nearest_other_beams():
    candidates = sphere()
    distances_deg = np.take_along_axis(candidates.separation_deg, candidates.neighbours, axis=1)
    assert np.sort(distances_deg).tolist() == np.sort(candidates.separation_deg)[:, 1:7].tolist()
    assert set(Candidates.from_gantry_angles(np.arange(36) * 10.0).neighbours[0]) == {35, 0, 1}
    assert Candidates.from_gantry_angles([0]).neighbours.tolist() == [[0] * 6]


def test_a_pair_names_its_couch_angle_and_a_plain_number_means_zero():
    sphere = Candidates.from_angles([30, (30, 90), (30, -90)])
    assert [sphere.couch_deg[sphere.index_of([beam])[0]] for beam in (30, (30, 270), [390, 90])] == [0, 270, 90]
    with pytest.raises(InputError, match="couch angle 12"):
        sphere.index_of([(30, 12)])


@pytest.mark.parametrize("angles", [[[1, 2, 3]], ["ab"], [[0, np.nan]], [None], [True], [[[0, 1], 2]]])
def test_angles_that_are_neither_numbers_nor_pairs_raise(angles):
    with pytest.raises(InputError, match="pairs of gantry and couch"):
        Candidates.from_angles(angles)
