"""The evaluator of mixed tasks: allowances, continuation, and independence of the other requests."""

import pytest
from phantoms import LINEAR, PENALTIES, SETS, make_cylinder_patient, make_phantom_scorer

from beamzero.fmo.evaluator import SolveRequest, evaluate_requests
from beamzero.threads import use_thread_count

VOXELWISE = PENALTIES | {"Organ": {"penalties": PENALTIES["Organ"]["penalties"][:2]}}


def build_scorer(rules=VOXELWISE, family="penalty"):
    return make_phantom_scorer(make_cylinder_patient(rules, smoothing=0.2), family)


@pytest.mark.parametrize("rules", [VOXELWISE, PENALTIES], ids=["compiled", "torch"])
def test_a_continued_solve_ends_exactly_where_an_uninterrupted_one_does(rules):
    paused, uninterrupted = build_scorer(rules), build_scorer(rules)
    (expected,) = uninterrupted.score(SETS[:1])
    (first,), (second,) = (evaluate_requests([SolveRequest(paused, SETS[0], 4)]) for _ in range(2))
    assert first.upper > second.upper > expected and second.lower < second.upper and not paused.scores
    assert paused.score(SETS[:1]) == expected
    assert paused.iterations == uninterrupted.iterations and not paused.unfinished


def test_an_allowance_covers_as_many_iterations_as_it_names():
    at_once, in_parts = build_scorer(PENALTIES), build_scorer(PENALTIES)
    parts = [evaluate_requests([SolveRequest(in_parts, SETS[0], 4)]) for _ in range(3)]
    assert evaluate_requests([SolveRequest(at_once, SETS[0], 12)]) == parts[-1] != parts[-2]


@pytest.mark.parametrize("thread_count", [1, 3])
def test_mixed_tasks_and_set_sizes_get_the_scores_that_they_get_alone(thread_count):
    def build_requests():
        scorers = build_scorer(), build_scorer(family="least_squares"), build_scorer(PENALTIES)
        return [SolveRequest(scorer, beams) for beams in (SETS[0], (1, 3, 6, 9)) for scorer in scorers]

    expected = [scorer.score([beams])[0] for scorer, beams, _ in build_requests()]
    with use_thread_count(thread_count):
        assert [bounds[:2] for bounds in evaluate_requests(build_requests())] == [(j, j) for j in expected]


def test_a_solver_that_cannot_pause_converges_and_an_allowance_must_be_positive():
    scorer = make_phantom_scorer(make_cylinder_patient(LINEAR), "linear", tolerance=1e-2)
    (bounds,) = evaluate_requests([SolveRequest(scorer, SETS[0], 1)])
    assert bounds.lower == bounds.upper == scorer.scores[SETS[0]]
    with pytest.raises(ValueError, match="allowance must be positive, not 0"):
        evaluate_requests([SolveRequest(scorer, SETS[1], 0)])
