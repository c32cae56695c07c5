"""The agent on games small enough to enumerate, with a formula in place of the solver."""

from itertools import combinations

import numpy as np
import pytest
from formula import ITERATION_COUNT, FormulaScorer, create_formula_attempt

from beamzero.agent.agent import Agent
from beamzero.agent.evaluator import ActionEvaluator, ActionPredictions, sample_actions
from beamzero.agent.solves.halving import run_halving
from beamzero.agent.solves.solve_table import SolveTable
from beamzero.agent.solves.solvers import ScorerGroup
from beamzero.dose.geometry.beams import BeamRules, pad_rows, to_beam_set, unpad_sets
from beamzero.dose.geometry.candidates import Candidates
from beamzero.dose.geometry.constraints import Constraints
from beamzero.game.beam_game import BeamGame
from beamzero.game.set_batch import SetBatch
from beamzero.mcts.config import TreeConfig
from beamzero.planning.config import AnnealingConfig
from beamzero.planning.selectors import classical
from beamzero.planning.selectors.ablations import run_bayesian, run_uniform_mcts
from beamzero.planning.selectors.agents import configure_agent, solve_starts

RING, FINE_RING = (Candidates.from_gantry_angles(np.arange(0, 360, step)) for step in (22.5, 4))
SPHERE = Candidates(np.tile([30.0, 100, 200, 310], 4), np.repeat([0.0, 40, 80, 320], 4))
GAME = BeamGame([BeamRules(RING, 3, Constraints()), BeamRules(RING, 4, Constraints(fixed=[22.5]))])


def create_attempt(rules, budget, seed, compute_score=None, **settings):
    """By default, log J is a random cost for each beam and a smaller one for each pair."""
    rng = np.random.default_rng(seed)
    costs, pairs = rng.normal(0, 0.1, 16), rng.normal(0, 0.01, (16, 16))
    settings |= {"budget": budget, "seed": seed, "annealing": AnnealingConfig(start="equispaced")}
    compute_score = compute_score or (lambda beams: costs[list(beams)].sum() + pairs[np.ix_(beams, beams)].sum())
    attempt = create_formula_attempt(rules, compute_score, **settings)
    attempt.costs = costs
    return attempt


def compute_regret(attempt, beams):
    rules, compute_score = attempt.rules, attempt.scorer.compute_score
    return compute_score(beams) - min(map(compute_score, filter(rules.permits, combinations(range(16), rules.beams))))


def create_selector(sign):
    """Return the agent without the posterior, whose policy knows each beam's own cost, or has it backwards."""

    class CostEvaluator(ActionEvaluator):
        def compute_predictions(self, tasks, states):
            return ActionPredictions.from_logits(-10 * sign * self.costs, self.game.get_legal_actions(tasks, states))

    def select_beams(attempt):
        evaluator = CostEvaluator((table := attempt.create_table()).game)
        evaluator.costs, agent = attempt.costs, Agent(table, evaluator, None, configure_agent(attempt), attempt.rng)
        solve_starts(attempt, agent, [attempt.rules.random(attempt.rng)])
        return attempt.spend_budget(agent)

    return select_beams


def create_table(references):
    """Return a table of GAME in which a set scores the sum of its beams over 10, and the scorer of its first task."""
    scorers = [FormulaScorer(RING, lambda beams: sum(beams) / 10) for _ in references]
    table = SolveTable(GAME, ScorerGroup(scorers, []))
    table.evaluate_sets(np.arange(2), pad_rows(references, 4), np.full((2, 4), -1))
    return table, scorers[0]


@pytest.mark.parametrize(
    ("method", "algorithm"),
    [(run_uniform_mcts, "gumbel"), (create_selector(1), "gumbel"), (run_bayesian, "gumbel"), (run_bayesian, "puct")],
)
@pytest.mark.parametrize("candidates", [RING, SPHERE])
def test_with_enough_budget_the_search_ends_on_the_enumerated_optimum(candidates, method, algorithm):
    rules = BeamRules(candidates, 3, Constraints([[90, 140]], [], 30))
    attempt = create_attempt(rules, 60, 0, search=TreeConfig(algorithm, simulations=6, considered=3))
    assert compute_regret(attempt, method(attempt)) == 0
    assert all(map(rules.permits, attempt.rank_sets()))


@pytest.mark.parametrize("budget", [1, 2, 7, 25])
@pytest.mark.parametrize("method", [run_uniform_mcts, create_selector(1), run_bayesian])
def test_the_budget_counts_unfinished_solves_by_their_iterations_and_is_never_exceeded(method, budget):
    attempt = create_attempt(BeamRules(RING, 4, Constraints([[90, 100]], [45], 30)), budget, 1)
    beams, spent = method(attempt), sum(attempt.scorer.iteration_counts.values()) / ITERATION_COUNT
    assert budget - 1 < spent <= budget == attempt.calls and all(map(attempt.rules.permits, attempt.rank_sets()))
    assert attempt.objectives[beams] == min(each for other, each in attempt.objectives.items() if len(other) == 4)
    assert budget < 25 or len(attempt.rank_sets()) > 1.5 * budget


@pytest.mark.parametrize("method", [run_uniform_mcts, run_bayesian])
@pytest.mark.parametrize("fixed", [[0, 22.5], [0]])
def test_a_search_ends_when_no_set_is_left(method, fixed):
    attempt = create_attempt(BeamRules(RING, 2, Constraints([[70, 350]], fixed)), 10_000, 0)
    assert compute_regret(attempt, method(attempt)) == 0 and attempt.calls <= 4


