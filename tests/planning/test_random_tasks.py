"""Tasks drawn at random: each is valid and solvable, depends on its seed alone, and differs from the others."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from beamzero.cases.cohort import compute_fingerprint, load_case
from beamzero.cases.synthetic.sites import GENERATORS
from beamzero.dose.geometry.constraints import Constraints
from beamzero.errors import InputError
from beamzero.fmo.scorer import Scorer
from beamzero.planning.config import ProblemConfig
from beamzero.planning.random_tasks import Variety, draw_task

COPLANAR = Variety(noncoplanar=0)
load_cached_case = cache(load_case)


def summarise_task(task):
    setup, patient = task.setup, task.setup.patient
    beams = task.rules.beams, task.rules.allowed.tolist()
    return patient.protocol, patient.isocentre_mm.tolist(), setup.weights, setup.sample_seed, beams


@pytest.mark.parametrize(("seed", "site"), list(enumerate(GENERATORS)))
def test_a_draw_is_solved_to_a_dose_near_its_prescription(seed, site):
    task = draw_task(load_cached_case(f"synthetic:{site}:0"), seed, variety=Variety(noncoplanar=0.3, forbidden=0.6))
    beams, scorer, patient = task.rules.equispaced(), Scorer(task.setup), task.setup.patient
    assert task.rules.permits(beams) and task.rules.permits(task.rules.random(np.random.default_rng(0)))
    all_beams_score, one_beam_score = scorer.score([beams, beams[:1]])
    assert 0 < all_beams_score < one_beam_score < np.inf
    name, prescription_gy = max(patient.targets.items(), key=lambda target: target[1])
    dose_gy = (
        scorer.influence.build_operator(np.array([beams])).compute_dose(scorer.get_solution(beams).fluence)[0].numpy()
    )
    inside = np.isin(scorer.voxels.voxels, patient.drawn[name])
    assert np.median(dose_gy[inside]) == pytest.approx(prescription_gy, rel=0.15)


def test_draws_span_their_ranges():
    case = load_cached_case("synthetic:prostate:0")
    tasks = [draw_task(case, seed, variety=COPLANAR) for seed in range(30)]
    patients = [task.setup.patient for task in tasks]
    counts = {task.rules.beams for task in tasks}
    assert counts <= set(range(3, 13)) and len(counts) >= 8
    assert 3 <= sum(not task.rules.allowed.all() for task in tasks) <= 18
    assert len({max(patient.targets.values()) for patient in patients}) > 12
    assert len({patient.protocol.fractions for patient in patients}) > 2
    assert len({task.setup.sample_seed for task in tasks}) == 30
    shifts_mm = np.array([patient.isocentre_mm - patient.target_mm.mean(axis=0) for patient in patients])
    assert np.abs(shifts_mm).max() <= 8 and shifts_mm.std(axis=0).min() > 3
    weights = [task.setup.weights["Rectum"] for task in tasks]
    assert max(weights) > 50 * min(weights)
    assert len({patient.protocol.structures["Rectum"].goals for patient in patients}) > 12


def test_a_draw_depends_on_its_seed_alone_and_leaves_the_case_as_it_was():
    case = load_cached_case("synthetic:brain:0")
    first, other, again = (summarise_task(draw_task(case, seed, variety=COPLANAR)) for seed in (1, 2, 1))
    assert first == again != other


def test_the_settings_constraints_hold_in_every_draw():
    config = ProblemConfig(constraints=Constraints(forbidden=[[100, 140]], fixed=[30], min_separation_deg=20))
    variety = Variety(beams=(11, 12), noncoplanar=0, forbidden=1)
    for seed in range(6):
        rules = draw_task(load_cached_case("synthetic:brain:0"), seed, config, variety).rules
        angles_deg = rules.candidates.gantry_deg[list(rules.random(np.random.default_rng(seed)))]
        assert 30 in angles_deg and not ((angles_deg >= 100) & (angles_deg <= 140)).any()
        assert np.diff(angles_deg).min() >= 20


def test_the_fractions_choose_the_geometry_the_prescription_and_the_contours():
    case = replace(load_cached_case("synthetic:brain:0"), synthetic=False)
    original = draw_task(case, 0, variety=Variety(noncoplanar=0, prescribed=0, redrawn=0)).setup
    drawn = draw_task(case, 0, variety=Variety(noncoplanar=1, prescribed=1, redrawn=1)).setup
    assert original.candidates.coplanar and not drawn.candidates.coplanar
    name = next(iter(case.structures))
    assert f"_{max(original.patient.targets.values()):g}Gy_{original.patient.protocol.fractions}fx" in name
    assert drawn.patient.targets != original.patient.targets
    assert original.patient.case.structures[name] is case.structures[name]
    assert not np.array_equal(drawn.patient.case.structures[name].voxels, case.structures[name].voxels)
    assert compute_fingerprint(drawn.patient.case) == compute_fingerprint(case)


@pytest.mark.parametrize("invalid", [{"beams": (0, 5)}, {"beams": (9, 5)}, {"beams": (3, 21)}, {"forbidden": 1.5}])
def test_an_invalid_variety_is_refused(invalid):
    with pytest.raises(InputError, match="must"):
        Variety(**invalid)
