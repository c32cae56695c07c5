"""The rules of the game, and the lists of sets, against enumeration."""

from itertools import combinations

import numpy as np
import pytest

from beamzero.dose.geometry.beams import BeamRules, hash_sets, pad_rows, to_beam_set, unpad_sets
from beamzero.dose.geometry.candidates import Candidates
from beamzero.dose.geometry.constraints import Constraints
from beamzero.game.beam_game import BeamGame, compute_payoff
from beamzero.game.set_batch import rank_in_groups, select_diverse_rows

RING, COARSE_RING = (Candidates.from_gantry_angles(np.arange(0, 360, step)) for step in (30, 60))
RULES = [
    BeamRules(RING, 5, Constraints([[100, 160]], [30])),
    BeamRules(COARSE_RING, 2, Constraints()),
    BeamRules(RING, 3, Constraints([], [], 100)),
    BeamRules(RING, 2, Constraints([[80, 100]], [30], 50)).replace_beam_count(4),
]
GAME = BeamGame(RULES)
FULL_SETS = [[*map(set, filter(each.permits, combinations(range(len(each.candidates)), each.beams)))] for each in RULES]


def list_successors(task, state):
    if len(state) == RULES[task].beams:
        return {to_beam_set(beams) for beams in FULL_SETS[task] if len(beams - set(state)) == 1}
    return {
        to_beam_set({*state, beam}) for beams in FULL_SETS[task] if beams > set(state) for beam in beams - set(state)
    }


@pytest.mark.parametrize("seed", range(5))
def test_the_legal_actions_of_random_games_lead_to_exactly_the_permitted_successors(seed):
    rng, tasks = np.random.default_rng(seed), np.array([0, 1, 2, 3, 0, 3])
    states, candidates = (
        GAME.initial_states[tasks],
        pad_rows([rng.permutation(len(RULES[t].candidates)) for t in tasks]),
    )
    assert GAME.is_simple.tolist() == [True, True, False, False]
    for _ in range(7):
        owners, rows, columns = np.nonzero(legal := GAME.get_legal_actions(tasks, states, candidates))
        added = candidates[owners, columns]
        over_all = GAME.get_legal_actions(tasks, states)
        assert over_all[owners, rows, added].all() and over_all.sum() == legal.sum()
        successors = GAME.apply_actions(tasks[owners], states[owners], rows, added)
        for index, (task, state) in enumerate(zip(tasks, unpad_sets(states), strict=True)):
            assert sorted(unpad_sets(successors[owners == index])) == sorted(list_successors(task, state))
            states[index] = rng.choice(successors[owners == index]) if index in owners else states[index]


def test_the_payoff_is_zero_sum_and_rewards_the_lower_objective():
    first, second = np.random.default_rng(0).normal(0, 0.1, (2, 50))
    assert np.array_equal(compute_payoff(first, second), -compute_payoff(second, first))
    assert np.array_equal(compute_payoff(first, second) > 0, first < second)


def test_ranks_count_the_lower_keys_of_the_same_group():
    rng = np.random.default_rng(0)
    groups, keys = rng.integers(5, size=40), rng.random(40)
    assert (
        rank_in_groups(groups, keys).tolist() == ((groups[:, None] == groups) & (keys[:, None] > keys)).sum(1).tolist()
    )
    assert rank_in_groups(groups).tolist() == [np.sum(groups[:row] == groups[row]) for row in range(40)]


def test_diverse_sets_are_the_best_of_each_task_that_lie_apart():
    tasks, sets = np.array([0, 2, 0, 0, 2, 0]), pad_rows([(0, 6), (0, 4, 8), (1, 6), (3, 6), (0, 4, 9), (3, 9)])
    rows = select_diverse_rows(GAME.directions, tasks, sets, np.array([1, 5, 0, 2, 4, 3]), 2, 60.0)
    assert rows.tolist() == [2, 3, 4]


def test_keys_differ_exactly_where_the_tasks_or_the_sets_do():
    rng = np.random.default_rng(0)
    tasks, sets = rng.integers(3, size=5000), rng.permuted(np.tile([*range(9), -1, -1, -1], (5000, 1)), axis=1)[:, :4]
    pairs = [(task, to_beam_set(beams[beams >= 0])) for task, beams in zip(tasks, sets, strict=True)]
    keys = hash_sets(tasks, sets).tolist()
    assert len(set(pairs)) == len(set(keys)) == len(set(zip(pairs, keys, strict=True)))
