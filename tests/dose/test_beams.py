from itertools import combinations

import numpy as np
import pytest

from beamzero.dose.geometry.beams import BeamRules
from beamzero.dose.geometry.candidates import Candidates, list_sphere_angles_deg
from beamzero.dose.geometry.constraints import Constraints
from beamzero.dose.geometry.frame import measure_arc_deg
from beamzero.errors import InputError

RING = Candidates.from_gantry_angles(np.arange(180) * 2.0)


@pytest.mark.parametrize("seed", range(25))
def test_legal_moves_are_exactly_those_that_lead_to_a_permitted_set(seed):
    rng = np.random.default_rng(seed)
    candidates, beams = Candidates.from_gantry_angles(np.arange(15) * 24.0), int(rng.integers(2, 6))
    start, apart = 24.0 * rng.integers(1, 12), float(rng.choice([0, 30, 50, 72]))
    constraints = Constraints([[start, start + 50]], [0.0] * (seed % 2), apart)
    angles = candidates.gantry_deg
    truth = [
        set(s)
        for s in combinations(range(15), beams)
        if all(measure_arc_deg(angles[a], angles[b]) >= apart for a, b in combinations(s, 2))
        and not any(start <= angles[a] <= start + 50 for a in s)
        and (0 in s or not constraints.fixed)
    ]
    if not truth:
        with pytest.raises(InputError, match="do not fit"):
            BeamRules(candidates, beams, constraints)
        return
    rules = BeamRules(candidates, beams, constraints)
    assert [set(s) for s in combinations(range(15), beams) if rules.permits(s)] == truth
    chosen = list(rules.fixed)
    while len(chosen) < beams:
        expected = set().union(*(s for s in truth if s >= set(chosen))) - set(chosen)
        assert set(rules.next_beams(chosen)) == expected
        chosen.append(rng.choice(sorted(expected)))
    assert set(rules.equispaced()) in truth


def test_a_forbidden_sector_may_pass_through_zero():
    forbidden = Constraints([[350, 10]]).mask_forbidden(RING.gantry_deg)
    assert RING.gantry_deg[forbidden].tolist() == [0, 2, 4, 6, 8, 10, 350, 352, 354, 356, 358]


def test_equispaced_beams_start_at_zero_or_at_the_fixed_beam():
    assert RING.gantry_deg[list(BeamRules(RING, 5, Constraints()).equispaced())].tolist() == [0, 72, 144, 216, 288]
    assert RING.gantry_deg[list(BeamRules(RING, 3, Constraints(fixed=[10])).equispaced())].tolist() == [10, 130, 250]


@pytest.mark.parametrize(
    ("beams", "constraints", "message"),
    [
        (181, Constraints(), "only 180 candidates"),
        (21, Constraints(), "1 to 20"),
        (5, Constraints([[0, 20]], [10]), "forbidden"),
        (5, Constraints(fixed=[10, 20], min_separation_deg=15), "closer"),
        (1, Constraints(fixed=[10, 20]), "only 1"),
        (5, Constraints([[0, 360]]), "do not fit"),
    ],
)
def test_impossible_rules_are_named(beams, constraints, message):
    with pytest.raises(InputError, match=message):
        BeamRules(RING, beams, constraints)


@pytest.mark.parametrize("seed", range(30))
def test_on_the_sphere_legal_moves_always_end_in_a_set_that_obeys_the_constraints(seed):
    rng = np.random.default_rng(seed)
    sphere = Candidates.from_angles([*range(0, 360, 30), *rng.permutation(list_sphere_angles_deg())[:60]])
    beams, apart, planes = int(rng.integers(2, 8)), float(rng.choice([0, 25, 45])), rng.choice([1, 2, 3, None])
    constraints = Constraints([[100, 110]], [0] * (seed % 2), apart, True, [[300, 330]], planes)
    rules = BeamRules(sphere, min(beams, 6) if apart > 30 else beams, constraints)
    for chosen in map(list, [rules.equispaced(), *(rules.random(rng) for _ in range(10))]):
        couch_deg, cosines = sphere.couch_deg[chosen], sphere.directions[chosen] @ sphere.directions[chosen].T
        assert len(set(chosen)) == rules.beams and len(set(couch_deg)) <= (planes or beams)
        assert not np.any((couch_deg >= 300) & (couch_deg <= 330))
        assert np.all(cosines[np.triu_indices(len(chosen), 1)] <= np.cos(np.radians(apart)) + 1e-4)
        last = chosen.pop()
        assert set(rules.next_beams(chosen)) == {b for b in range(len(sphere)) if rules.permits((*chosen, b))} or (
            last in rules.fixed
        )


def test_a_limit_on_couch_angles_skips_a_plane_with_too_few_beams():
    sphere = Candidates.from_angles([0, 90, 180, (30, 30), (60, 30), (30, 60), (60, 60), (90, 60)])
    rules = BeamRules(sphere, 3, Constraints(max_couch_angles=1))
    assert set(sphere.couch_deg[rules.next_beams([])]) == {0, 60}
    with pytest.raises(InputError, match="max_couch_angles=1"):
        BeamRules(sphere, 4, Constraints(max_couch_angles=1))
    with pytest.raises(InputError, match="more couch angles"):
        BeamRules(sphere, 3, Constraints(fixed=[0, [30, 30]], max_couch_angles=1))