def test_regret_is_below_random_search_and_lower_still_with_an_accurate_policy():
    def compute_mean_regret(method, budget):
        attempts = [create_attempt(BeamRules(RING, 4, Constraints()), budget, seed) for seed in range(4)]
        return np.mean([compute_regret(attempt, method(attempt)) for attempt in attempts])

    regrets = [compute_mean_regret(each, 12) for each in (create_selector(1), run_uniform_mcts)]
    assert regrets[0] < regrets[1] < compute_mean_regret(classical.run_random_search, 12)
    assert compute_mean_regret(create_selector(-1), 40) < 0.75 * compute_mean_regret(create_selector(-1), 1)


def test_a_deeper_tree_moves_several_beams_for_one_solve():
    """Each of twelve beams has an optimum of its own, 4° from where it starts."""

    def compute_score(beams):
        return -0.02 * np.cos(np.radians(12 * (FINE_RING.gantry_deg[list(beams)] - 6))).sum() + sum(
            0.1 * (np.diff(sorted(beams)) < 4)
        )

    rules, scores = BeamRules(FINE_RING, 12, Constraints()), []
    for simulations in (2, 16):
        attempt = create_attempt(rules, 6, 0, compute_score, search=TreeConfig(simulations=simulations, considered=2))
        scores.append(compute_score(run_bayesian(attempt)) - compute_score(rules.equispaced()))
    assert scores[1] < 1.5 * scores[0] < 0


@pytest.mark.parametrize("seed", range(3))
def test_the_entries_of_actions_are_those_of_their_next_states(seed):
    rng, (table, _) = np.random.default_rng(seed), create_table([(0, 1, 2), (0, 1, 2, 3)])
    tasks = rng.integers(2, size=200)
    sets = pad_rows([np.sort(rng.choice(9, rng.integers(GAME.beam_counts[t]) + 1, replace=False)) for t in tasks], 4)
    table.evaluate_sets(tasks, sets, np.full_like(sets, -1))
    candidates = pad_rows([rng.permutation(9)[: rng.integers(5, 10)] for _ in range(20)])
    entries = table.find_action_entries(tasks[:20], sets[:20], candidates)
    assert (entries >= 0).any()
    for task, state, columns, found in zip(tasks, unpad_sets(sets), candidates, entries, strict=False):
        known, is_full = unpad_sets(table.sets[task, : table.counts[task]]), len(state) == GAME.beam_counts[task]
        expected = np.full(found.shape, -1)
        for row, column in np.ndindex(len(state) if is_full else 1, np.count_nonzero(columns >= 0)):
            after = to_beam_set({*state, columns[column]} - {state[row] if is_full else -1})
            if columns[column] not in state and after in known:
                expected[row, column] = known.index(after)
        assert len(set(known)) == len(known) and found.tolist() == expected.tolist()


def test_halving_spends_iterations_on_the_best_sets_and_abandons_those_that_cannot_win():
    table, scorer = create_table([parent := (0, 1, 9), (0, 1, 2, 3)])
    sets = [(0, 1, added) for added in (7, 6, 5, 2, 4, 3, 8, 10, 11)]
    batch = SetBatch(np.zeros(9, dtype=int), pad_rows(sets, 4), pad_rows([parent] * 9, 4))
    run_halving(table, batch, np.where(np.arange(9) == 4, -1.0, 0.0), 8, np.arange(9) == 8)
    counts = {beams[2]: count for beams, count in scorer.iteration_counts.items()}
    assert counts == {9: 64, 2: 64, 3: 16, 4: 8, 5: 16, 6: 8, 7: 8, 8: 8, 10: 8, 11: 64}
    assert table.get_scores(batch.tasks, batch.sets) == pytest.approx([(s[2] - 9) / 10 for s in sets], abs=2e-3)
    assert table.compute_unfinished_costs() == pytest.approx([(2 * 16 + 5 * 8) / 64, 0])
    assert table.list_extrapolation_examples()[2] == pytest.approx(0.01 * 0.5 ** np.repeat([2, 4, 8], 2))


def test_sampled_actions_skip_near_copies_of_a_distant_move_but_not_of_a_small_one():
    game, state = BeamGame([BeamRules(FINE_RING, 2, Constraints())]), np.array([[0, 45]])
    logits, candidates = np.full((1, 2, 90), -np.inf), np.arange(90)[None]
    logits[0, 0, [20, 21, 1, 2]] = 3, 2.9, 2, 1.9
    sampled = sample_actions(game, np.zeros(1, dtype=int), state, candidates, logits, 5)
    assert unpad_sets(sampled.children.sets) == [(20, 45), (1, 45), (2, 45), (21, 45)]


def test_local_moves_reach_every_direction_of_a_sphere():
    attempt = create_attempt(BeamRules(SPHERE, 1, Constraints()), 1, 0)
    reached = {classical._rotate_beam(attempt, (0,), 0, turn_deg)[0] for turn_deg in range(0, 360, 2)}
    assert reached == set(range(1, 16))
    assert all(classical._rotate_beam(attempt, (b,), b, 180) == (SPHERE.find_opposed(b),) for b in range(16))
